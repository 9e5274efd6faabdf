"""A workload on a target: what was chosen for it, and the function that results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from tirsched.schedules._families import rules_with
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.choice import Choice, Lookup, kernels_for
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose, realise


@dataclass(frozen=True)
class Plan:
    func: tirx.PrimFunc
    target: Target
    choices: list[Choice]

    @cached_property
    def scheduled(self) -> tirx.PrimFunc:
        return realise(self.func, self.choices).with_attr("tirx.is_scheduled", True)

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> dict[tirx.Var, tirx.Expr]:
        """The symbolic sizes' values, where the leading parameters have these shapes."""
        return {
            size: ex.i64(value)
            for tensor, shape in zip(self.func.params, shapes, strict=False)
            for size, value in zip(tensor.shape, shape, strict=True)
            if isinstance(size, tirx.Var)
        }

    def kernel_for(self, shapes: Sequence[Sequence[int]]) -> tuple[int, Any]:
        """The choice that runs on parameters of these shapes, and its configuration."""
        sizes = self.sizes_of(shapes)
        for at, choice in enumerate(self.choices):
            if ex.static(ex.simplify(ex.substitute(choice.branch.condition, sizes))):
                better = choice.source == "default" and choice.branch.case.default_at(sizes)
                return at, better or choice.config
        return at, choice.config  # the last, which then launches nothing

    def only(self, branch: int, config: Any) -> "Plan":
        return replace(self, choices=[replace(self.choices[branch], config=config)])

    def build(self) -> tvm.runtime.Executable:
        """Outside a `with target`, TVM compiles for the GPU that is present."""
        return tvm.compile(self.scheduled, self.target)

    def explain(self) -> str:
        lines = []
        for choice in self.choices:
            case = choice.branch.case
            facts = {
                "from": choice.source,
                **case.explain(choice.config),
                "config": encode(choice.config),
            }
            if len(self.choices) > 1:
                facts = {"when": str(choice.branch.condition), **facts}
            lines += [
                encode(case.problem),
                *(f"  {name:<14}{value}" for name, value in facts.items()),
            ]
        return "\n".join(lines)


def plan(func: tirx.PrimFunc, target: Target, lookup: Lookup) -> Plan:
    reasons: list[str] = []
    choices = choose(rules_with(lookup), func, target, reasons)
    if not choices:
        why = "; ".join(dict.fromkeys(filter(None, reasons)))
        raise ValueError(f"no rule has a kernel for this workload on {target.attrs['arch']}: {why}")
    return Plan(func, target, kernels_for(choices))


def cuda_source(executable: tvm.runtime.Executable) -> str:
    return executable.mod.imports[0].inspect_source("cuda")
