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

# By the ranks of a function's parameters, in which a scalar is a dot.
_ROLES = {
    "351111132....": "decode",
    "351121132....": "sliding_decode",
    "3151111132.....": "prefill",
    "3151121132.....": "sliding_prefill",
    "313311132.....": "ragged",
    "3151111132....12": "tree_prefill",
    "3133111232....": "tree_ragged",
}
_FOREIGN = "it is not the function that TVM's cache makes"


def stock_arguments(func: tirx.PrimFunc, window: int | None) -> dict[str, Any]:
    """What `func` computes while `rotary_mode` is 0, as the arguments of `CACHE_ATTENTION`."""
    shapes = [[*map(ex.static, getattr(one, "shape", ()))] for one in func.params]
    if not (role := _ROLES.get("".join(str(len(shape) or ".") for shape in shapes))):
        raise Declined(_FOREIGN)
    (_, heads, dim), keys, *others = (shape for shape in shapes if len(shape) >= 3)
    given = {"role": role, "heads": heads, "dim": dim, "dtype": str(func.params[0].dtype)}
    given |= {"kv_heads": keys[1]} if len(keys) == 3 else {"kv_heads": keys[2], "page": keys[3]}
    given |= {"v_dim": others[0][-1]} if others[0][-1] != dim else {}
    if role == "sliding_prefill":
        require(window, "its window is not a constant above 0")
        given["window"] = window
    require(None not in given.values(), _FOREIGN)
    stock = _unrotated_stock(str(Target.current()) if kernels_in(func) else None, **given)
    require(tvm_ffi.structural_equal(_unrotated(func), stock, map_free_vars=True), _FOREIGN)
    return given


def buildable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rotary scaling brings `Let`s, around which TVM misplaces common subexpressions."""
    return func.with_body(ex.without_lets(func.body))


def rotary_mode_of(func: tirx.PrimFunc) -> tirx.Var:
    return [one for one in func.params if not hasattr(one, "shape")][-4]


def _unrotated(func: tirx.PrimFunc) -> list[Any]:
    """Without the branches that rotate, which differ with the model's rotary scaling."""
    rotates = rotary_mode_of(func).equal(1)

    def plain(call: ir.Call) -> tirx.Expr:
        parts = ex.branch_parts(call)
        return parts[2] if parts and ex.same(parts[0], rotates) else call

    return [func.params, ex.rewrite(func.body, ir.Call, plain)]


@functools.cache
def _unrotated_stock(gpu: str | None, role: str, **given: Any) -> list[Any]:
    """`gpu` is the target, or `None` for the loops that TVM has for a CPU."""
    sizes, dtype = (given["kv_heads"], given["heads"], given["dim"]), given["dtype"]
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
    return _unrotated(getattr(kv_cache, name + "_cpu" * (not gpu))(*sizes, *arguments, **options))
