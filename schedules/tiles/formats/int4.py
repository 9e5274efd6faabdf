"""FBGEMM's int4."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.runs import is_constant_over
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.formats.bytewise import byte_of
from tirsched.schedules.tiles.formats.fields import with_the_fourth_after
from tirsched.schedules.tiles.formats.format import Factor, Piece, bits_of
from tirsched.schedules.tiles.formats.nibbles import NibbleFormat
from tirsched.tir_kernels._options import HALF_DTYPES
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK, INT4_GROUPS


@dataclass(frozen=True)
class Int4(NibbleFormat):
    """A weight is `signed nibble * scale + zero`. A byte holds two, the lower nibble first."""

    scales_per_group = 2
    gemv_kernel = gemm_kernel = "gemm_int4"

    def __str__(self) -> str:
        return f"int4g{self.group}"

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        if isinstance(value, tirx.Cast) and ex.dtype_of(value) == dtype in HALF_DTYPES:
            value = value.value  # the kernel rounds each weight to that type anyway
        if not isinstance(value, tirx.Add) or dtype not in (*HALF_DTYPES, FP8):
            return None
        scaled, zero = _load_last(value)
        if not isinstance(scaled, tirx.Mul):
            return None
        level, scale = _load_last(scaled)
        loads = all(isinstance(term, ir.TensorLoad) for term in (scale, zero))
        if not loads or ex.dtype_of(scale) != ex.dtype_of(zero) or not isinstance(level, tirx.Cast):
            return None
        groups = [
            group
            for group in INT4_GROUPS
            if int(depth.size) % group == 0 and (dtype != FP8 or group >= FP8_BLOCK)
            if all(is_constant_over(term, depth, group) for term in (scale, zero))
        ]
        pairs = byte_of(level.value, depth, [*range(8), *range(-8, 0)])
        if not groups or pairs is None or ex.dtype_of(scale) not in (*HALF_DTYPES, "float32"):
            return None
        return Factor(cls(groups[-1], ex.dtype_of(scale)), pairs, (scale, zero))

    @property
    def arguments(self) -> dict[str, Any]:
        return {"group": self.group, "scale_dtype": self.scale_dtype}

    def streams(self, dtype: str) -> bool:
        return self.scale_dtype == dtype in HALF_DTYPES

    def load_pieces(self, pieces: list[Piece], at: Callable[[int, int], list[Expr]]) -> None:
        (piece,), (words, scale, zero) = pieces, at(0, 0)
        memory.load_global(piece.words, words, streaming=True)
        code.assign(piece.scale, bits_of(scale))
        code.assign(piece.zero, bits_of(zero))

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        unsigned = code.kept(piece.words[index] ^ ex.u32(0x88888888))
        terms = [halves.permute(term, term, 0x1010) for term in (piece.scale, piece.zero)]
        return [
            halves.fma(dtype, level, *terms) for level in halves.nibble_pairs(dtype, unsigned, 8)
        ]

    def paired(self, index: int) -> list[tuple[int, int]]:
        return with_the_fourth_after(index)


def _load_last(node: Expr) -> list[Expr]:
    sides = [ex.without_widening(side) for side in (node.a, node.b)]
    return sorted(sides, key=lambda side: isinstance(side, ir.TensorLoad))
