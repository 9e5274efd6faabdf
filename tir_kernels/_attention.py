"""Attention: the arguments that users give, and the tensors that follow from them."""

import math
from numbers import Real
from typing import Any

from tvm import tirx

from tirsched.tir_kernels._arguments import (
    HALF_DTYPES,
    MAX_SIZE,
    PACKINGS,
    identified,
    length,
    multiple,
    one_of,
    size,
    tensor,
    total,
)
from tirsched.tir_kernels._attention_loops import plain_attention
from tirsched.tir_kernels._attention_meaning import POSITIONS, Attention

MAX_DIM = 256
SPLIT_UNIT = 128  # every key block of a few-query kernel divides it


def attention(
    *,
    batch: int | None,
    q_len: int | None,
    kv_len: int | None,
    heads: int,
    dim: int,
    kv_heads: int | None = None,
    dtype: str = "float16",
    causal: bool | str = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: bool | str = False,
    bias: bool | str = False,
    packed: bool | str = False,
    split: int | None = None,
    lse: bool = False,
) -> tirx.PrimFunc:
    """`(q[B,Sq,H,D], k[B,Sk,Hk,D], v, mask?, bias?, workspace, out[B,Sq,H,D], lse[B,Sq,H]?)`.

    With `packed`, q, k, v and the outputs lose their batch axis, and `q_offsets[B+1]` and
    `kv_offsets[B+1]` follow v. docs/attention.md defines each option.
    """
    return _build("attention", dict(locals()))


def paged_attention(
    *,
    batch: int | None,
    q_len: int | None,
    kv_len: int | None,
    heads: int,
    dim: int,
    kv_heads: int | None = None,
    page: int | None = 16,
    dtype: str = "float16",
    causal: bool | str = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: bool | str = False,
    bias: bool | str = False,
    packed: bool | str = False,
    append: bool = False,
    split: int | None = None,
    lse: bool = False,
) -> tirx.PrimFunc:
    """`(q, pages[P,2,Hk,page,D], table[B,kv_len/page], lengths[B], ..., workspace, out, lse?)`.

    `page=None` takes a contiguous cache `k[B,kv_len,Hk,D], v` in place of pages and table. The
    dots stand for `q_offsets?, new_k?, new_v?, mask?, bias?`.
    """
    return _build("paged_attention", dict(locals()))


def _build(kernel: str, arguments: dict[str, Any]) -> tirx.PrimFunc:
    meaning = describe(arguments)
    return identified(plain_attention(meaning), kernel, arguments)


def describe(arguments: dict[str, Any]) -> Attention:
    """Checks either kernel's arguments, and declares its tensors in their order."""
    given = {"page": None, "append": False, **arguments}
    heads, dim, page = (given[name] for name in ("heads", "dim", "page"))
    kv_heads = heads if given["kv_heads"] is None else given["kv_heads"]
    _check_options(given, kv_heads)
    batch, q_len = (length(name, given[name]) for name in ("batch", "q_len"))
    kv_len, dtype, cached = length("kv_len", given["kv_len"]), given["dtype"], "page" in arguments
    packed_keys = bool(given["packed"]) and not cached
    queries = [total("q_len", batch, q_len)] if given["packed"] else [batch, q_len]
    keys = [total("kv_len", batch, kv_len)] if packed_keys else [batch, kv_len]
    rows = heads * math.prod(int(extent) for extent in queries if isinstance(extent, tirx.IntImm))
    if rows > MAX_SIZE:
        raise ValueError(f"batch * q_len * heads must be at most {MAX_SIZE}, got {rows}")

    tensors = [tensor("q", [*queries, heads, dim], dtype)]
    if page:
        static = given["kv_len"] is not None
        width = (kv_len + page - 1) // page if static else length("table_pages", None)
        kv_len = kv_len if static else width * page
        tensors += [
            tensor("pages", [length("page_count", None), 2, kv_heads, page, dim], dtype),
            tensor("table", [batch, width], "int32"),
        ]
    else:
        tensors += [tensor(name, [*keys, kv_heads, dim], dtype) for name in "kv"]
    if cached:
        tensors.append(tensor("lengths", [batch], "int32"))
    if given["packed"]:
        bounds = length("offset_count", None) if packed_keys and given["batch"] is None else None
        names = ["q_offsets", "kv_offsets"][: 1 + packed_keys]
        tensors += [tensor(n, [batch + 1 if bounds is None else bounds], "int32") for n in names]
    if given["append"]:
        tensors += [tensor(name, [*queries, kv_heads, dim], dtype) for name in ("new_k", "new_v")]
    extents = {"1": 1, "b": batch, "h": heads, "g": kv_heads, "q": q_len, "k": kv_len}
    axes = {name: broadcast_axes(name, given[name]) for name in ("mask", "bias") if given[name]}
    for name, letters in axes.items():
        shape = [extents[letter] for letter in letters]
        tensors.append(tensor(name, shape, "bool" if name == "mask" else dtype))
    tensors.append(tensor("workspace", [length("workspace_size", None)], "float32"))
    tensors.append(tensor("out", [*queries, heads, dim], dtype))
    if given["lse"]:
        tensors.append(tensor("lse", [*queries, heads], "float32"))
    return Attention(
        {t.name: t for t in tensors},
        causal=bool(given["causal"]),
        alignment=given["causal"] if given["causal"] in POSITIONS else "bottom_right",
        scale=float(given["scale"] or dim**-0.5),
        window=int(given["window"] or 0),
        softcap=float(given["softcap"] or 0),
        split=int(given["split"] or 0),
        axes=axes,
        zeroed=given["packed"] == "zeros",
    )


def _check_options(given: dict[str, Any], kv_heads: int) -> None:
    one_of("dtype", given["dtype"], HALF_DTYPES)
    one_of("causal", given["causal"], (False, True, *POSITIONS))
    one_of("packed", given["packed"], PACKINGS)
    for name in ("append", "lse"):
        one_of(name, given[name], (False, True))
    multiple("dim", given["dim"], 8, limit=MAX_DIM)
    multiple("heads", given["heads"], int(size("kv_heads", kv_heads)), "kv_heads")
    for name in ("page", "window"):
        if given[name] is not None:
            size(name, given[name])
    if given["split"] is not None:
        multiple("split", given["split"], SPLIT_UNIT)
    for name in ("scale", "softcap"):
        value = given[name]
        if value is not None and not (isinstance(value, Real) and 1e-30 < float(value) < 1e30):
            raise ValueError(f"{name} must be a number from 1e-30 to 1e30, got {value!r}")
    for name in ("mask", "bias", "split"):
        if given["packed"] and given[name]:
            raise ValueError(f"{name} must be left out with packed, as it needs one q_len")


def broadcast_axes(name: str, value: object) -> str:
    letters = "11qk" if value == 1 else str(value)
    options = ("b1", "hg1", "q1", "k1")
    if len(letters) != 4 or any(a not in o for a, o in zip(letters, options, strict=True)):
        raise ValueError(f"{name} must be True, or a letter each of {options}, got {value!r}")
    return letters
