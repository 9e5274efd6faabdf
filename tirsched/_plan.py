"""A workload on a target: what was chosen for it, and the function that results."""

from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import tirx
from tvm.target import Target

from tirsched.schedules._families import rules_with
from tirsched.schedules.core.choice import Choice, Lookup, without_spare_kernels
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
    return Plan(func, target, without_spare_kernels(choices))


def cuda_source(executable: tvm.runtime.Executable) -> str:
    return executable.mod.imports[0].inspect_source("cuda")
