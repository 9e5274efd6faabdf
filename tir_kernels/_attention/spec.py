"""Attention's options, and the tensors that follow from them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated, Any

from tvm import te, tirx

from tirsched.tir_kernels._attention.loops import plain_attention
from tirsched.tir_kernels._attention.meaning import BROADCAST, POSITIONS, Attention, broadcast_axes
from tirsched.tir_kernels._attention.tracing import traced_mods
from tirsched.tir_kernels._attention.workspace import workspace_words
from tirsched.tir_kernels._options import (
    HALF_DTYPES,
    MAX_SIZE,
    PACKINGS,
    Arguments,
    Batch,
    Choice,
    Half,
    Length,
    Letters,
    Mod,
    Positive,
    Size,
    TensorList,
    multiple,
)
from tirsched.tir_kernels._products.quantize import FP8
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter, token_axes

MAX_DIM = 256
_MODS = ("score_mod", "mask_mod", "aux")
SPLIT_UNIT = 128  # every key block of a few-query kernel divides it

Queries = Annotated[int | None, Length("queries; `batch * q_len * heads` is at most 2^30")]
Keys = Annotated[int | None, Length("keys; in a cache, the most that there can be", typical=4096)]
Heads = Annotated[int, Size("query heads", unit="kv_heads")]
KeyHeads = Annotated[int | None, Size("key and value heads; by default `heads`", optional=True)]
Dim = Annotated[int, Size("a head's size; it costs as the next multiple of 32", MAX_DIM, unit=8)]
Page = Annotated[
    int | None, Size("keys in a page; `None` takes a contiguous `k` and `v`", optional=True)
]
Causal = Annotated[
    bool | str, Choice("a query sees no key past its position", (False, True, *POSITIONS))
]
Scale = Annotated[float | None, Positive("multiplies the scores; by default `dim ** -0.5`")]
Window = Annotated[
    int | None, Size("a query sees the keys less than this far from its position", optional=True)
]
Softcap = Annotated[
    float | None, Positive("a scaled score `s` becomes `softcap * tanh(s / softcap)`")
]
Mask = Annotated[bool | str, Letters("adds a bool tensor, true where a key is seen", *BROADCAST)]
Bias = Annotated[bool | str, Letters("adds a tensor to the scores, after the softcap", *BROADCAST)]
Packed = Annotated[
    bool | str, Choice("sequences of unequal length, without a mask, bias or split", PACKINGS)
]
Append = Annotated[
    bool, Choice("first writes `new_k` and `new_v` as the last keys, which `lengths` counts")
]
Split = Annotated[
    int | None,
    Size(
        "a fixed number of keys for each split: a result then depends on no other sequence,"
        " nor on `kv_len`",
        unit=SPLIT_UNIT,
        optional=True,
    ),
]
Lse = Annotated[bool, Choice("adds the natural log-sum-exp of each row, in float32")]
ValueDim = Annotated[
    int | None,
    Size("a value head's size, without pages; by default `dim`", MAX_DIM, unit=8, optional=True),
]
Sinks = Annotated[
    bool | str,
    Choice(
        "adds a logit for each head to the softmax's total, in this type; `True` is float32",
        (False, True, *HALF_DTYPES),
    ),
]
CacheType = Annotated[
    str | None,
    Choice("the pages' type, if not `dtype`; it adds `k_scale` and `v_scale`", (None, FP8)),
]
ScoreMod = Annotated[Any, Mod("`(score, b, h, i, j, *aux)` to the new score, after the bias")]
MaskMod = Annotated[Any, Mod("`(b, h, i, j, *aux)` to whether query `i` sees key `j`")]
Aux = Annotated[Any, TensorList("the tensors that those two read")]


def attention(
    *,
    batch: Batch,
    q_len: Queries,
    kv_len: Keys,
    heads: Heads,
    dim: Dim,
    kv_heads: KeyHeads = None,
    dtype: Half = "float16",
    causal: Causal = False,
    scale: Scale = None,
    window: Window = None,
    softcap: Softcap = None,
    mask: Mask = False,
    bias: Bias = False,
    packed: Packed = False,
    split: Split = None,
    lse: Lse = False,
    v_dim: ValueDim = None,
    sinks: Sinks = False,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    aux: Aux = (),
) -> tirx.PrimFunc:
    """`(q[B,Sq,H,D], k[B,Sk,Hk,D], v, ..., workspace, out[B,Sq,H,D], lse[B,Sq,H]?)`.

    The dots stand for `mask?, bias?, sinks?, aux...`.
    With `packed`, q, k, v and the outputs lose their batch axis, and `q_offsets[B+1]` and
    `kv_offsets[B+1]` follow v. docs/attention.md defines each option.
    """
    return ATTENTION.make(**_traced(locals()))


def paged_attention(
    *,
    batch: Batch,
    q_len: Queries,
    kv_len: Keys,
    heads: Heads,
    dim: Dim,
    kv_heads: KeyHeads = None,
    page: Page = 16,
    dtype: Half = "float16",
    causal: Causal = True,
    scale: Scale = None,
    window: Window = None,
    softcap: Softcap = None,
    mask: Mask = False,
    bias: Bias = False,
    packed: Packed = False,
    append: Append = False,
    split: Split = None,
    lse: Lse = False,
    v_dim: ValueDim = None,
    sinks: Sinks = False,
    score_mod: ScoreMod = None,
    mask_mod: MaskMod = None,
    aux: Aux = (),
    cache_dtype: CacheType = None,
) -> tirx.PrimFunc:
    """`(q, pages[P,2,Hk,page,D], table[B,kv_len/page], lengths[B], ..., workspace, out, lse?)`.

    `page=None` takes a contiguous cache `k[B,kv_len,Hk,D], v` in place of pages and table. The
    dots stand for `k_scale?, v_scale?, q_offsets?, new_k?, new_v?, mask?, bias?, sinks?, aux...`.
    """
    return PAGED_ATTENTION.make(**_traced(locals()))


def _traced(arguments: Arguments) -> Arguments:
    """With the two functions as text, and with the shapes and types of their tensors."""
    score_mod, mask_mod, tensors = traced_mods(*(arguments[name] for name in _MODS))
    if not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        raise ValueError("aux, and any tensor that a function captures, must be a te.placeholder")
    types = tuple(
        (tuple(int(n) if isinstance(n, tirx.IntImm) else None for n in t.shape), str(t.dtype))
        for t in tensors
    )
    return {**arguments, **dict(zip(_MODS, (score_mod, mask_mod, types), strict=True))}


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    packed, cached, kv_len = arguments["packed"], "page" in arguments, "kv_len"
    kv_heads = "heads" if arguments["kv_heads"] is None else "kv_heads"
    queries = token_axes(arguments, "q_len", packed)
    dims = {"k": "dim", "v": "dim" if arguments["v_dim"] is None else "v_dim"}
    yield Parameter("q", f"{queries} heads dim")
    if arguments.get("page"):
        pages = "ceil_div(kv_len,page)"
        if arguments["kv_len"] is None:
            pages, kv_len = "table_pages", "table_pages*page"
        yield Parameter("pages", f"page_count 2 {kv_heads} page dim", "cache_dtype|dtype")
        yield Parameter("table", f"batch {pages}", "int32")
    else:
        keys = token_axes(arguments, "kv_len", packed and not cached)
        yield from (Parameter(name, f"{keys} {kv_heads} {dims[name]}") for name in "kv")
    if cached:
        yield Parameter("lengths", "batch", "int32")
    if arguments.get("cache_dtype"):
        yield from (Parameter(f"{name}_scale", kv_heads, "float32") for name in "kv")
    if packed:
        # TVM reads a symbolic size only from an axis of exactly that length.
        count = "batch+1" if cached or arguments["batch"] is not None else "offset_count"
        for name in ["q_offsets"] if cached else ["q_offsets", "kv_offsets"]:
            yield Parameter(name, count, "int32")
    if arguments.get("append"):
        yield from (Parameter(f"new_{n}", f"{queries} {kv_heads} {dims[n]}") for n in "kv")
    axes = {"1": "1", "b": "batch", "h": "heads", "g": kv_heads, "q": "q_len", "k": kv_len}
    for name, letters in broadcast_axes(arguments).items():
        shape = " ".join(axes[letter] for letter in letters)
        yield Parameter(name, shape, "bool" if name == "mask" else "dtype")
    if sinks := arguments["sinks"]:
        yield Parameter("sinks", "heads", sinks if sinks in HALF_DTYPES else "float32")
    for number, (sizes, dtype) in enumerate(arguments["aux"]):
        words = (str(size or f"aux{number}_{axis}") for axis, size in enumerate(sizes))
        yield Parameter(f"aux{number}", " ".join(words), dtype)
    yield Parameter("workspace", "workspace_size", "float32")
    yield Parameter("out", f"{queries} heads {dims['v']}")
    if arguments["lse"]:
        yield Parameter("lse", f"{queries} heads", "float32")


def _check(arguments: Arguments) -> None:
    for name in ("mask", "bias", "split"):
        if arguments["packed"] and arguments[name]:
            raise ValueError(f"{name} must be left out with packed, as it needs one q_len")
    if arguments.get("page") and arguments["v_dim"] not in (None, arguments["dim"]):
        raise ValueError("v_dim must be dim with pages, which hold keys and values of one size")
    if arguments.get("cache_dtype") and not arguments["page"]:
        raise ValueError("cache_dtype must be left out without pages")
    if arguments.get("cache_dtype"):
        multiple("with cache_dtype, dim", arguments["dim"], 16)
    check_rows(arguments)


def check_rows(arguments: Arguments) -> None:
    rows = math.prod(int(arguments[name] or 1) for name in ("batch", "q_len", "heads"))
    if rows > MAX_SIZE:
        raise ValueError(f"batch * q_len * heads must be at most {MAX_SIZE}, got {rows}")


def loops_of(declared: Declared) -> tirx.PrimFunc:
    return plain_attention(Attention.of(declared))


ATTENTION = Spec(
    attention,
    _parameters,
    loops_of,
    _check,
    workspace=workspace_words,
    labelled=True,
    unlabelled_defaults=("v_dim", "sinks", *_MODS, "cache_dtype"),
)
PAGED_ATTENTION = dataclasses.replace(
    ATTENTION,
    function=paged_attention,
    mutates=lambda arguments: "pages" if arguments.get("append") else None,
)
