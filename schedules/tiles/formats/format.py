"""What every operand format says about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.shared import SharedTile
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
    gemm_kernel: ClassVar[str] = ""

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

    def levels(
        self, tile: SharedTile, lane: Expr, row: Value, depth: Value, dtype: str
    ) -> "Levels":
        """GEMM: reads packed values in shared memory, from a warp's `row` and `depth` on."""
        raise NotImplementedError

    def dequantised(self, dtype: str, levels: Expr, *scales: Expr) -> Expr:
        """GEMM: a pair of weights, from what `levels` and `scale_registers` gave."""
        raise NotImplementedError

    def streams(self, dtype: str) -> bool:
        """GEMV: whether lanes can multiply 16-byte pieces by such activations as they load them."""
        return True

    @property
    def piece(self) -> int:
        """GEMV: the weights in 16 bytes."""
        return 128 // self.bits

    @property
    def lane_columns(self) -> int:
        """GEMV: the neighbouring columns whose pieces one load brings parts of."""
        return 1

    def load_pieces(self, pieces: list["Piece"], at: Callable[[int, int], list[Expr]]) -> None:
        """GEMV: `at(column, depth)` loads values and scales, counted from the first piece."""
        (piece,), (words, *scales) = pieces, at(0, 0)
        memory.load_global(piece.words, words, streaming=True)
        for scale in scales:
            code.assign(piece.scale, bits_of(scale))

    def vector_pairs(self, dtype: str, piece: "Piece", index: int) -> list[Expr]:
        """GEMV: the `index`-th four pairs of a piece's weights."""
        return piece.words

    def paired(self, index: int) -> list[tuple[int, int]]:
        """GEMV: the places in a piece of the weights in those pairs."""
        return [(8 * index + at, 8 * index + at + 1) for at in range(0, 8, 2)]

    def activation_pairs(self, eight: Callable[[int], list[Expr]], index: int) -> list[Expr]:
        """GEMV: paired alike. `eight(n)` has the activations for a piece's `n`-th eight weights."""
        pairs = []
        for low, high in self.paired(index):
            a, b = (eight(at // 8)[at % 8 // 2] for at in (low, high))
            selector = 0x5410 + 0x22 * (low % 2) + 0x2200 * (high % 2)
            pairs.append(a if (low % 2, high - low) == (0, 1) else halves.permute(a, b, selector))
        return pairs


class Levels(Protocol):
    def read(self, offset: Value, row: int, step: int) -> list[Expr]:
        """A left operand's four registers, in the tile that lies `offset` bytes further."""


@dataclass(frozen=True)
class Piece:
    """16 bytes of one column's weights, and the bits of their scale."""

    words: list[Expr]
    scale: Expr
    zero: Expr = None  # of formats that have one

    @staticmethod
    def zeros() -> "Piece":
        return Piece(code.registers("weights", 4, fill=0), *code.registers("scale", 2, fill=0))


def bits_of(value: Expr) -> Expr:
    dtype = ex.dtype_of(value)
    return tirx.reinterpret(f"uint{8 * ex.item_bytes(dtype)}", value) if "float" in dtype else value


@dataclass(frozen=True, eq=False)
class Factor:
    """One side of a product, as expressions of the product's axes."""

    format: Format
    values: Expr
    scales: tuple[Expr, ...] = ()  # those of one group
