"""Stock Dlight, for the functions that our rules decline."""

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target


def stock_rules() -> list[dlight.ScheduleRule]:
    gpu = dlight.gpu
    rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    return [_PassesOn(rule) for rule in rules]


class _PassesOn(dlight.ScheduleRule):
    """Stock rules raise on some functions that they take for theirs, which would abort a model."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self._rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        try:
            return self._rule.apply(func, target, tunable)
        except Exception:
            return None
