"""What all forms of the scan share: the decay between tokens, and the gate."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.mma import Slice
from tirsched.schedules.tiles.operands import widened
from tirsched.tir_kernels._scan.meaning import Scan, silu

LOG2_E = math.log2(math.e)


def plainly_read(scan: Scan, *others: Buffer | None) -> list[Buffer]:
    named = map(scan.tensors.get, ("dt", "A", "g", "decay", "D", "dt_bias", "lengths", "offsets"))
    return [tensor for tensor in (*named, *others) if tensor is not None]


def decay(exponent: Expr) -> Expr:
    """2 to a difference of running sums, held to 1: rounding must not turn it into growth."""
    return code.computed("cvt.ftz.sat.f32.f32", "float32", tirx.exp2(exponent))


def decay_in(scan: Scan) -> Callable[[Expr], Expr]:
    return tirx.exp2 if scan.may_grow else decay


def gate(dtype: str, y: Fragment, z: Slice) -> None:
    for value, factor in zip(y.registers, widened(dtype, z), strict=True):
        code.assign(value, value * silu(factor))
