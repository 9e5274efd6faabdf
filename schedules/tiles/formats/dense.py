"""Values that are multiplied as they are."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.tiles.formats.format import Factor, Format
from tirsched.tir_kernels._options import HALF_DTYPES


@dataclass(frozen=True)
class Dense(Format):
    """A 16-bit tensor, or any 16-bit expression, which is then worked out element by element."""

    bits = 16
    gemv_kernel, gemm_kernel = "gemv", "gemm"

    def __str__(self) -> str:
        return "dense"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"weights": None}

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        return Factor(cls(), value) if ex.dtype_of(value) == dtype in HALF_DTYPES else None
