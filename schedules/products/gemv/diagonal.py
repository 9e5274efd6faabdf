"""One row of activations, against int4 weights or behind a norm.

A CTA spans the whole sum, so each lane keeps its activations in registers while weight rows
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
from tirsched.schedules.products.gemv import prologue
from tirsched.schedules.products.gemv.operands import Operands, clamped
from tirsched.schedules.products.gemv.prefetch import prefetch_weights
from tirsched.schedules.products.gemv.problem import Diagonal, Problem
from tirsched.schedules.tiles import launch, memory, shuffles
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.tir_kernels._integers import ceil_div, round_up

_DIAGONAL = 8  # sums that a warp leaves for each weight row


def threads(problem: Problem, config: Diagonal) -> int:
    return round_up(ceil_div(problem.k, problem.weights.piece * config.unroll), WARP)


def registers(problem: Problem, ahead: int, unroll: int) -> int:
    """The lowest cap at which ptxas does not spill."""
    piece = problem.weights.piece
    each = (
        24 + 8 * ahead if problem.weights.packed else 4 + 8 * ahead
    ) + problem.folds * piece // 2
    return round_up(24 + unroll * each + 16 * (problem.folds > 0 and problem.weights.packed), 8)


def _partial_bytes(problem: Problem, config: Diagonal) -> int:
    return config.columns * threads(problem, config) // WARP * _DIAGONAL * 4


def shared_bytes(problem: Problem, config: Diagonal) -> int:
    folding = prologue.shared_bytes(problem.folds, threads(problem, config))
    return _partial_bytes(problem, config) + folding


def emit(product: Product, problem: Problem, config: Diagonal, gpu: Gpu) -> None:
    """With a gate, a pair of weight rows makes one output."""
    outputs, count = config.columns // problem.sums, threads(problem, config)
    tiles, shared = ceil_div(product.columns.size, outputs), shared_bytes(problem, config)
    ctas = ex.simplify(product.batch.size * tiles)
    resident = gpu.ctas_per_sm(count, config.registers, shared)
    with launch.kernel(gpu, ctas, count, shared, resident) as cta:
        b, tile = code.divide(cta.index, tiles)
        partial = cta.shared(_partial_bytes(problem, config))
        first = code.variable("first", tile * outputs)
        if config.prefetch:
            columns = min(2 * config.prefetch, config.columns) // problem.sums
            prefetch_weights(product, cta.index, b, first, columns, product.k, cta.thread)
        operands = Operands(product, b, cta)
        _multiply(operands, problem, config, cta, first, partial)
        cta.sync()
        _finish(operands.product, problem, config, cta, b, first, partial)


def _multiply(
    operands: Operands,
    problem: Problem,
    config: Diagonal,
    cta: launch.Cta,
    first: Expr,
    partial: Expr,
) -> None:
    product, piece = operands.product, problem.weights.piece
    whole = ex.static(product.columns.size * problem.sums % config.columns) == 0
    depths = [(cta.thread + at * cta.threads) * piece for at in range(config.unroll)]
    inside = [
        (at + 1) * cta.threads * piece <= product.k or depth < product.k
        for at, depth in enumerate(depths)
    ]

    def load(pair: int, turn: Value) -> None:
        for line in (0, 1):
            column = (
                first + (turn * config.ahead + pair) * (2 // problem.sums) + line // problem.sums
            )
            column = column if whole else clamped("column", column, product.columns.size)
            for lines, depth, present in zip(pieces[pair], depths, inside, strict=True):
                with code.when(present):
                    operands.load_weights([lines[line]], column, depth, line % problem.sums)

    pieces = [[[Piece.zeros(), Piece.zeros()] for _ in depths] for _ in range(config.ahead)]
    for pair in range(config.ahead):
        load(pair, 0)
    words = piece // 8
    if product.folds:
        eights = prologue.normed(product, cta, [d + 8 * at for d in depths for at in range(words)])
        rows = [operands.pairs(eights[at : at + words]) for at in range(0, len(eights), words)]
    else:
        rows = [operands.activations(0, *place) for place in zip(depths, inside, strict=True)]
    x = [[*map(pairs, range(words))] for pairs in rows]

    line, pair_bytes = cta.lane // 4, cta.threads // WARP * _DIAGONAL * 8
    place = code.variable("place", partial + cta.thread // 4 * 8)
    with code.loop(config.turns, "turn", unroll=False) as turn:
        for pair in range(config.ahead):
            sums = code.registers("sums", 4, "float32", 0.0)
            for lines, own in zip(pieces[pair], x, strict=True):
                for word, values in enumerate(own):
                    operands.multiply(lines, word, [(sums, values)])
            with code.when(turn < config.turns - 1):
                load(pair, turn + 1)
            diagonal = [code.select(line % 2 == 0, sums[at], sums[at + 1]) for at in (0, 2)]
            with code.when(cta.lane % 4 == line // 2):
                memory.store_shared(place + (turn * config.ahead + pair) * pair_bytes, diagonal)


def _finish(
    product: Product,
    problem: Problem,
    config: Diagonal,
    cta: launch.Cta,
    b: Expr,
    first: Expr,
    partial: Expr,
) -> None:
    """Eight lanes add up each sum: first across the warps, then among themselves."""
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
        sums = [total, shuffles.exchange(total, _DIAGONAL)] if problem.sums > 1 else [total]
        column = first + offset // problem.sums
        owns = [
            cta.thread % (_DIAGONAL * problem.sums) < 1,
            offset < config.columns,
            ex.i64(column) < product.columns.size,
        ]
        with code.when(ex.all_of(owns)):
            code.emit(product.store_sums(b, 0, column, sums))
