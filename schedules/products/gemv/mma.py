"""GEMV on tensor cores, with the weights as the 16-row operand: eight rows cost what one does."""

from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv.operands import Operands, Piece, clamped
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Mma, Problem
from tirsched.schedules.tiles import launch, memory
from tirsched.tir_kernels._integers import ceil_div

TILE_ROWS = 16
LANES_PER_ROW = 4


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
            depth = config.prefetch * step_pieces * self.problem.vector
            spread = cta.lane * config.warps + cta.warp  # a warp issues its prefetches in turn
            prefetch_weights(product, cta.index, self.b, self.first_column, columns, depth, spread)
        self.operands = Operands(product, self.b, cta)

        line = cta.lane // LANES_PER_ROW
        self.row = clamped("row", self.first_row + line % self.problem.m, product.rows.size)
        self.columns = [
            clamped("column", self.first_column + line + offset, product.columns.size)
            for offset in range(0, columns, 8)
        ]
        self.sums = [code.registers("sums", 4, "float32", 0.0) for _ in range(config.tiles)]
        first = cta.warp * (config.unroll * LANES_PER_ROW) + cta.lane % LANES_PER_ROW
        steps, rest = divmod(product.k // self.problem.vector, step_pieces)
        if steps:
            with code.loop(steps, "step", unroll=False) as step:
                self._step(step * step_pieces + first, ragged=False)
        if rest:
            self._step(steps * step_pieces + first, ragged=True)
        self._finish()

    def _step(self, first: Expr, ragged: bool) -> None:
        vector, k = self.problem.vector, self.product.k
        depths = [(first + load * LANES_PER_ROW) * vector for load in range(self.config.unroll)]
        inside = [depth < k if ragged else True for depth in depths]
        # Every weight load is issued before the first use, so that they overlap.
        pieces = [[Piece.zeros() for _ in self.columns] for _ in depths]
        for depth, present, lines in zip(depths, inside, pieces, strict=True):
            with code.when(present):
                for piece, column in zip(lines, self.columns, strict=True):
                    self.operands.load_weights(piece, column, depth)
        for depth, present, lines in zip(depths, inside, pieces, strict=True):
            for word in range(vector // 8):
                x = self.operands.load_activations(self.row, depth + word * 8, present)
                for tile, sums in enumerate(self.sums):
                    self.operands.multiply(sums, lines[2 * tile : 2 * tile + 2], word, x)

    def _finish(self) -> None:
        """Adds the warps' sums in a fixed order, then applies the epilogue."""
        product, cta, m = self.operands.product, self.cta, self.problem.m
        columns = self.config.tiles * TILE_ROWS
        partial = cta.shared(shared_bytes(self.problem, self.config))
        for tile, sums in enumerate(self.sums):
            for index, value in enumerate(sums):
                row = cta.lane % LANES_PER_ROW * 2 + index % 2
                column = cta.lane // LANES_PER_ROW + (tile * TILE_ROWS + index // 2 * 8)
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
