"""Puts our attention into TVM's paged KV cache."""

import tvm
from tvm import ir, relax, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode

from tirsched._relax.calls import kernels_can_run, private
from tirsched._relax.stock_attention import buildable, rotary_mode_of, stock_arguments
from tirsched.schedules.core import code
from tirsched.schedules.core.blocks import sequence, with_body
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.expr import static
from tirsched.schedules.core.labels import label_of
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION

LEFT = "tirsched.left"  # a stock function's attribute: why it was not replaced
_STOCK = "tirsched.stock"  # our function's attribute: the stock one that takes what it does not
_CREATE = "vm.builtin.paged_attention_kv_cache_create"
# Places among the arguments of the call, of which the builtin's name is the first.
_LIMITS, _DISAGGREGATED, _ROPE_MODE = 1, 8, 9
_ATTENTION = slice(16, 23)
_SLIDES, _LAYER_WINDOW = 4, 5  # among the limits


def replace_cache_attention() -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        users: dict[ir.GlobalVar, list[relax.Call]] = {}
        for call in _creations(mod):
            for backend in list(call.args)[_ATTENTION]:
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
                continue
            if any(map(_may_rotate_inside, calls)):
                symbol, why = f"{name.name_hint}_rotating", "it serves a cache that slides"
                mod[symbol] = buildable(stock).with_attr({"global_symbol": symbol, LEFT: why})
                mod[name] = mod[name].with_attr(_STOCK, symbol)
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.replace_cache_attention")


def _may_rotate_inside(call: relax.Call) -> bool:
    """A cache that supports a sliding window does, and that may be known only at run time."""
    return _limit(call, _SLIDES) != 0 and static(call.args[_ROPE_MODE]) != RopeMode.NONE


def _limit(call: relax.Call, place: int) -> int | None:
    limits = getattr(call.args[_LIMITS], "values", ())
    return static(limits[place]) if place < len(limits) else None


def defer_to_stock_attention() -> tvm.transform.Pass:
    """Our functions hand a call that rotates its keys to the stock ones. It follows scheduling."""

    def deferring(func: tirx.PrimFunc, mod: tvm.IRModule, ctx: object) -> tirx.PrimFunc:
        if _STOCK not in func.attrs:
            return func
        rotary_mode, root = rotary_mode_of(func), func.body.block
        call = tirx.Evaluate(tirx.call_cpacked(str(func.attrs[_STOCK]), *func.params))
        with code.recording() as statements:
            with code.on_host_if(rotary_mode > 0):
                code.emit(call)
            with code.on_host_if(rotary_mode < 1):
                code.emit(root.body)
        return with_body(func, sequence(statements), root.alloc_buffers).without_attr(_STOCK)

    return tirx.transform.prim_func_pass(deferring, opt_level=0, name="tirsched.defer_to_stock")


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
    for call in calls:
        rotated_first = static(call.args[_ROPE_MODE]) in (RopeMode.NONE, RopeMode.NORMAL)
        require(rotated_first, "the cache rotates its keys inside attention")
        require(static(call.args[_DISAGGREGATED]) == 0, "the cache is disaggregated")
    ours = private(CACHE_ATTENTION.make(**stock_arguments(stock, _limit(calls[0], _LAYER_WINDOW))))
    symbol = stock.attrs.get("global_symbol")
    return ours.with_attr("global_symbol", symbol) if symbol else ours
