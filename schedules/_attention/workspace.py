"""How large a workspace is enough for every configuration, on every GPU."""

from tvm import tirx

from tirsched.schedules._attention.feed import COUNTER_WORDS
from tirsched.schedules._attention.mask import WORD
from tirsched.schedules._attention.model import FEW_QUERIES
from tirsched.schedules._attention.rule import match_attention
from tirsched.schedules._attention.splits import LEAST_KEYS, STATE_WORDS
from tirsched.schedules._hardware import ceil_div
from tirsched.tir_kernels._arguments import size
from tirsched.tir_kernels._attention import describe

_LENGTHS = ("batch", "q_len", "kv_len")
_SPLIT_ROWS = 16384  # a row for each warp of a large GPU, and then some


def workspace_size(func: tirx.PrimFunc, **lengths: int) -> int:
    """The float32 elements of `func`'s `workspace` tensor.

    `lengths` gives the largest value of each argument that was left symbolic.
    """
    matched = match_attention(func)
    if matched is None:
        raise ValueError("func must be a kernel of tir_kernels that has a workspace")
    if unknown := sorted(lengths.keys() - set(_LENGTHS)):
        raise ValueError(f"lengths must be among {', '.join(_LENGTHS)}, got {unknown[0]}")
    arguments = matched[0] | lengths
    batch, q_len, _ = (int(size(name, arguments[name])) for name in _LENGTHS)
    meaning = describe(arguments)
    keys, words = int(meaning.capacity), 2 * COUNTER_WORDS
    if "mask" in meaning:
        masks, heads, queries, _ = map(int, meaning["mask"].shape)
        row_tiles = (meaning.heads if heads > 1 else meaning.group) * ceil_div(q_len, 16)
        words += masks * (heads * queries + row_tiles) * (keys // WORD + 8)
    if meaning.split:
        rows = batch * min(q_len, FEW_QUERIES) * meaning.heads * ceil_div(keys, meaning.split)
    else:
        rows = min(batch * q_len * meaning.heads * (keys // LEAST_KEYS), _SPLIT_ROWS)
    return words + rows * (meaning.dim + STATE_WORDS)
