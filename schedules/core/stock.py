"""Stock Dlight, for the functions that our rules decline."""

import contextlib

from tvm import IRModule, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched.schedules.core.accuracy import accurate_kernels, kernels_in
from tirsched.schedules.core.expr import find, used
from tirsched.schedules.core.sums import with_float32_sums

_NAMES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")


class Stock(dlight.ScheduleRule):
    """The first stock rule that applies, with float32 sums and accurate functions."""

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        if func.attrs.get("tirx.is_host_func"):
            return None
        _, sch = stock_schedule(with_float32_sums(func), target)
        return s_tir.Schedule(accurate_kernels(sch.mod["main"])) if sch else None


def stock_schedule(func: tirx.PrimFunc, target: Target) -> tuple[str, s_tir.Schedule | None]:
    """With the name of the rule that made it."""
    for name in _NAMES:
        # Stock rules raise on some functions that they take for theirs.
        with target, contextlib.suppress(Exception):
            sch = getattr(dlight.gpu, name)().apply(func, target, False)
            if sch and (name == _NAMES[-1] or _can_be_built(sch.mod["main"])):
                return name, sch
    return "has no rule", None


def _can_be_built(func: tirx.PrimFunc) -> bool:
    """A stock rule may leave a block without threads, or a global buffer inside one kernel.

    It raises if TVM cannot lower a sum across threads, as where a loop has one turn.
    """
    s_tir.transform.LowerCrossThreadReduction()(IRModule({"main": func}))
    kernels = kernels_in(func)
    stores = [find(root, tirx.BufferStore) for root in (func.body, kernels)]
    allocated = [b for block in find(func.body, s_tir.SBlock) for b in block.alloc_buffers]
    users = (sum(bool(used(k, [b])) for k in kernels) for b in allocated if b.scope() == "global")
    return len(stores[0]) == len(stores[1]) and 1 not in users
