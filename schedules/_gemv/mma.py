"""GEMV on tensor cores: weights go from memory straight into `mma` operands.

The weights are the 16-row operand and the activations the 8-column one, so eight rows cost what
one does. A sum may take its terms in any order, so each lane multiplies whichever 16 bytes it
loaded, and picks the activations to match. No shared memory lies between, and no repacking.
"""

from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.tirx import Expr

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._gemv.prefetch import prefetch_weights
from tirsched.schedules._gemv.problem import Mma, Problem
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._product.description import Product, buffers_of
from tirsched.schedules._product.operands import q4_weights
from tirsched.schedules._tiles import code, halves, launch, memory
from tirsched.schedules._tiles.mma import mma
from tirsched.schedules._tiles.tensorize import tensorize_product

TILE_ROWS = 16
LANES_PER_ROW = 4


def shared_bytes(problem: Problem, config: Mma) -> int:
    return config.warps * problem.m * config.tiles * TILE_ROWS * 4


def schedule_mma(product: Product, problem: Problem, config: Mma, gpu: Gpu) -> s_tir.Schedule:
    row_tiles = ceil_div(product.rows.size, problem.m)
    column_tiles = ceil_div(product.columns.size, config.tiles * TILE_ROWS)
    ctas = ex.simplify(product.batch.size * column_tiles * row_tiles)
    shared = shared_bytes(problem, config)
    resident = gpu.ctas_per_sm(config.threads, config.registers, shared)
    with (
        code.recording() as body,
        launch.kernel(gpu, ctas, config.threads, shared, resident) as cta,
    ):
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
    return tensorize_product(product, blocks.sequence(body))


@dataclass
class _Piece:
    """16 bytes of one weight row."""

    words: list[Expr]
    scale: Expr | None  # in both halves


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
        self.q4 = q4_weights(product) if self.problem.quantised else None
        columns, step_pieces = config.tiles * TILE_ROWS, config.warps * config.unroll * LANES_PER_ROW
        if config.prefetch:
            depth = config.prefetch * step_pieces * self.problem.vector
            prefetch_weights(product, self.b, self.first_column, columns, depth, cta.thread)
        indices = [load.indices for load in ex.loads(product.w)]
        plain = [product.result, indices, self.q4.scales if self.q4 else []]
        launch.await_previous_kernel(cta.gpu, buffers_of(plain))

        # Past the edge a lane repeats the last row, whose result is then dropped.
        line = cta.lane // LANES_PER_ROW
        self.row = _clamped("row", self.first_row + line % self.problem.m, product.rows.size)
        self.columns = [
            _clamped("column", self.first_column + line + offset, product.columns.size)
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
        pieces = [
            [self._load_weights(column, depth, present) for column in self.columns]
            for depth, present in zip(depths, inside, strict=True)
        ]
        for depth, present, lines in zip(depths, inside, pieces, strict=True):
            for word in range(vector // 8):
                x = self._load_activations(depth + word * 8, present)
                for tile, sums in enumerate(self.sums):
                    upper, lower = (self._pairs(p, word) for p in lines[2 * tile : 2 * tile + 2])
                    for pair in (0, 2):
                        weights = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
                        mma(self.problem.dtype, sums, weights, x[pair : pair + 2])

    def _load_weights(self, column: Expr, depth: Expr, present: Expr | bool) -> _Piece:
        words = code.registers("weights", 4, fill=0)
        scale = code.variable("scale", 0, "uint32") if self.q4 else None
        with code.when(present):
            source = self.q4.words if self.q4 else self.product.w
            memory.load_global(words, self._at(source, j=column, k=depth), streaming=True)
            if self.q4:
                bits = tirx.reinterpret("uint16", self._at(self.q4.scales, j=column, k=depth))
                code.assign(scale, bits)
        return _Piece(words, scale)

    def _load_activations(self, depth: Expr, present: Expr | bool) -> list[Expr]:
        """Eight values, paired as `_pairs` pairs the weights."""
        x = code.registers("x", 4, fill=0)
        with code.when(present):
            memory.load_global(x, self._at(self.product.x, i=self.row, k=depth))
        if not self.q4:
            return x
        return [halves.permute(x[w], x[w + 2], half) for w in (0, 1) for half in (0x5410, 0x7632)]

    def _pairs(self, piece: _Piece, word: int) -> list[Expr]:
        if not self.q4:
            return piece.words
        dtype = self.problem.dtype
        scale, nothing = halves.permute(piece.scale, piece.scale, 0x1010), halves.constant(dtype, -0.0)
        levels = halves.nibble_pairs(dtype, piece.words[word], self.q4.zero)
        return [halves.fma(dtype, level, scale, nothing) for level in levels]

    def _at(self, load: Expr, i: Expr | int = 0, j: Expr | int = 0, k: Expr | int = 0) -> Expr:
        return self.product.at(load, self.b, i, j, k)

    def _finish(self) -> None:
        """Adds the warps' sums in a fixed order, then applies the epilogue."""
        product, cta, m = self.product, self.cta, self.problem.m
        columns = self.config.tiles * TILE_ROWS
        partial = cta.shared(shared_bytes(self.problem, self.config))
        for tile, sums in enumerate(self.sums):
            for index, value in enumerate(sums):
                row = cta.lane % LANES_PER_ROW * 2 + index % 2
                column = cta.lane // LANES_PER_ROW + (tile * TILE_ROWS + index // 2 * 8)
                with code.when(row < m):
                    memory.store_shared(partial + ((cta.warp * m + row) * columns + column) * 4, [value])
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


def _clamped(name: str, index: Expr, size: Expr) -> Expr:
    return code.variable(name, tirx.min(index, ex.i32(size - 1)))
