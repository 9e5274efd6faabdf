"""Element-wise work on a left operand that lies in registers, as pairs of 16-bit values."""

import itertools
from collections.abc import Iterable, Iterator

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.fragment import BLOCK
from tirsched.schedules.tiles.mma import Slice


def widened(dtype: str, words: Slice) -> Iterator[Expr]:
    """A left operand's values in float32, in the order of a fragment's registers."""
    for word in (word for step in words for word in step):
        yield from halves.widen(dtype, word)


def narrowed(dtype: str, values: Iterable[Expr]) -> Slice:
    """The reverse of `widened`."""
    pending = iter(values)
    words = [halves.pack(dtype, low, next(pending)) for low in pending]
    return [words[first : first + 4] for first in range(0, len(words), 4)]


def causal_masks(first_row: Value, lane: Expr, columns: int) -> list[Expr]:
    """For each word of a warp's left operand, the bits that lie on or below the diagonal."""
    reach = code.variable("reach", first_row + lane // 4 - lane % 4 * 2)
    rooms = (reach + (down - step) for step in range(0, columns, BLOCK) for down in (0, 8))
    low, both = ex.u32(0xFFFF), ex.u32(0xFFFFFFFF)
    return [
        code.variable("mask", code.select(room > 0, both, code.select(room < 0, ex.u32(0), low)))
        for room in rooms
    ]


def mask_pairs(words: Slice, masks: list[Expr]) -> None:
    for word, mask in zip(itertools.chain(*words), masks, strict=True):
        code.assign(word, word & mask)
