"""What both forms of the scan do to fragments: decay the weights, add the skip, apply the gate."""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._tiles import code, halves
from tirsched.schedules._tiles.fragment import Fragment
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
        yield from (ex.cast("float32", halves.unpack(dtype, word, half)) for half in (0, 1))


def gate(dtype: str, y: Fragment, z: Slice) -> None:
    for value, factor in zip(y.registers, widened(dtype, z), strict=True):
        code.assign(value, value * silu(factor))
