"""Attention's operators: on whole sequences, and on a cache."""

from typing import Any

from tirsched.tir_kernels._attention.latent import DIMS, LATENT_ATTENTION
from tirsched.tir_kernels._attention.meaning import POSITIONS
from tirsched.tir_kernels._attention.spec import ATTENTION, PAGED_ATTENTION
from tirsched.tir_kernels._operator import (
    AUX_NAMES,
    Function,
    Request,
    Tensor,
    Tensors,
    is_one,
    operator,
    request,
    shape_of,
)
from tirsched.tir_kernels._options import HALF_DTYPES, one_of
from tirsched.tir_kernels._products.quantize import FP8
from tirsched.tir_kernels._spec import Spec

_SIZED_BY_PAGES = ("q", "pages", "table", "mask", "bias")


@operator(ATTENTION, sized_by=("q", "k", "v", "mask", "bias"))
def attention_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    split: int | None = None,
    lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Function = None,
    mask_mod: Function = None,
    aux: Tensors = None,
) -> Request:
    """`q[B,Sq,H,D]` over `k[B,Sk,Hk,D]` and `v`, of which `lengths[B]` keys count if it is given.

    With offsets, the tensors they cut up have no batch axis.
    """
    given = dict(locals())
    if (kv_offsets is not None) != (q_offsets is not None and lengths is None):
        raise ValueError("kv_offsets must be given with q_offsets, unless lengths is")
    kv_len, kv_heads, _ = shape_of("k", k, 3 if kv_offsets else 4)[-3:]
    v_dim = shape_of("v", v, len(k.shape))[-1]
    sizes = {"kv_heads": kv_heads, "v_dim": None if v_dim == k.shape[-1] else v_dim}
    if lengths is None:
        return _request(ATTENTION, given, kv_len, **sizes)
    return _request(PAGED_ATTENTION, given, kv_len, page=None, **sizes)


@operator(PAGED_ATTENTION, _SIZED_BY_PAGES)
def paged_attention_operator(
    q: Tensor,
    pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    q_offsets: Tensor | None = None,
    causal: bool = True,
    align: str = "bottom_right",
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    split: int | None = None,
    lse: bool = False,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    score_mod: Function = None,
    mask_mod: Function = None,
    aux: Tensors = None,
) -> Request:
    """`q[B,Sq,H,D]` over `lengths[B]` keys, in the `pages[P,2,Hk,page,D]` that `table` lists."""
    return _paged(dict(locals()))


@operator(PAGED_ATTENTION, _SIZED_BY_PAGES, append=True)
def paged_attention_append_operator(
    q: Tensor,
    pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    q_offsets: Tensor | None = None,
    causal: bool = True,
    align: str = "bottom_right",
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    split: int | None = None,
    lse: bool = False,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    score_mod: Function = None,
    mask_mod: Function = None,
    aux: Tensors = None,
) -> Request:
    """`paged_attention`, after `new_k` and `new_v` are written into `pages` as the last keys."""
    return _paged(dict(locals()))


@operator(LATENT_ATTENTION, sized_by=("q", "pages", "table"))
def latent_attention_operator(
    q: Tensor,
    pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    *,
    q_offsets: Tensor | None = None,
    dim: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    lse: bool = False,
) -> Request:
    """`q[B,Sq,H,D+R]` over `lengths[B]` keys of `pages[P,page,D+R]`, whose first `D` are values.

    By default `dim`, which is `D`, is the largest power of two below the width.
    """
    given, packed = dict(locals()), q_offsets is not None
    _, page, width = shape_of("pages", pages, 3)
    dim = dim or max([DIMS[0], *(size for size in DIMS if size < width)])
    settled = {"dim": dim, "rope_dim": width - dim, "packed": packed and "zeros"}
    settled |= dict.fromkeys(LATENT_ATTENTION.lengths if packed else ())
    kv_len = shape_of("table", table, 2)[1] * page
    return request(LATENT_ATTENTION, given, {"kv_len": kv_len}, **settled)


def _paged(given: dict[str, Any]) -> Request:
    _, _, kv_heads, page, _ = shape_of("pages", given["pages"], 5)
    kv_len = shape_of("table", given["table"], 2)[1] * page
    cache_dtype = FP8 if given["pages"].dtype == FP8 else None
    for name in ("k_scale", "v_scale"):
        if (given[name] is None) != (cache_dtype is None):
            raise ValueError(f"{name} must be given if, and only if, pages is {FP8}")
    settled = {"append": "new_k" in given, "cache_dtype": cache_dtype}
    return _request(PAGED_ATTENTION, given, kv_len, kv_heads=kv_heads, page=page, **settled)


def _request(spec: Spec, given: dict[str, Any], kv_len: Any, **settled: Any) -> Request:
    packed = given["q_offsets"] is not None
    heads = shape_of("q", given["q"], 3 if packed else 4)[-2]
    one_of("align", given["align"], list(POSITIONS))
    settled |= {name: _axes(name, given[name], heads) for name in ("mask", "bias")}
    settled |= {"causal": given["causal"] and given["align"], "packed": packed and "zeros"}
    sinks, aux = given["sinks"], given["aux"] or ()
    settled["sinks"] = sinks is not None and (sinks.dtype if sinks.dtype in HALF_DTYPES else True)
    # No size of theirs is built in, so that a new length compiles nothing.
    settled["aux"] = tuple(((None,) * len(tensor.shape), tensor.dtype) for tensor in aux)
    given |= dict(zip(AUX_NAMES, aux, strict=False))
    if packed:
        settled |= dict.fromkeys(spec.lengths)
    return request(spec, given, {"kv_len": kv_len}, **settled)


def _axes(name: str, tensor: Tensor | None, heads: Any) -> str | bool:
    if tensor is None:
        return False
    shape = shape_of(name, tensor, 4)
    letters = ("b", "h" if shape[1] == heads else "g", "q", "k")
    return "".join("1" if is_one(size) else a for size, a in zip(shape, letters, strict=True))
