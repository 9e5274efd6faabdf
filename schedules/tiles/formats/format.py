"""What every operand format says about itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.tiles import halves
from tirsched.tir_kernels._integers import ceil_div


@dataclass(frozen=True)
class Format(ABC):
    """`str` gives its name in logs."""

    bits: ClassVar[int]  # of a value
    # Whether threads unpack the values. They then are the tensor cores' left operand, since only
    # that one can come from registers.
    packed: ClassVar[bool] = False
    scales_per_group: ClassVar[int] = 1
    gemv_kernel: ClassVar[str] = ""  # those of `tir_kernels` with such weights; "" if there is none
    gemm_kernel: ClassVar[str]

    group: int = 0  # values along the sum that share their scales; 0 if there are no scales

    @classmethod
    @abstractmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> "Factor | None":
        """`value`'s parts, if it is in this format and can be multiplied by values of `dtype`."""

    @property
    def arguments(self) -> dict[str, Any]:
        """What its kernels take to have this format."""
        return {"group": self.group}

    def scale_words(self, depth: int) -> int:
        """The 32-bit words that a row's scales take, for a step of `depth`."""
        return ceil_div(depth, self.group) * self.scales_per_group if self.group else 0

    def operand_registers(self, depth: int) -> int:
        """That a lane needs to hold a band's operand for `depth` of a 16-bit sum, twice over."""
        return depth // 2 if self.packed else 0

    def group_starts(self, first: Expr, depth: int, k: int) -> list[Expr]:
        """Where the groups of the step from `first` begin. Past the sum's end, its last counts."""
        return [tirx.min(first + at, k - 1) for at in range(0, depth, self.group)]

    def scale_registers(self, loaded: list[Expr], dtype: str) -> list[Expr]:
        """Pairs for arithmetic in the activations' `dtype`, if the scales have it; else float32."""
        values = self._adjusted([ex.cast("float32", value) for value in loaded], dtype)
        if ex.dtype_of(loaded[0]) == dtype:
            return [halves.pack(dtype, value, value) for value in values]
        return [code.variable("word", tirx.reinterpret("uint32", value)) for value in values]

    def _adjusted(self, scales: list[Expr], dtype: str) -> list[Expr]:
        return scales

    def vector_pairs(self, dtype: str, words: list[Expr], scale: Expr, index: int) -> list[Expr]:
        """GEMV: the `index`-th eight weights of the 16 bytes in `words`, as four pairs."""
        return words

    def paired_like_vector(self, activations: list[Expr]) -> list[Expr]:
        """GEMV: eight activations, paired as `vector_pairs` pairs the weights."""
        return activations


@dataclass(frozen=True, eq=False)
class Factor:
    """One side of a product, as expressions of the product's axes."""

    format: Format
    values: Expr
    scales: tuple[Expr, ...] = ()  # those of one group
