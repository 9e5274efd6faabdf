"""What the layouts with whole `mma` tiles share: a CTA's place, and the sum across its warps."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv.operands import clamped
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Mma, Problem, Stationary
from tirsched.schedules.tiles import launch, memory
from tirsched.tir_kernels._integers import ceil_div

TILE_ROWS = 16  # of weights. With a gate, the lower eight are the second sum's.
LANES_PER_ROW = 4
ROWS_AT_ONCE = 8  # of activations
_PADDING = 4  # words, so that the lanes of a warp store their sums in different banks


def shared_bytes(problem: Problem, config: Mma | Stationary) -> int:
    return config.warps * problem.m * (config.tiles * TILE_ROWS + _PADDING) * 4


@contextmanager
def kernel(
    product: Product, problem: Problem, config: Mma | Stationary, gpu: Gpu, registers: int
) -> Iterator["Tiles"]:
    outputs, shared = config.tiles * TILE_ROWS // problem.sums, shared_bytes(problem, config)
    row_tiles = ceil_div(product.rows.size, problem.m)
    column_tiles = ceil_div(product.columns.size, outputs)
    ctas = ex.simplify(product.batch.size * column_tiles * row_tiles)
    resident = gpu.ctas_per_sm(config.threads, registers, shared)
    with launch.kernel(gpu, ctas, config.threads, shared, resident) as cta:
        tile, row_tile = code.divide(cta.index, row_tiles)
        b, column_tile = code.divide(tile, column_tiles)
        place = b, row_tile * problem.m, column_tile * outputs
        yield Tiles(product, problem, config, cta, *place, cta.shared(shared))


@dataclass(frozen=True)
class Tiles:
    """A lane has two pieces of each tile, numbered through: its upper line's, and its lower's."""

    product: Product
    problem: Problem
    config: Mma | Stationary
    cta: launch.Cta
    b: Expr
    first_row: Expr
    first_column: Expr
    partial: Expr  # the warps' sums in shared memory

    def prefetch(self, tiles: int, depth: int) -> None:
        cta, columns = self.cta, tiles * TILE_ROWS // self.problem.sums
        spread = cta.lane * self.config.warps + cta.warp  # a warp issues its prefetches in turn
        prefetch_weights(self.product, cta.index, self.b, self.first_column, columns, depth, spread)

    def rows(self) -> list[Expr]:
        """Of activations, that this lane loads."""
        first = self.first_row + self.cta.lane // LANES_PER_ROW % self.problem.m
        offsets = range(0, self.problem.m, ROWS_AT_ONCE)
        return [clamped("row", first + offset, self.product.rows.size) for offset in offsets]

    def column(self, piece: Value) -> Expr:
        ends = self.product.columns.size - (self.problem.weights.lane_columns - 1)
        return clamped("column", self.first_column + self._within(piece // self.problem.sums), ends)

    def _within(self, piece: Value) -> Expr:
        together, line = self.problem.weights.lane_columns, self.cta.lane // LANES_PER_ROW
        return line * together + (piece // together * together * 8 + piece % together)

    def _place(self, warp: Value, row: Value, line: Value) -> Expr:
        width = self.config.tiles * TILE_ROWS + _PADDING
        return self.partial + ((warp * self.problem.m + row) * width + line) * 4

    def keep(self, tile: Value, by_rows: list[list[Expr]]) -> None:
        """This warp's sums of a tile."""
        for index, value in enumerate(itertools.chain(*by_rows)):
            row = self.cta.lane % LANES_PER_ROW * 2 + (index % 2 + index // 4 * ROWS_AT_ONCE)
            with code.when(row < self.problem.m):
                line = self._within(2 * tile + index // 2 % 2)
                memory.store_shared(self._place(self.cta.warp, row, line), [value])

    def finish(self, product: Product) -> None:
        """Adds the warps' sums in a fixed order, then applies the epilogue of `product`."""
        cta, m, sums = self.cta, self.problem.m, self.problem.sums
        outputs, warps = self.config.tiles * TILE_ROWS // sums, range(self.config.warps)
        cta.sync()
        for first in range(0, m * outputs, cta.threads):
            down, across = code.divide(cta.thread + first, outputs)
            row, column = self.first_row + down, self.first_column + across
            inside = [ex.i64(row) < product.rows.size, ex.i64(column) < product.columns.size]
            with code.when(ex.all_of([down < m, *inside])):
                totals = []
                for line in (across + (across // 8 * (sums - 1) + at) * 8 for at in range(sums)):
                    places = (self._place(warp, down, line) for warp in warps)
                    parts = [memory.load_shared(place, 1, "float32")[0] for place in places]
                    totals.append(code.variable("total", sum(parts[1:], parts[0])))
                code.emit(product.store_sums(self.b, row, column, totals))
