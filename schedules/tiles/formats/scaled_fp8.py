"""e4m3 weights with a scale for each block, beside 16-bit activations."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.runs import is_aligned_run, is_constant_over
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.formats.format import Factor, Format, Levels, Piece
from tirsched.schedules.tiles.shared import Cursor, SharedTile
from tirsched.tir_kernels._options import HALF_DTYPES
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK


@dataclass(frozen=True)
class ScaledFp8(Format):
    """A weight is the product in float32, rounded to the activations' type."""

    bits, packed = 8, True
    gemv_kernel = gemm_kernel = "gemm"
    group: int = FP8_BLOCK
    rounds_scale: bool = False  # to that type first, as MLC-LLM does

    def __str__(self) -> str:
        return "w8b128"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"weights": "fp8"}

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        if ex.dtype_of(value) != dtype or dtype not in HALF_DTYPES or int(depth.size) % 16:
            return None
        product = value.value if isinstance(value, tirx.Cast) else value
        if not isinstance(product, tirx.Mul) or ex.dtype_of(product) not in (dtype, "float32"):
            return None
        sides = (
            side.value if isinstance(side, tirx.Cast) else side for side in (product.a, product.b)
        )
        values, scale = sorted(sides, key=lambda side: ex.dtype_of(side) != FP8)
        recognised = (
            (ex.dtype_of(values), ex.dtype_of(scale)) == (FP8, "float32")
            and is_aligned_run(values, depth, repeat=1)
            and isinstance(scale, ir.TensorLoad)
            and is_constant_over(scale, depth, FP8_BLOCK)
        )
        own = cls(rounds_scale=ex.dtype_of(product) == dtype)
        return Factor(own, values, (scale,)) if recognised else None

    def scale_registers(self, loaded: list[Expr], dtype: str) -> list[Expr]:
        scales = (ex.cast("float32", ex.cast(dtype, s)) if self.rounds_scale else s for s in loaded)
        return [code.variable("word", tirx.reinterpret("uint32", code.kept(s))) for s in scales]

    def levels(self, tile: SharedTile, lane: Expr, row: Value, depth: Value, dtype: str) -> Levels:
        return _Reader(tile, lane, row, depth)

    def dequantised(self, dtype: str, levels: Expr, *scales: Expr) -> Expr:
        """`levels` is a pair of float16."""
        pair = (ex.cast("float32", halves.unpack("float16", levels, half)) for half in (0, 1))
        return halves.pack(dtype, *(x * tirx.reinterpret("float32", *scales) for x in pair))

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        scales = self.scale_registers([tirx.reinterpret("float32", piece.scale)], dtype)
        pairs = (_pairs(word) for word in piece.words[2 * index : 2 * index + 2])
        return [self.dequantised(dtype, pair, *scales) for two in pairs for pair in two]


def _pairs(word: Expr) -> list[Expr]:
    return [halves.from_e4m3("float16", word, at, at + 1) for at in (0, 2)]


class _Reader:
    def __init__(self, tile: SharedTile, lane: Expr, first_row: Value, first_depth: Value) -> None:
        own_word = tile.cursor(first_row + lane // 4, first_depth // 2).offset + lane % 4 // 2 * 4
        self._cursor, self._own_bytes = (
            Cursor(tile, code.kept(own_word)),
            lane % 2 * 0x2222 + 0x5410,
        )

    def read(self, offset: Value, row: int, step: int) -> list[Expr]:
        cursor, lines = self._cursor.moved(offset), []
        for down in (0, 8):
            (low,), (high,) = (
                memory.load_shared(cursor.address(row + down, 8 * step + at), 1) for at in (0, 4)
            )
            lines.append(_pairs(halves.permute(low, high, self._own_bytes)))
        return [pairs[at] for at in (0, 1) for pairs in lines]
