"""MLC-LLM's q4f16_1."""

from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.runs import is_aligned_run, run_along
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.formats.fields import scaled, scaled_field, with_the_fourth_after
from tirsched.schedules.tiles.formats.format import Factor, Piece
from tirsched.schedules.tiles.formats.nibbles import NibbleFormat


@dataclass(frozen=True)
class Q4(NibbleFormat):
    """A weight is `(nibble - excess) * scale`. A word holds eight, the lowest nibble first."""

    gemv_kernel = gemm_kernel = "gemv_q4"

    def __str__(self) -> str:
        return f"q4g{self.group}"

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        parts = scaled_field(value, dtype)
        if parts is None or int(depth.size) % 32:
            return None
        level, excess, scale = parts
        scales, (axis,) = run_along(scale, depth), depth.extents
        if scales is None or scales.repeat % 32 or not isinstance(excess, int):
            return None
        if not is_aligned_run(level.words, depth, repeat=8) or not level.lies_at(axis, 4, range(8)):
            return None
        return Factor(cls(scales.repeat, dtype, excess), level.words, (scale,))

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        assert self.excess is not None
        return scaled(dtype, piece, halves.nibble_pairs(dtype, piece.words[index], self.excess))

    def paired(self, index: int) -> list[tuple[int, int]]:
        return with_the_fourth_after(index)
