"""One row of activations against int4 weights, where unpacking is most of the work.

A CTA spans the whole sum, so each lane keeps its 32 activations in registers while weight rows
stream past, two at a time and fully coalesced. Each lane gives `mma` its own weights and its own
activations; the products that belong together then lie on the result's diagonal.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.products.gemv.operands import Operands, clamped
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Diagonal, Problem
from tirsched.schedules.tiles import launch, memory, shuffles
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.tir_kernels._integers import ceil_div, round_up

_DIAGONAL = 8  # sums that a warp leaves for each weight row


def threads(problem: Problem) -> int:
    return round_up(ceil_div(problem.k, problem.weights.piece), WARP)


def shared_bytes(problem: Problem, config: Diagonal) -> int:
    return config.columns * threads(problem) // WARP * _DIAGONAL * 4


def emit(product: Product, problem: Problem, config: Diagonal, gpu: Gpu) -> None:
    tiles, shared = ceil_div(product.columns.size, config.columns), shared_bytes(problem, config)
    ctas = ex.simplify(product.batch.size * tiles)
    resident = gpu.ctas_per_sm(threads(problem), config.registers, shared)
    with launch.kernel(gpu, ctas, threads(problem), shared, resident) as cta:
        b, tile = code.divide(cta.index, tiles)
        partial, first = cta.shared(shared), code.variable("first", tile * config.columns)
        if config.prefetch:
            rows = min(2 * config.prefetch, config.columns)
            prefetch_weights(product, cta.index, b, first, rows, product.k, cta.thread)
        operands = Operands(product, b, cta)
        _multiply(operands, problem, config, cta, first, partial)
        cta.sync()
        _finish(operands.product, config, cta, b, first, partial)


def _multiply(
    operands: Operands,
    problem: Problem,
    config: Diagonal,
    cta: launch.Cta,
    first: Expr,
    partial: Expr,
) -> None:
    product, turn_columns = operands.product, 2 * config.ahead
    whole = ex.static(product.columns.size % config.columns) == 0
    depth = cta.thread * problem.weights.piece
    present = cta.threads * problem.weights.piece == product.k or depth < product.k

    def column(offset: Value) -> Expr:
        return first + offset if whole else clamped("column", first + offset, product.columns.size)

    def load(pair: int, offset: Value) -> None:
        with code.when(present):
            for line, piece in enumerate(pieces[pair]):
                operands.load_weights([piece], column(offset + (2 * pair + line)), depth)

    pieces = [[Piece.zeros(), Piece.zeros()] for _ in range(config.ahead)]
    for pair in range(config.ahead):
        load(pair, 0)
    x = [*map(operands.activations(0, depth, present), range(problem.weights.piece // 8))]

    line, pair_bytes = cta.lane // 4, cta.threads // WARP * _DIAGONAL * 8
    place = code.variable("place", partial + cta.thread // 4 * 8)
    with code.loop(config.turns, "turn", unroll=False) as turn:
        for pair in range(config.ahead):
            sums = code.registers("sums", 4, "float32", 0.0)
            for word, values in enumerate(x):
                operands.multiply(pieces[pair], word, [(sums, values)])
            with code.when(turn < config.turns - 1):
                load(pair, (turn + 1) * turn_columns)
            diagonal = [code.select(line % 2 == 0, sums[at], sums[at + 1]) for at in (0, 2)]
            with code.when(cta.lane % 4 == line // 2):
                memory.store_shared(place + (turn * config.ahead + pair) * pair_bytes, diagonal)


def _finish(
    product: Product, config: Diagonal, cta: launch.Cta, b: Expr, first: Expr, partial: Expr
) -> None:
    """Eight lanes add up each output: first across the warps, then among themselves."""
    warps = cta.threads // WARP
    for start in range(0, config.columns, cta.threads // _DIAGONAL):
        offset = cta.thread // _DIAGONAL + start
        read = tirx.min(offset, config.columns - 1)
        place = (
            partial + (read // 2 * (warps * _DIAGONAL) + cta.thread % _DIAGONAL) * 8 + read % 2 * 4
        )
        parts = [
            memory.load_shared(place + w * _DIAGONAL * 8, 1, "float32")[0] for w in range(warps)
        ]
        total = code.variable("total", sum(parts[1:], parts[0]))
        total = shuffles.across_lanes(total, _DIAGONAL)
        owns = [
            cta.thread % _DIAGONAL < 1,
            offset < config.columns,
            ex.i64(first + offset) < product.columns.size,
        ]
        with code.when(ex.all_of(owns)):
            code.emit(product.store(b, 0, first + offset, total))
