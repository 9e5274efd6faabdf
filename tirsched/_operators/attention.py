"""Attention: on whole sequences, and on a cache."""

from typing import Any

from tirsched._operators.request import Request, Tensor, is_one, shape_of
from tirsched.schedules._attention.workspace import fixed_words, workspace_words
from tirsched.tir_kernels._arguments import one_of
from tirsched.tir_kernels._attention_meaning import POSITIONS


def attention(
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
) -> Request:
    """`q[B,Sq,H,D]` over `k[B,Sk,Hk,D]` and `v`, of which `lengths[B]` keys count if it is given.

    With offsets, the tensors they cut up have no batch axis.
    """
    given = dict(locals())
    if (kv_offsets is not None) != (q_offsets is not None and lengths is None):
        raise ValueError("kv_offsets must be given with q_offsets, unless lengths is")
    kv_len, kv_heads, _ = shape_of("k", k, 3 if kv_offsets else 4)[-3:]
    if lengths is None:
        return _request("attention", "q k v q_offsets kv_offsets", given, kv_len, kv_heads)
    names = "q k v lengths q_offsets"
    return _request("paged_attention", names, given, kv_len, kv_heads, page=None)


def paged_attention(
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
) -> Request:
    """`q[B,Sq,H,D]` over `lengths[B]` keys, in the `pages[P,2,Hk,page,D]` that `table` lists."""
    return _paged(dict(locals()))


def paged_attention_append(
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
) -> Request:
    """`paged_attention`, after `new_k` and `new_v` are written into `pages` as the last keys."""
    return _paged(dict(locals()))


def _paged(given: dict[str, Any]) -> Request:
    _, _, kv_heads, page, _ = shape_of("pages", given["pages"], 5)
    kv_len = shape_of("table", given["table"], 2)[1] * page
    names = "q pages table lengths q_offsets new_k new_v"
    append = "new_k" in given
    return _request("paged_attention", names, given, kv_len, kv_heads, page=page, append=append)


def _request(
    kernel: str, names: str, given: dict[str, Any], kv_len: Any, kv_heads: Any, **arguments: Any
) -> Request:
    q, packed = given["q"], given["q_offsets"] is not None
    *tokens, heads, dim = shape_of("q", q, 3 if packed else 4)
    one_of("align", given["align"], list(POSITIONS))
    arguments |= {name: given[name] for name in ("scale", "window", "softcap", "split", "lse")}
    arguments |= {name: _axes(name, given[name], heads) for name in ("mask", "bias")}
    causal = given["causal"] and given["align"]
    arguments |= dict(heads=heads, kv_heads=kv_heads, dim=dim, dtype=q.dtype)
    arguments |= dict(causal=causal, packed=packed and "zeros")
    if packed:
        lengths, workspace = dict.fromkeys(("batch", "q_len", "kv_len")), fixed_words(dim)
    else:
        lengths = {"batch": tokens[0], "q_len": tokens[1], "kv_len": kv_len}
        workspace = workspace_words(arguments | lengths)
    inputs = {name: given.get(name) for name in (*names.split(), "mask", "bias")}
    outputs = [q, *[Tensor(q.shape[:-1], "float32")] * bool(given["lse"])]
    return Request(kernel, arguments, lengths, inputs, outputs, workspace)


def _axes(name: str, tensor: Tensor | None, heads: Any) -> str | bool:
    if tensor is None:
        return False
    shape = shape_of(name, tensor, 4)
    letters = ("b", "h" if shape[1] == heads else "g", "q", "k")
    return "".join("1" if is_one(size) else a for size, a in zip(shape, letters, strict=True))
