"""Puts our attention into TVM's paged KV cache."""

import tvm
from tvm import ir, relax, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode

from tirsched._relax.calls import LEFT, in_place_of, kernels_can_run
from tirsched._relax.stock_attention import (
    merge_arguments,
    stock_arguments,
)
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.expr import static
from tirsched.schedules.core.labels import label_of
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION
from tirsched.tir_kernels._attention.merge import MERGE_STATES

_CREATE = "vm.builtin.paged_attention_kv_cache_create"
# Places among the arguments of the call, of which the builtin's name is the first.
_LIMITS, _DISAGGREGATED, _ROPE_MODE = 1, 8, 9
_FUNCTIONS = slice(16, 25)  # attention, and the merges
_SLIDES, _LAYER_WINDOW = 4, 5  # among the limits


def replace_cache_attention() -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        users: dict[ir.GlobalVar, list[relax.Call]] = {}
        for call in _creations(mod):
            for backend in list(call.args)[_FUNCTIONS]:
                for field in getattr(backend, "fields", ()):
                    if isinstance(field, ir.GlobalVar) and isinstance(mod[field], tirx.PrimFunc):
                        users.setdefault(field, []).append(call)
        mod = mod.clone()
        for name, calls in users.items():
            if label_of(stock := mod[name]):  # ours already
                continue
            try:
                mod[name] = _replacement(stock, calls)
            except (Declined, ValueError) as reason:
                mod[name] = stock.with_attr(LEFT, str(reason))
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.replace_cache_attention")


def _may_rotate_inside(call: relax.Call) -> bool:
    """A cache that supports a sliding window does, and that may be known only at run time."""
    mode = static(call.args[_ROPE_MODE])
    return mode != RopeMode.NONE and (mode != RopeMode.NORMAL or _limit(call, _SLIDES) != 0)


def _limit(call: relax.Call, place: int) -> int | None:
    limits = getattr(call.args[_LIMITS], "values", ())
    return static(limits[place]) if place < len(limits) else None


def _creations(mod: tvm.IRModule) -> list[relax.Call]:
    calls = []

    def visit(expr: relax.Expr) -> None:
        called = expr.args[0] if isinstance(expr, relax.Call) and expr.args else None
        if isinstance(called, relax.ExternFunc) and called.global_symbol == _CREATE:
            calls.append(expr)

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, visit)
    return calls


def _replacement(stock: tirx.PrimFunc, calls: list[relax.Call]) -> tirx.PrimFunc:
    require(kernels_can_run(), "tirsched's kernels need sm_80 or newer")
    if len(stock.params) == 4:
        return in_place_of(stock, MERGE_STATES.make(**merge_arguments(stock)))
    given = stock_arguments(stock, _limit(calls[0], _LAYER_WINDOW))
    given |= {} if any(map(_may_rotate_inside, calls)) else {"cos": None, "sin": None}
    pooled = any(static(call.args[_DISAGGREGATED]) != 0 for call in calls)
    return in_place_of(stock, CACHE_ATTENTION.make(**given, pooled=pooled))
