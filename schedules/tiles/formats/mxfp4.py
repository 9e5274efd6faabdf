"""The open microscaling format with four bits, as gpt-oss has it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import u32
from tirsched.schedules.core.runs import is_constant_over
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.formats.bytewise import BYTES, byte_of, table_of
from tirsched.schedules.tiles.formats.fields import with_the_fourth_after
from tirsched.schedules.tiles.formats.format import Factor, Format, Levels, Piece
from tirsched.schedules.tiles.formats.nibbles import NibbleReader
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._options import HALF_DTYPES
from tirsched.tir_kernels._products.quantize import E2M1, MX_BIAS, MX_GROUP

# How far up an e2m1's fields move to lie in a type's lowest exponents, and the factor that makes
# the result its value.
_WIDENED = {"float16": (9, 2.0**14), "bfloat16": (6, 2.0**126)}


@dataclass(frozen=True)
class Mxfp4(Format):
    """A weight is an e2m1 times a power of two. A byte holds two, the lower nibble first."""

    bits, packed = 4, True
    gemv_kernel = gemm_kernel = "gemm"
    group: int = MX_GROUP

    def __str__(self) -> str:
        return "mxfp4"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"weights": "mxfp4"}

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        if ex.dtype_of(value) != dtype or dtype not in HALF_DTYPES or int(depth.size) % MX_GROUP:
            return None
        value = value.value if isinstance(value, tirx.Cast) else value
        if not isinstance(value, tirx.Mul):
            return None
        level, scale = sorted(
            (value.a, value.b), key=lambda x: is_constant_over(x, depth, MX_GROUP)
        )
        pairs, (exponent, *_) = byte_of(level, depth, E2M1), [*ex.loads(scale), None]
        if pairs is None or not isinstance(exponent, ir.TensorLoad):
            return None
        powers = table_of(scale, exponent) if ex.dtype_of(exponent) == "uint8" else None
        usual = powers is not None and np.array_equal(powers[1:-1], 2.0 ** (BYTES[1:-1] - MX_BIAS))
        return (
            Factor(cls(), pairs, (exponent,))
            if usual and is_constant_over(exponent, depth, MX_GROUP)
            else None
        )

    def scale_registers(self, loaded: list[Expr], dtype: str) -> list[Expr]:
        if dtype == "bfloat16":  # whose exponent it is
            return [code.variable("scale", u32(exponent) * u32(0x00800080)) for exponent in loaded]
        powers = (
            code.kept(tirx.reinterpret("float32", code.kept(u32(e) << u32(23)))) for e in loaded
        )
        return [halves.pack(dtype, power, power) for power in powers]

    def levels(self, tile: SharedTile, lane: Expr, row: Value, depth: Value, dtype: str) -> Levels:
        return _Reader(tile, lane, row, depth)

    def dequantised(self, dtype: str, levels: Expr, *scales: Expr) -> Expr:
        return _weights(dtype, levels, 0, *scales)

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        (scale,), word = self.scale_registers([piece.scale], dtype), piece.words[index]
        words = word, code.kept(word >> u32(8))
        return [_weights(dtype, words[at // 2], at % 2, scale) for at in range(4)]

    def paired(self, index: int) -> list[tuple[int, int]]:
        return with_the_fourth_after(index)


class _Reader(NibbleReader):
    def read(self, offset: Value, row: int, step: int) -> list[Expr]:
        """With a nibble at the bottom of each half."""
        selector = self._place * 0x101 + 0x400
        words = self._own_words(offset, row, step)
        return [halves.permute(word, word >> u32(4), selector) for word in words]


def _weights(dtype: str, word: Expr, nibble: int, scale: Expr) -> Expr:
    """Of each half's first or second nibble. Products move the bits, on units that are idle."""
    (shift, factor), low = _WIDENED[dtype], 4 * nibble
    if dtype == "bfloat16":  # two copies lie apart: one gives the size, and one the sign
        copies = (word & u32(0x000F000F << low)) * u32((2**12 + 2**shift) >> low)
        small = copies & u32((0x8000 | 7 << shift) * 0x10001)
    else:
        size, sign = (word & u32(mask << low) for mask in (0x00070007, 0x00080008))
        small = size * u32(2**shift >> low) + sign * u32(2**12 >> low)
    nothing = halves.constant(dtype, -0.0)
    levels = halves.fma(dtype, small, halves.constant(dtype, factor), nothing)
    return halves.fma(dtype, levels, scale, nothing)
