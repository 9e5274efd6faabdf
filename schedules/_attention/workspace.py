"""How large a workspace is enough for every configuration, on every GPU."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx

from tirsched.schedules._attention.feed import COUNTER_WORDS
from tirsched.schedules._attention.mask import WORD
from tirsched.schedules._attention.model import FEW_QUERIES
from tirsched.schedules._attention.splits import LEAST_KEYS, STATE_WORDS
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._identify import arguments_of
from tirsched.tir_kernels import attention, paged_attention
from tirsched.tir_kernels._arguments import size
from tirsched.tir_kernels._attention import broadcast_axes

_LENGTHS = ("batch", "q_len", "kv_len")
_SPLIT_ROWS = 16384  # a row for each warp of a large GPU, and then some


def workspace_size(func: tirx.PrimFunc, **lengths: int) -> int:
    """The float32 elements of `func`'s `workspace` tensor.

    `lengths` gives the largest value of each argument that was left symbolic.
    """
    arguments = arguments_of(func, attention) or arguments_of(func, paged_attention)
    if arguments is None:
        raise ValueError("func must be a kernel of tir_kernels that has a workspace")
    if unknown := sorted(lengths.keys() - set(_LENGTHS)):
        raise ValueError(f"lengths must be among {', '.join(_LENGTHS)}, got {unknown[0]}")
    arguments |= lengths
    return workspace_words(arguments | {n: _length(n, arguments[n]) for n in _LENGTHS})


def _length(name: str, value: object) -> int:
    return 0 if value == 0 else int(size(name, value))


def fixed_words(dim: int, rows: Any = _SPLIT_ROWS) -> Any:
    """By default enough for any lengths, unless there is a mask or a fixed split size."""
    return 2 * COUNTER_WORDS + rows * (dim + STATE_WORDS)


def workspace_words(arguments: Mapping[str, Any]) -> Any:
    """For a kernel's arguments. The lengths may be TVM's or PyTorch's symbolic integers."""
    batch, q_len, kv_len = lengths = [arguments[name] for name in _LENGTHS]
    heads, page, split = arguments["heads"], arguments.get("page") or 1, arguments["split"]
    kv_heads, keys = arguments["kv_heads"] or heads, ceil_div(kv_len, page) * page
    rows = _SPLIT_ROWS
    if split:
        queries = min(q_len, FEW_QUERIES) if isinstance(q_len, int) else FEW_QUERIES
        rows = batch * queries * heads * ceil_div(keys, split)
    elif all(isinstance(length, int) for length in lengths):
        rows = min(batch * q_len * heads * (keys // LEAST_KEYS), _SPLIT_ROWS)
    words = fixed_words(arguments["dim"], rows)
    if arguments["mask"]:
        extents = {"1": 1, "b": batch, "h": heads, "g": kv_heads, "q": q_len}
        masks, units, queries = (extents[a] for a in broadcast_axes("mask", arguments["mask"])[:3])
        row_tiles = (heads if units > 1 else heads // kv_heads) * ceil_div(q_len, 16)
        words += masks * (units * queries + row_tiles) * (keys // WORD + 8)
    return words
