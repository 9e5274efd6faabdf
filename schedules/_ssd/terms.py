"""What both forms of the scan do to fragments: decay the weights, add the skip, apply the gate."""

import itertools
import math
from collections.abc import Iterable, Iterator

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._tiles import code, halves
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import BLOCK, Fragment
from tirsched.schedules._tiles.mma import Slice
from tirsched.tir_kernels._ssd_meaning import Scan, silu

LOG2_E = math.log2(math.e)


def plainly_read(scan: Scan) -> list[Buffer]:
    names = ("dt", "A", "D", "dt_bias", "lengths", "offsets")
    return [scan[name] for name in names if name in scan]


def decay(exponent: Expr) -> Expr:
    """2 to a difference of running sums, held to 1: rounding must not turn it into growth."""
    return code.computed("cvt.ftz.sat.f32.f32", "float32", tirx.exp2(exponent))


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


def gate(dtype: str, y: Fragment, z: Slice) -> None:
    for value, factor in zip(y.registers, widened(dtype, z), strict=True):
        code.assign(value, value * silu(factor))
