"""MLC-LLM's q4f16_1."""

from dataclasses import dataclass

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.runs import is_aligned_run, run_along
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.formats.format import Factor
from tirsched.schedules.tiles.formats.nibbles import NibbleFormat
from tirsched.tir_kernels._options import HALF_DTYPES


@dataclass(frozen=True)
class Q4(NibbleFormat):
    """A weight is `(nibble - excess) * scale`. A word holds eight, the lowest nibble first."""

    gemv_kernel = gemm_kernel = "gemv_q4"

    def __str__(self) -> str:
        return f"q4g{self.group}"

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        if not isinstance(value, tirx.Mul) or int(depth.size) % 32:
            return None
        level, scale = (value.a, value.b)[:: -1 if isinstance(value.a, ir.TensorLoad) else 1]
        if not isinstance(level, tirx.Sub) or not isinstance(level.a, tirx.Cast):
            return None
        masked, excess, scales = level.a.value, ex.simplify(level.b), run_along(scale, depth)
        if not isinstance(masked, tirx.BitwiseAnd) or not isinstance(masked.a, tirx.RShift):
            return None
        if scales is None or not isinstance(excess, tirx.FloatImm):
            return None
        words, shift = masked.a.a, masked.a.b
        recognised = (
            ex.dtype_of(value) == dtype in HALF_DTYPES
            and ex.dtype_of(words) == "uint32"
            and is_aligned_run(words, depth, repeat=8)
            and ex.static(ex.simplify(masked.b)) == 15
            and _steps_by_nibbles(shift, depth)
            and scales.repeat % 32 == 0
            and excess.value in range(16)
        )
        if not recognised:
            return None
        return Factor(cls(scales.repeat, dtype, int(excess.value)), words, (scale,))

    def vector_pairs(self, dtype: str, words: list[Expr], scale: Expr, index: int) -> list[Expr]:
        assert self.excess is not None
        both, nothing = halves.permute(scale, scale, 0x1010), halves.constant(dtype, -0.0)
        levels = halves.nibble_pairs(dtype, words[index], self.excess)
        return [halves.fma(dtype, level, both, nothing) for level in levels]

    def paired_like_vector(self, activations: list[Expr]) -> list[Expr]:
        """`halves.nibble_pairs` pairs each weight with the fourth after it."""
        low_halves, high_halves = 0x5410, 0x7632
        return [
            halves.permute(activations[word], activations[word + 2], selector)
            for word in (0, 1)
            for selector in (low_halves, high_halves)
        ]


def _steps_by_nibbles(shift: Expr, depth: Axes) -> bool:
    """Whether `shift` is `k % 8 * 4`, however its casts are placed."""
    ((axis, extent),) = depth.extents.items()
    analyzer, word = tvm.sym.Analyzer(), tirx.Var("word", "int64")
    analyzer.bind(word, ir.Range.from_min_extent(ex.i64(0), extent // 8))
    return all(
        ex.static(analyzer.simplify(ex.substitute(shift, {axis: word * 8 + nibble}))) == nibble * 4
        for nibble in range(8)
    )
