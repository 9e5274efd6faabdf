"""Recognises the attention functions of TVM's paged cache, by writing each again and comparing."""

import functools
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.target import Target

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import kernels_in
from tirsched.schedules.core.declined import Declined, require
from tirsched.tir_kernels._attention.tracing import text_of

# By the ranks of a function's parameters, in which a scalar is a dot.
_ROLES = {
    "351111132....": "decode",
    "351121132....": "sliding_decode",
    "3151111132.....": "prefill",
    "3151121132.....": "sliding_prefill",
    "313311132.....": "ragged",
    "3151111132....12": "tree_prefill",
    "3133111232....": "tree_ragged",
    "31311132..": "latent_prefill",
}
_MERGED_BY_A_THREAD = 4
_FOREIGN = "it is not the function that TVM's cache makes"


def stock_arguments(func: tirx.PrimFunc, window: int | None) -> dict[str, Any]:
    """What `func` computes, as the arguments of `CACHE_ATTENTION`."""
    shapes = [[*map(ex.static, getattr(one, "shape", ()))] for one in func.params]
    if not (role := _ROLES.get("".join(str(len(shape) or ".") for shape in shapes))):
        raise Declined(_FOREIGN)
    (_, heads, dim), keys, *_, out = (shape for shape in shapes if len(shape) >= 3)
    given = {"role": role, "heads": heads, "dim": dim, "dtype": str(func.params[0].dtype)}
    if role == "latent_prefill":
        given |= {"kv_heads": 1, "page": keys[1]}
    else:
        given |= {"kv_heads": keys[1]} if len(keys) == 3 else {"kv_heads": keys[2], "page": keys[3]}
    given |= {"v_dim": out[-1]} if out[-1] != dim else {}
    if role == "sliding_prefill":
        require(window, "its window is not a constant above 0")
        given["window"] = window
    require(None not in given.values(), _FOREIGN)
    unscaled, turns = _unscaled(func)
    stock = _stock(str(Target.current()) if kernels_in(func) else None, **given)
    require(tvm_ffi.structural_equal(unscaled, stock, map_free_vars=True), _FOREIGN)
    return given if role.startswith("tree") else given | turns  # the cache refuses those inline


def merge_arguments(func: tirx.PrimFunc) -> dict[str, Any]:
    """The same for `MERGE_STATES`. TVM builds the sizes into a GPU function's threads."""
    loops = ex.find(func.body, tirx.For)
    extents = [ex.static(one.extent) or 0 for one in loops if one.thread_binding is not None]
    require(len(extents) == 4 and len(func.params) == 4, _FOREIGN)
    lanes, rows, groups, _ = extents
    given = {"heads": rows * groups, "dim": lanes * _MERGED_BY_A_THREAD}
    dtype = str(func.params[0].dtype)
    stock = kv_cache._merge_state_inplace(*given.values(), dtype, Target.current())
    pair = ([one.params, one.body] for one in (func, stock))
    require(tvm_ffi.structural_equal(*pair, map_free_vars=True), _FOREIGN)
    return given | {"dtype": dtype}


def _unscaled(func: tirx.PrimFunc) -> tuple[list[Any], dict[str, str]]:
    """With a stand-in for each rotation's cosine and sine, and then the texts of those.

    They differ with the model's rotary scaling, which only the function itself still shows.
    """
    scalars, turns = [one for one in func.params if not hasattr(one, "shape")], dict[str, str]()
    if len(scalars) < 4:
        return [func.params, func.body], turns
    mode, scale, theta, _ = scalars[-4:]
    position, d = tirx.Var("position", "int32"), tirx.Var("d", "int32")
    names = {position: "position", d: "d", scale: "rope_scale", theta: "rope_theta"}

    def unscaled(call: ir.Call) -> tirx.Expr:
        parts = ex.branch_parts(call)
        if not parts or not ex.same(parts[0], mode.equal(1)):
            return call
        value = ex.without_lets(parts[1])
        try:
            total = value.value if isinstance(value, tirx.Cast) else value
            factors = {"cos": total.a.a, "sin": total.b.a}
            angle = next(one for one in ex.find(value, tirx.Mul) if one.b.same_as(scale))
            own = {angle.a.value: position, parts[2].indices[-1]: d}
            for name, factor in factors.items():
                text = text_of(ex.replace_equal(factor, own), names)
                require(turns.setdefault(name, text) == text, _FOREIGN)
        except (AttributeError, StopIteration, TypeError):
            raise Declined(_FOREIGN) from None
        marks = {f: tirx.call_extern("float32", name, *own) for name, f in factors.items()}
        return tirx.if_then_else(parts[0], ex.replace(value, tirx.Expr, marks), parts[2])

    return [func.params, ex.rewrite(func.body, ir.Call, unscaled)], turns


@functools.cache
def _stock(gpu: str | None, role: str, **given: Any) -> list[Any]:
    """`gpu` is the target, or `None` for the loops that TVM has for a CPU."""
    sizes, dtype = (given["kv_heads"], given["heads"], given["dim"]), given["dtype"]
    if role == "latent_prefill":
        require(gpu, _FOREIGN)
        latent = given["v_dim"], given["dim"] - given["v_dim"], dtype, False, Target(gpu)
        return _unscaled(kv_cache._attention_prefill_mla(given["heads"], *latent, given["page"]))[0]
    slides = role.startswith("sliding")
    options: dict[str, Any] = {"rope_scaling": {}}
    options |= {"target": Target(gpu)} if gpu else {}
    options |= {"sliding_window_size": given["window"]} if "window" in given else {}
    name, arguments = {
        "decode": ("_attention_decode", (dtype, slides)),
        "prefill": ("_attention_prefill", (dtype, slides)),
        "ragged": ("_attention_prefill_ragged", (given.get("v_dim", given["dim"]), dtype)),
        "tree_prefill": ("tree_attn_with_paged_kv_cache", (dtype,)),
        "tree_ragged": ("tree_attn", (dtype,)),
    }[role.removeprefix("sliding_")]
    if name.startswith("_") and "page" in given:
        options["page_size"] = given["page"]
    make = getattr(kv_cache, name + "_cpu" * (not gpu))
    return _unscaled(make(*sizes, *arguments, **options))[0]


def buildable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rotary scaling brings `Let`s, around which TVM misplaces common subexpressions."""
    return func.with_body(ex.without_lets(func.body))
