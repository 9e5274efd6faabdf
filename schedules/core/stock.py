"""Stock Dlight, for the functions that our rules decline."""

import contextlib

from tvm import IRModule, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched.schedules.core import blocks
from tirsched.schedules.core.accuracy import accurate_kernels, kernels_in
from tirsched.schedules.core.expr import find, replace_load, rewrite, static, used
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
    func = func.with_body(rewrite(func.body, s_tir.SBlock, _without_unit_reduction))
    for name in _NAMES:
        # Stock rules raise on some functions that they take for theirs.
        with target, contextlib.suppress(Exception):
            sch = getattr(dlight.gpu, name)().apply(func, target, False)
            if sch and (name == _NAMES[-1] or _can_be_built(sch.mod["main"])):
                return name, sch
    return "has no rule", None


def _without_unit_reduction(block: s_tir.SBlock) -> s_tir.SBlock:
    """A reduction of one term becomes a plain block.

    Dlight would drop the axis and fuse the epilogue into the start value too, so that
    `sum(x) + 1` would be `x + 2`.
    """
    summed = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    if block.init is None or any(static(axis.dom.extent) != 1 for axis in summed):
        return block
    axes = [tirx.IterVar(axis.dom, axis.var, tirx.IterVar.DataPar) for axis in block.iter_vars]
    body = blocks.sequence([block.init, block.body])
    if isinstance(start := block.init, tirx.BufferStore) and isinstance(
        block.body, tirx.BufferStore
    ):
        # As one store, it can be inlined.
        body = replace_load(block.body, tirx.BufferLoad(start.buffer, start.indices), start.value)
    rest = block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock(axes, block.reads, block.writes, block.name_hint, body, None, *rest)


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
