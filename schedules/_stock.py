"""Stock Dlight, for the functions that our rules decline."""

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

_NAMES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")


def stock_rules() -> list[dlight.ScheduleRule]:
    return [_PassesOn(getattr(dlight.gpu, name)()) for name in _NAMES]


def stock_rule_for(func: tirx.PrimFunc, target: Target) -> str | None:
    with target:
        tried = zip(_NAMES, stock_rules(), strict=True)
        return next((name for name, rule in tried if rule.apply(func, target, False)), None)


class _PassesOn(dlight.ScheduleRule):
    """Stock rules raise on some functions that they take for theirs, which would abort a model."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self._rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        try:
            return self._rule.apply(func, target, tunable)
        except Exception:
            return None
