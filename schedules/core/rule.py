"""What every rule shares: match a function, choose a configuration for each case, schedule."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.checks import argument_checks
from tirsched.schedules.core.choice import (
    Choice,
    Lookup,
    calibrated,
    default_choice,
    kernels_for,
    no_logs,
    stored_choice,
)
from tirsched.schedules.core.declined import Declined, Unsupported
from tirsched.schedules.core.driver import with_host_code
from tirsched.schedules.core.fp8 import NATIVE_ARCH, with_exact_fp8
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import label_of
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.sm90a import compile_wgmma_for_sm90a
from tirsched.schedules.core.targets import gpu_for

CHOSEN = "tirsched.chosen"  # a scheduled function's attribute: what was chosen, and from where
_DEPENDENT_LAUNCH = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}


class TemplateRule(dlight.ScheduleRule):
    """Reads a function's meaning, and emits a kernel for it in place of its body.

    No schedule primitive leads from one to the other, so the schedule's trace is empty, unless
    primitives make the function's only kernel.
    """

    # Kernels of `tir_kernels` that only this rule can put on a GPU: their loops have no blocks.
    only_rule_for: ClassVar[Sequence[str]] = ()

    def __init__(self, lookup: Lookup = no_logs) -> None:
        self._lookup = lookup

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        """Raises `Declined` if the rule does not apply."""
        raise NotImplementedError

    def is_target_available(self, target: Target) -> bool:
        return gpu_for(target) is not None

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        reasons: list[str] = []
        choices = kernels_for(choose([self], func, target, reasons))
        if not choices and target.kind.name == "cuda" and label_of(func) in self.only_rule_for:
            raise Unsupported(f"{label_of(func)} gets no GPU kernel: {'; '.join(reasons)}")
        with sparing_the_model(self, func):
            return _schedule_of(realise(func, choices), choices) if choices else None
        return None


def _schedule_of(scheduled: tirx.PrimFunc, choices: Sequence[Choice]) -> s_tir.Schedule:
    traced = choices[0].branch.case.traced(choices[0].config) if len(choices) == 1 else None
    if traced is None:
        return s_tir.Schedule(scheduled)
    # The trace leads to the kernel. No primitive adds the host's checks, or the early launch.
    return holding(traced[1], scheduled)


def holding(sch: s_tir.Schedule, func: tirx.PrimFunc) -> s_tir.Schedule:
    """`sch` with its trace, but with `func` in place of its function."""
    sch.state.replace(sch.state.get_sref(sch.mod["main"].body.block), func.body.block)
    sch.mod["main"] = func
    return sch


@contextmanager
def sparing_the_model(rule: dlight.ScheduleRule, func: tirx.PrimFunc) -> Iterator[None]:
    """A fault of ours costs a user's function its speed, and not the whole build."""
    try:
        yield
    except Exception as error:
        if label_of(func) or isinstance(error, Unsupported):
            raise
        message = f"the {type(rule).__name__} rule failed, and declines the function: {error!r}"
        warnings.warn(message, stacklevel=2)


def choose(
    rules: Sequence[TemplateRule],
    func: tirx.PrimFunc,
    target: Target,
    reasons: list[str] | None = None,
) -> list[Choice]:
    """The first matching rule's choices; empty if all decline. `reasons` collects why they did."""
    gpu, reasons = gpu_for(target), [] if reasons is None else reasons
    if gpu is None or not isinstance(func, tirx.PrimFunc):
        reasons.append("the rules need a PrimFunc, and sm_80 or newer")
        return []
    for rule in rules:
        with sparing_the_model(rule, func):
            try:
                branches = rule._match(func, calibrated(gpu, rule._lookup))
                return [stored_choice(b, rule._lookup) or default_choice(b) for b in branches]
            except Declined as reason:
                reasons.append(str(reason))
    return []


def stored_choices(rules: Sequence[TemplateRule], func: tirx.PrimFunc, gpu: Gpu) -> list[object]:
    """What logs decide of each of `func`'s kernels; empty if no rule matches. It ranks nothing."""
    for rule in rules:
        with sparing_the_model(rule, func), suppress(Declined):
            gpu = calibrated(gpu, rule._lookup)
            found = (stored_choice(branch, rule._lookup) for branch in rule._match(func, gpu))
            return [(encode(c.config), c.source) if c else gpu.calibration for c in found]
    return []


def realise(func: tirx.PrimFunc, choices: Sequence[Choice]) -> tirx.PrimFunc:
    """One function that holds every choice's kernel, and picks one on the host."""
    conditions = [choice.branch.condition for choice in choices]
    with code.recording() as body:
        body += argument_checks(func)
        for at, choice in enumerate(choices):
            with code.on_host_if(_first_to_hold(conditions[at], conditions[:at])):
                for check in choice.branch.case.checks(choice.config):
                    code.emit(check)
                choice.branch.case.emit(choice.config)
    chosen = [f"{encode(c.branch.case.problem)} {encode(c.config)} {c.source}" for c in choices]
    attributes: dict[str, Any] = {CHOSEN: chosen}
    if choices[0].branch.case.gpu.hopper:
        attributes |= _DEPENDENT_LAUNCH
        compile_wgmma_for_sm90a()
    scheduled = blocks.with_body(func, with_host_code(blocks.sequence(body))).with_attr(attributes)
    return (
        scheduled if choices[0].branch.case.gpu.arch >= NATIVE_ARCH else with_exact_fp8(scheduled)
    )


def _first_to_hold(condition: tirx.Expr, earlier: Sequence[tirx.Expr]) -> tirx.Expr:
    """What the branches have in common is left out, or each of TVM's passes labours over it."""
    own = ex.conjuncts(condition)
    differences = [
        ex.all_of(part for part in ex.conjuncts(other) if not any(ex.same(part, p) for p in own))
        for other in earlier
    ]
    return ex.simplify(ex.all_of([*map(tirx.Not, reversed(differences)), condition]))
