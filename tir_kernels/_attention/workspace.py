"""How large a workspace is enough on every GPU. The schedules keep within these numbers."""

from typing import Any

from tirsched.tir_kernels._attention.expressions import mentions
from tirsched.tir_kernels._attention.meaning import broadcast_axes
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._options import Arguments

COUNTER_WORDS = 4  # the tile scheduler's, at the start
WORD = 32  # keys whose mask bits share a word
STATE_WORDS = 4  # after a split's sums for a row: its reference, its total, and padding to 16 bytes
LEAST_KEYS = 256  # of a split; a shorter one saves less than the merge costs
LEAST_LATENT_KEYS = 128  # each of which is several times as large
FEW_QUERIES = 32  # up to here a fixed split size applies; longer runs of queries are never split
_SPLIT_ROWS = 16384  # a row for each warp of a large GPU, and then some


def _fixed_words(dim: int, rows: Any = _SPLIT_ROWS) -> Any:
    """By default enough for any lengths, unless there is a mask or a fixed split size."""
    return 2 * COUNTER_WORDS + rows * (dim + STATE_WORDS)


def _split_rows(rows: int, parts: int) -> int:
    """A CTA's share of uneven sequences may begin inside one, and end inside another."""
    return min(2 * rows * parts, _SPLIT_ROWS)


def latent_workspace_words(arguments: Arguments) -> Any:
    batch, q_len, kv_len = lengths = [arguments[name] for name in ("batch", "q_len", "kv_len")]
    if not all(isinstance(length, int) for length in lengths):
        return _fixed_words(arguments["dim"])
    parts = ceil_div(kv_len, arguments["page"]) * arguments["page"] // LEAST_LATENT_KEYS
    return _fixed_words(arguments["dim"], _split_rows(batch * q_len * arguments["heads"], parts))


def workspace_words(arguments: Arguments) -> Any:
    """The lengths may be TVM's or PyTorch's symbolic integers, and `None` with packed sequences."""
    batch, q_len, kv_len = lengths = [arguments[name] for name in ("batch", "q_len", "kv_len")]
    dim = arguments["v_dim"] or arguments["dim"]
    if any(length is None for length in lengths):
        return _fixed_words(dim)
    heads, page, split = arguments["heads"], arguments.get("page") or 1, arguments["split"]
    kv_heads, keys = arguments["kv_heads"] or heads, ceil_div(kv_len, page) * page
    rows = _SPLIT_ROWS
    if split:
        queries = min(q_len, FEW_QUERIES) if isinstance(q_len, int) else FEW_QUERIES
        rows = batch * queries * heads * ceil_div(keys, split)
    elif all(isinstance(length, int) for length in lengths):
        rows = _split_rows(batch * q_len * heads, keys // LEAST_KEYS)
    words = _fixed_words(dim, rows)
    if letters := _summary_axes(arguments):
        masks, queries = batch if "b" in letters else 1, q_len if "q" in letters else 1
        own = heads if letters & {"h", "g"} else 1
        row_tiles = max(own, heads // kv_heads) * ceil_div(q_len, 16)
        words += masks * (own * queries + row_tiles) * (keys // WORD + 8)
    return words


def _summary_axes(arguments: Arguments) -> set[str]:
    """The letters of the axes of a mask that reads tensors; none if there is no such mask."""
    letters, text = set(broadcast_axes(arguments).get("mask", "")), arguments["mask_mod"]
    if mentions(text, "load"):
        position = "qb" if "page" in arguments else "q"  # it follows from a sequence's length
        for index, axes in {"b": "b", "h": "h", "i": position, "load": "k"}.items():
            letters.update(axes * mentions(text, index))
    return letters
