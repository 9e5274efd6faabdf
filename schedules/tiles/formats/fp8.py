"""e4m3 values, alone or times a float32 scale for each block of the sum."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.runs import is_aligned_run, is_constant_over
from tirsched.schedules.tiles.formats.format import Factor, Format
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK


@dataclass(frozen=True)
class Fp8(Format):
    """A scale that is the same along the whole sum belongs to the epilogue, and not here."""

    bits = 8
    gemm_kernel = "gemm_fp8"

    def __str__(self) -> str:
        return f"fp8b{self.group}" if self.group else "fp8"

    def streams(self, dtype: str) -> bool:
        return False

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        values, *scales = [value.a, value.b] if isinstance(value, tirx.Mul) else [value]
        if ex.dtype_of(value) != "float32" or not isinstance(values, tirx.Cast):
            return None
        recognised = (
            ex.dtype_of(values.value) == dtype == FP8
            and is_aligned_run(values.value, depth, repeat=1)
            and all(is_constant_over(scale, depth, FP8_BLOCK) for scale in scales)
        )
        return (
            Factor(cls(FP8_BLOCK * len(scales)), values.value, (*scales,)) if recognised else None
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return {"scales": "block" if self.group else "row"}

    def group_starts(self, first: Expr, depth: int, k: int) -> list[Expr]:
        return [first]  # a step is one block
