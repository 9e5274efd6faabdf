"""The scales of a tile's steps, and how they are applied: to the weights, or to partial sums."""

import itertools
import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm.problem import Gemm
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._tiles import code, halves
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import Fragment
from tirsched.schedules._tiles.mma import Slice
from tirsched.schedules._tiles.nibbles import E4M3_UNIT, NibbleReader
from tirsched.schedules._tiles.order import Tile
from tirsched.schedules._tiles.shared import SharedTile
from tirsched.tir_kernels._quantize import FP8_BLOCK

_PREFETCHED_STEPS = 4


class Lookahead:
    """Loads each step's values during the step before. `loads` takes a depth inside the sum."""

    def __init__(
        self, gemm: Gemm, loads: Callable[[Expr], list[Expr]], first: Value, stride: int
    ) -> None:
        self._loads, self._stride, self._last = loads, stride, gemm.product.k - 1
        self._depth = code.variable("scale_depth", ex.i32(first))
        self._coming = [code.variable("coming", load) for load in self._at(0)]
        self.values = [code.registers("scale", 1, ex.dtype_of(one))[0] for one in self._coming]

    def _at(self, steps: int) -> list[Expr]:
        return self._loads(code.kept(tirx.min(self._depth + steps * self._stride, self._last)))

    def advance(self, prefetch: bool = False) -> None:
        code.assign(self._depth, self._depth + self._stride)
        for value, coming, load in zip(self.values, self._coming, self._at(0), strict=True):
            code.assign(value, coming)
            code.assign(coming, load)
        for load in self._at(_PREFETCHED_STEPS) if prefetch else ():
            code.ptx("prefetch.global.L2", tirx.address_of(load))


def _real_rows(gemm: Gemm, sums: Fragment, tile: Tile) -> list[Expr]:
    last = ex.i32(gemm.product.rows.size) - 1
    return [code.kept(tirx.min(tile.row + line.row, last)) for line in sums.lines]


class BlockFactors:
    """fp8: the product of a row's scale and a column block's, for each 128 of the sum."""

    def __init__(self, gemm: Gemm, sums: Fragment, tile: Tile, first: Expr) -> None:
        scales, product, width = gemm.scales, gemm.product, sums.columns
        assert scales is not None
        aligned = FP8_BLOCK % width == 0 or width % FP8_BLOCK == 0
        # A tile of another width may begin anywhere in a block, and so reach into one more.
        self._start = ex.i32(0) if aligned else code.kept(tile.column % FP8_BLOCK)
        self._grain = math.gcd(width, FP8_BLOCK)  # of starts: columns this close share a select
        last, rows = ex.i32(product.columns.size) - 1, _real_rows(gemm, sums, tile)
        blocks = range(ceil_div(width, FP8_BLOCK) + (not aligned))
        columns = [code.kept(tirx.min(tile.column + FP8_BLOCK * at, last)) for at in blocks]
        self._lines, self._products = len(rows), list[list[Expr]]()

        def loads(k: Expr) -> list[Expr]:
            left = [product.at(scales.rows, tile.b, i=row, k=k) for row in rows]
            return left + [product.at(scales.columns, tile.b, j=column, k=k) for column in columns]

        self._ahead = Lookahead(gemm, loads, first, FP8_BLOCK)

    def advance(self) -> None:
        self._ahead.advance()
        rows, columns = self._ahead.values[: self._lines], self._ahead.values[self._lines :]
        self._products = [[code.variable("factor", r * c) for c in columns] for r in rows]

    def factor(self, line: int, column: int) -> Expr:
        block, within = divmod(column // self._grain * self._grain, FP8_BLOCK)
        own = self._products[line][block : block + 2]
        return code.select(self._start >= FP8_BLOCK - within if within else False, own[-1], own[0])


class Int4Weights:
    """A warp's share of the left operand, in steps of `stride` of which it takes `depth`."""

    def __init__(
        self,
        gemm: Gemm,
        packed: SharedTile,
        sums: Fragment,
        tile: Tile,
        first: Value,
        stride: int,
        depth: int,
        within: Value = 0,
    ) -> None:
        int4 = gemm.int4
        assert int4 is not None
        self.dtype, self._sums, self._int4 = gemm.dtype, sums, int4
        self.nibbles = NibbleReader(packed, sums.lane, sums.first_row, within)
        self._product, self._b, self._rows = gemm.product, tile.b, _real_rows(gemm, sums, tile)

        def loads(k: Expr) -> list[Expr]:
            places = itertools.product(range(0, depth, int4.group), range(len(self._rows)))
            return [term for at, line in places for term in self._terms_at(line, k + at)]

        self._ahead = Lookahead(gemm, loads, first + within, stride)

    def _terms_at(self, line: int, depth: Expr) -> list[Expr]:
        row, depth = self._rows[line], tirx.min(depth, self._product.k - 1)
        return [self._product.at(term, self._b, i=row, k=depth) for term in self._int4.terms]

    def e4m3_terms(self, line: int, depth: Expr | None = None) -> tuple[Expr, Expr]:
        """The scale and zero of `as_e4m3`'s values: this step's, or those loaded at `depth`."""
        stored = self.scale_and_zero(line) if depth is None else self._terms_at(line, depth)
        scale, zero = (ex.cast("float32", term) for term in stored)
        return code.variable("scale", scale / E4M3_UNIT), code.variable("zero", zero - 8 * scale)

    def advance(self) -> None:
        self._ahead.advance(prefetch=True)

    def scale_and_zero(self, line: int, depth: int = 0) -> list[Expr]:
        count = len(self._int4.terms)
        first = count * (depth // self._int4.group * len(self._sums.lines) + line)
        return self._ahead.values[first : first + count]

    def empty(self) -> Slice:
        return [code.registers("weights", 4) for _ in self._sums.bands]

    def read(self, step: int, offset: Value, into: Slice) -> Slice:
        """Depths `16 * step` onward, each rounded once to the activations' type."""
        for band, registers in enumerate(into):
            row = band * self._sums.band_stride
            levels = self.nibbles.as_halves(self.dtype, offset, row, step, self._int4.excess)
            for index, (register, pair) in enumerate(zip(registers, levels, strict=True)):
                terms = self.scale_and_zero(2 * band + index % 2, 16 * step)
                code.assign(register, self._dequantised(pair, *terms))
        return into

    def _dequantised(self, pair: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        if zero is None:
            nothing = halves.constant(self.dtype, -0.0)
            return halves.fma(self.dtype, pair, halves.join(scale, scale), nothing)
        if ex.dtype_of(scale) == self.dtype:
            return halves.fma(self.dtype, pair, halves.join(scale, scale), halves.join(zero, zero))
        levels = (ex.cast("float32", halves.unpack(self.dtype, pair, half)) for half in (0, 1))
        wide_scale, wide_zero = (ex.cast("float32", term) for term in (scale, zero))
        return halves.pack(self.dtype, *(level * wide_scale + wide_zero for level in levels))
