"""GEMV on tensor cores, with the weights as the 16-row operand: eight rows cost what one does."""

import itertools
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv.operands import Operands, clamped
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Mma, Problem
from tirsched.schedules.tiles import launch, memory
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.tir_kernels._integers import ceil_div

TILE_ROWS = 16
LANES_PER_ROW = 4
ROWS_AT_ONCE = 8  # of activations


def shared_bytes(problem: Problem, config: Mma) -> int:
    return config.warps * problem.m * config.tiles * TILE_ROWS * 4


def emit(product: Product, problem: Problem, config: Mma, gpu: Gpu) -> None:
    row_tiles = ceil_div(product.rows.size, problem.m)
    column_tiles = ceil_div(product.columns.size, config.tiles * TILE_ROWS)
    ctas = ex.simplify(product.batch.size * column_tiles * row_tiles)
    shared = shared_bytes(problem, config)
    resident = gpu.ctas_per_sm(config.threads, config.registers, shared)
    with launch.kernel(gpu, ctas, config.threads, shared, resident) as cta:
        tile, row_tile = code.divide(cta.index, row_tiles)
        b, column_tile = code.divide(tile, column_tiles)
        _Kernel(
            product,
            problem,
            config,
            cta,
            b=b,
            first_row=row_tile * problem.m,
            first_column=column_tile * (config.tiles * TILE_ROWS),
        ).run()


@dataclass
class _Kernel:
    product: Product
    problem: Problem
    config: Mma
    cta: launch.Cta
    b: Expr
    first_row: Expr
    first_column: Expr

    def run(self) -> None:
        product, config, cta = self.product, self.config, self.cta
        columns, step_pieces = (
            config.tiles * TILE_ROWS,
            config.warps * config.unroll * LANES_PER_ROW,
        )
        if config.prefetch:
            depth = config.prefetch * step_pieces * self.problem.weights.piece
            spread = cta.lane * config.warps + cta.warp  # a warp issues its prefetches in turn
            prefetch_weights(product, cta.index, self.b, self.first_column, columns, depth, spread)
        self.operands = Operands(product, self.b, cta)

        line, weights = cta.lane // LANES_PER_ROW, self.problem.weights
        self.rows = [
            clamped("row", self.first_row + line % self.problem.m + offset, product.rows.size)
            for offset in range(0, self.problem.m, ROWS_AT_ONCE)
        ]
        ends = product.columns.size - (weights.lane_columns - 1)
        self.columns = [
            clamped("column", self.first_column + self._column(at), ends)
            for at in range(0, 2 * config.tiles, weights.lane_columns)
        ]
        self.sums = [
            [code.registers("sums", 4, "float32", 0.0) for _ in self.rows]
            for _ in range(config.tiles)
        ]
        first = cta.warp * (config.unroll * LANES_PER_ROW) + cta.lane % LANES_PER_ROW
        steps, rest = divmod(product.k, step_pieces * weights.piece)
        if steps:
            with code.loop(steps, "step", unroll=False) as step:
                self._step(step * step_pieces + first, ragged=False)
        if rest:
            self._step(steps * step_pieces + first, ragged=True)
        self._finish()

    def _column(self, piece: int) -> Expr:
        """Of a lane's `piece`-th piece. Two in a row are a tile's upper and lower line."""
        together, line = self.problem.weights.lane_columns, self.cta.lane // LANES_PER_ROW
        return line * together + (piece // together * together * 8 + piece % together)

    def _step(self, first: Expr, ragged: bool) -> None:
        weights, k, together = (
            self.problem.weights,
            self.product.k,
            self.problem.weights.lane_columns,
        )
        depths = [
            (first + load * LANES_PER_ROW) * weights.piece for load in range(self.config.unroll)
        ]
        inside = [depth < k if ragged else True for depth in depths]
        # Every weight load is issued before the first use, so that they overlap.
        pieces = [[Piece.zeros() for _ in range(2 * self.config.tiles)] for _ in depths]
        for depth, present, lines in zip(depths, inside, pieces, strict=True):
            with code.when(present):
                for at, column in enumerate(self.columns):
                    self.operands.load_weights(lines[at * together :][:together], column, depth)
        for depth, present, lines in zip(depths, inside, pieces, strict=True):
            rows = [self.operands.activations(row, depth, present) for row in self.rows]
            for word in range(weights.piece // 8):
                x = [pairs(word) for pairs in rows]
                for tile, sums in enumerate(self.sums):
                    self.operands.multiply(
                        lines[2 * tile :][:2], word, [*zip(sums, x, strict=True)]
                    )

    def _finish(self) -> None:
        """Adds the warps' sums in a fixed order, then applies the epilogue."""
        product, cta, m = self.operands.product, self.cta, self.problem.m
        columns = self.config.tiles * TILE_ROWS
        partial = cta.shared(shared_bytes(self.problem, self.config))
        for tile, by_rows in enumerate(self.sums):
            for index, value in enumerate(itertools.chain(*by_rows)):
                row = cta.lane % LANES_PER_ROW * 2 + (index % 2 + index // 4 * ROWS_AT_ONCE)
                column = self._column(2 * tile + index // 2 % 2)
                with code.when(row < m):
                    memory.store_shared(
                        partial + ((cta.warp * m + row) * columns + column) * 4, [value]
                    )
        cta.sync()
        for first in range(0, m * columns, cta.threads):
            output = cta.thread + first
            row, column = self.first_row + output // columns, self.first_column + output % columns
            inside = [ex.i64(row) < product.rows.size, ex.i64(column) < product.columns.size]
            with code.when(ex.all_of([output < m * columns, *inside])):
                parts = [
                    memory.load_shared(partial + (output + warp * m * columns) * 4, 1, "float32")[0]
                    for warp in range(self.config.warps)
                ]
                total = code.variable("total", sum(parts[1:], parts[0]))
                code.emit(product.store(self.b, row, column, total))
