"""GEMV on tensor cores, with the weights as the 16-row operand: eight rows cost what one does."""

from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv import tile
from tirsched.schedules.products.gemv.operands import Operands
from tirsched.schedules.products.gemv.problem import Mma, Problem
from tirsched.schedules.products.gemv.tile import LANES_PER_ROW
from tirsched.schedules.tiles.formats.format import Piece


def emit(product: Product, problem: Problem, config: Mma, gpu: Gpu) -> None:
    piece, together = problem.weights.piece, problem.weights.lane_columns
    step_pieces = config.warps * config.unroll * LANES_PER_ROW
    with tile.kernel(product, problem, config, gpu, config.registers) as tiles:
        if config.prefetch:
            tiles.prefetch(config.tiles, config.prefetch * step_pieces * piece)
        operands, rows, cta = Operands(product, tiles.b, tiles.cta), tiles.rows(), tiles.cta
        columns = {at: tiles.column(at) for at in range(0, 2 * config.tiles, together)}
        sums = [
            [code.registers("sums", 4, "float32", 0.0) for _ in rows] for _ in range(config.tiles)
        ]

        def step(first: Expr, ragged: bool) -> None:
            depths = [(first + load * LANES_PER_ROW) * piece for load in range(config.unroll)]
            inside = [depth < product.k if ragged else True for depth in depths]
            # Every weight load is issued before the first use, so that they overlap.
            pieces = [[Piece.zeros() for _ in range(2 * config.tiles)] for _ in depths]
            for depth, present, lines in zip(depths, inside, pieces, strict=True):
                with code.when(present):
                    for at, column in columns.items():
                        own = lines[at : at + together]
                        operands.load_weights(own, column, depth, at % problem.sums)
            for depth, present, lines in zip(depths, inside, pieces, strict=True):
                activations = [operands.activations(row, depth, present) for row in rows]
                for word in range(piece // 8):
                    x = [pairs(word) for pairs in activations]
                    for at, by_rows in enumerate(sums):
                        operands.multiply(
                            lines[2 * at :][:2], word, [*zip(by_rows, x, strict=True)]
                        )

        first = cta.warp * (config.unroll * LANES_PER_ROW) + cta.lane % LANES_PER_ROW
        steps, rest = divmod(product.k, step_pieces * piece)
        if steps:
            with code.loop(steps, "step", unroll=False) as number:
                step(number * step_pieces + first, ragged=False)
        if rest:
            step(steps * step_pieces + first, ragged=True)
        for at, by_rows in enumerate(sums):
            tiles.keep(at, by_rows)
        tiles.finish(operands.product)
