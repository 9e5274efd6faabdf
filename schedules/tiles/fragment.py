"""A warp's part of a float32 tile, in the layout that `mma` and `wgmma` both accumulate in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.shuffles import across_lanes

BAND, BLOCK = 16, 8  # one instruction's rows and columns
_PIN = """__device__ __forceinline__ void pin(float& r) { asm volatile("" : "+f"(r) :: "memory"); }
__device__ __forceinline__ void pin(unsigned& r) { asm volatile("" : "+r"(r) :: "memory"); }
"""

Operand = list[list[list[Expr]]]  # [band][16 of depth] to four registers of 16-bit pairs


@dataclass(frozen=True)
class Line:
    """What one lane holds of one row."""

    row: Expr
    values: list[Expr]  # at the fragment's `column_steps`


@dataclass(frozen=True)
class Fragment:
    """Bands of 16 rows, cut into blocks of 8 columns.

    In each block lane `l` holds columns `l % 4 * 2` and the next, of rows `l // 4` and 8 below.
    """

    bands: list[list[Expr]]
    lane: Expr
    first_row: Value
    first_column: Value
    band_stride: int

    @staticmethod
    def empty(
        bands: int, columns: int, lane: Expr, row: Value, column: Value = 0, band_stride: int = BAND
    ) -> "Fragment":
        values = [code.registers("fragment", columns // 2, "float32") for _ in range(bands)]
        return Fragment(values, lane, row, column, band_stride)

    @property
    def columns(self) -> int:
        return len(self.bands[0]) * 2

    @property
    def registers(self) -> list[Expr]:
        return [value for band in self.bands for value in band]

    def block(self, band: int, block: int) -> list[Expr]:
        return self.bands[band][4 * block : 4 * block + 4]

    def block_at(self, band: int, block: Expr) -> list[Expr]:
        """`block`, inside `code.unrolled`."""
        return [code.nth(self.bands[band], block * 4 + at) for at in range(4)]

    def column_range(self, first: int, columns: int) -> "Fragment":
        bands = [band[first // 2 : (first + columns) // 2] for band in self.bands]
        return Fragment(
            bands, self.lane, self.first_row, self.first_column + first, self.band_stride
        )

    def band_row(self, band: int) -> Value:
        return self.first_row + band * self.band_stride

    @property
    def lane_column(self) -> Expr:
        return self.first_column + self.lane % 4 * 2

    @property
    def leads_rows(self) -> Expr:
        """Whether this is the first of the four lanes that share its rows."""
        return self.lane % 4 < 1

    @property
    def column_steps(self) -> list[int]:
        """Each of a line's values lies this far right of `lane_column`."""
        return [block + odd for block in range(0, self.columns, BLOCK) for odd in (0, 1)]

    def row(self, band: int, half: int) -> Expr:
        return self.band_row(band) + self.lane // 4 + 8 * half

    def line(self, band: int, half: int) -> Line:
        values = [v for index, v in enumerate(self.bands[band]) if index // 2 % 2 == half]
        return Line(self.row(band, half), values)

    @property
    def lines(self) -> list[Line]:
        return [self.line(band, half) for band in range(len(self.bands)) for half in (0, 1)]

    def _each(self) -> Iterator[Expr]:
        for band in self.bands:
            with code.unrolled(len(band), "register") as at:
                yield code.nth(band, at)

    def elements(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """`(row, column, register)`. What is emitted for them runs in a loop over each line."""
        for band, registers in enumerate(self.bands):
            for half in (0, 1):
                with code.unrolled(self.columns // 4, "value") as at:
                    block, odd = at // 2, at % 2
                    register = code.nth(registers, block * 4 + odd + 2 * half)
                    yield self.row(band, half), self.lane_column + block * BLOCK + odd, register

    def by_columns(self) -> Iterator[tuple[int, Expr, Expr]]:
        """`(line, column step, register)`, for all lines within one loop over the columns."""
        for at in code.each(self.columns // 4):
            for band, registers in enumerate(self.bands):
                for half in (0, 1):
                    register = code.nth(registers, at // 2 * 4 + at % 2 + 2 * half)
                    yield 2 * band + half, at // 2 * BLOCK + at % 2, register

    def fill(self, value: float) -> None:
        for register in self._each():
            code.assign(register, value)

    def scale_rows(self, factors: Iterable[Expr]) -> None:
        """By a factor for each line."""
        for line, factor in zip(self.lines, factors, strict=False):
            for value in line.values:
                code.assign(value, value * factor)

    def spread(self, by_column: Sequence[Expr]) -> list[Expr]:
        """Values at a band's `column_steps`, repeated in the order of its registers."""
        pairs = (by_column[at : at + 2] for at in range(0, len(by_column), 2))
        return [value for pair in pairs for value in (*pair, *pair)]

    def by_line(self, values: Sequence[Expr]) -> list[Expr]:
        """A value for each of a band's two lines, repeated in the order of its registers."""
        return [values[index // 2 % 2] for index in range(self.columns // 2)]

    def update(self, function: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """Replaces each element by `function(row, column, value)`."""
        for row, column, value in self.elements():
            code.assign(value, function(row, column, value))

    def pin(self) -> None:
        """Keeps the compiler from moving work on these registers across an asynchronous product."""
        pin(self._each())

    def rounded(self, dtype: str, band: int, first: int, width: int) -> list[list[Expr]]:
        """Some columns of a band as `EpilogueStore` takes them: two registers for each block."""
        blocks = (self.block(band, at // BLOCK) for at in range(first, first + width, BLOCK))
        return [
            [halves.pack(dtype, *block[:2]), halves.pack(dtype, *block[2:])] for block in blocks
        ]

    def as_operand(self, dtype: str, into: Operand | None = None) -> Operand:
        """Rounds the tile into the left operand of another product: the two layouts coincide."""
        operand = into or empty_operand(len(self.bands), self.columns)
        for band, steps in zip(self.bands, operand, strict=True):
            words = [word for step in steps for word in step]
            for word, low, high in zip(words, band[::2], band[1::2], strict=True):
                code.assign(word, halves.pack(dtype, low, high))
        return operand


def pin(registers: Iterable[Expr]) -> None:
    """The compiler then takes them for changed here, and hoists no work on them out of a loop."""
    for register in registers:
        code.emit(T.cuda.func_call("pin", register, source_code=_PIN))


def empty_operand(bands: int, depth: int, fill: int | None = None) -> Operand:
    return [
        [code.registers("operand", 4, fill=fill) for _ in range(depth // 16)] for _ in range(bands)
    ]


def fold(values: list[Expr], combine: Callable[[Expr, Expr], Expr], chains: int = 2) -> Expr:
    """Combines one lane's values in a few independent chains, to hide each step's latency."""
    partial = [code.variable("partial", value) for value in values[:chains]]
    for index, value in enumerate(values[chains:]):
        code.assign(partial[index % chains], combine(partial[index % chains], value))
    for other in partial[1:]:
        code.assign(partial[0], combine(partial[0], other))
    return partial[0]


def across_row(value: Expr, combine: Callable[[Expr, Expr], Expr] = tirx.Add) -> Expr:
    """Combines the four lanes that share a row. All of them get the result."""
    return across_lanes(value, 4, combine)
