"""The schedules that are made only of primitives, and the functions that their traces replay on."""

from tvm import s_tir, tirx
from tvm.target import Target

from tirsched.schedules._families import tf32_rules
from tirsched.schedules.analysis.contraction.prepare import prepared
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.rule import choose
from tirsched.schedules.products.rule import Products


def traced(func: tirx.PrimFunc, target: Target | str, *, tf32: bool = False) -> s_tir.Schedule:
    """The `rfactor` GEMV's or the contraction rule's schedule, even where a template is quicker.

    Its trace replays on `prepare(func, target)`.
    """
    if (gemv := _gemv(func, Target(target))) is not None:
        return gemv[1]
    reasons = []
    for rule in (*tf32_rules(tf32), Contraction()):
        try:
            return next(rule.schedules(func, Target(target)))
        except Declined as reason:
            reasons.append(str(reason))
    raise ValueError(f"func has no traced schedule: {reasons[0]}")


def prepare(func: tirx.PrimFunc, target: Target | str) -> tirx.PrimFunc:
    """`func`, after what no primitive can do, such as widening its sum. Often it is unchanged."""
    if (gemv := _gemv(func, Target(target))) is not None:
        return gemv[0]
    try:
        return prepared(func)
    except Declined as reason:
        raise ValueError(f"func has no traced schedule: {reason}") from None


def _gemv(func: tirx.PrimFunc, target: Target) -> tuple[tirx.PrimFunc, s_tir.Schedule] | None:
    cases = [choice.branch.case for choice in choose([Products()], func, target)]
    found = (
        case.traced(config) for case in cases[: len(cases) == 1] for config in case.candidates()
    )
    return next(filter(None, found), None)
