"""A few rows of activations against packed weights, which take fewer bytes than they do.

Loading the activations for every tile would set the pace. So each warp keeps those of its own
part of the sum in registers, and the CTA's tiles stream past them.
"""

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core.calibration import GEMV
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv import tile
from tirsched.schedules.products.gemv.operands import Operands
from tirsched.schedules.products.gemv.problem import Problem, Stationary
from tirsched.schedules.products.gemv.tile import LANES_PER_ROW, ROWS_AT_ONCE
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.tir_kernels._integers import ceil_div


def lane_pieces(problem: Problem, config: Stationary) -> int:
    """Of each row."""
    return ceil_div(problem.k, config.warps * LANES_PER_ROW * problem.weights.piece)


def registers(problem: Problem, config: Stationary) -> int:
    activations = ceil_div(problem.m, ROWS_AT_ONCE) * problem.weights.piece // 2
    weights = config.ahead * 2 * (4 + problem.weights.scales_per_group)  # of two lines
    return lane_pieces(problem, config) * (activations + weights) + GEMV.stationary_spare_registers


def emit(product: Product, problem: Problem, config: Stationary, gpu: Gpu) -> None:
    piece, count = problem.weights.piece, lane_pieces(problem, config)
    with tile.kernel(product, problem, config, gpu, registers(problem, config)) as tiles:
        if config.prefetch:
            tiles.prefetch(min(config.prefetch, config.tiles), product.k)
        operands, rows, cta = Operands(product, tiles.b, tiles.cta), tiles.rows(), tiles.cta
        first = cta.warp * (count * LANES_PER_ROW) + cta.lane % LANES_PER_ROW
        depths = [(first + at * LANES_PER_ROW) * piece for at in range(count)]
        whole = config.warps * count * LANES_PER_ROW * piece == product.k
        places = [(depth, whole or depth < product.k) for depth in depths]
        pieces = [[[Piece.zeros(), Piece.zeros()] for _ in depths] for _ in range(config.ahead)]

        def load(slot: int, number: Value) -> None:
            for line in (0, 1):
                column = tiles.column(2 * number + line)
                for lines, (depth, present) in zip(pieces[slot], places, strict=True):
                    with code.when(present):
                        operands.load_weights([lines[line]], column, depth, line % problem.sums)

        def multiply(slot: int, number: Value) -> None:
            sums = [code.registers("sums", 4, "float32", 0.0) for _ in rows]
            for lines, words in zip(pieces[slot], x, strict=True):
                for word, by_rows in enumerate(words):
                    operands.multiply(lines, word, [*zip(sums, by_rows, strict=True)])
            with code.when(number + config.ahead < config.tiles):
                load(slot, number + config.ahead)
            tiles.keep(number, sums)

        for slot in range(config.ahead):
            load(slot, slot)
        readers = [[operands.activations(row, *place) for row in rows] for place in places]
        x = [[[pairs(word) for pairs in own] for word in range(piece // 8)] for own in readers]
        with code.loop(ceil_div(config.tiles, config.ahead), "turn", unroll=False) as turn:
            for slot in range(config.ahead):
                number = turn * config.ahead + slot
                with code.when(slot <= (config.tiles - 1) % config.ahead or number < config.tiles):
                    multiply(slot, number)
        tiles.finish(operands.product)
