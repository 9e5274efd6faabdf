"""Moves the first CTAs' first weights into L2 while the previous kernel is still finishing."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import CHIP
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.runs import VECTOR_BYTES, run_along
from tirsched.schedules.products.gemv.weights import Columns, direct_weights
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Factor

_EARLY_CTAS = 64  # these are sure to start before the previous kernel has ended


def prefetch_weights(
    product: Product, cta: Expr, b: Expr, first_column: Expr, columns: int, depth: int, thread: Expr
) -> None:
    """The first `depth` weights, with their scales, of `columns` columns: one thread for each."""
    count = ex.static(product.columns.size)
    if product.follows_pause and count and not product.batch.extents:
        return _prefetch_through_pause(product, count, cta, thread)
    parts = _pieces(product, depth)
    if column_bytes := sum(size for _, size in parts[0][1]):
        early = ex.i64(cta) < CHIP.pause_bytes // (columns * column_bytes)
        with code.when(tirx.all(early, thread < columns)):
            _prefetch(product, parts, b, first_column + thread)


def _prefetch_through_pause(product: Product, count: int, cta: Expr, thread: Expr) -> None:
    """More than the resident CTAs will read, so the first CTAs fetch for the later ones too."""
    parts = _pieces(product, product.k)
    if column_bytes := sum(size for _, size in parts[0][1]):
        count, warp = min(count, CHIP.long_pause_bytes // column_bytes), ex.i32(thread) // WARP
        first = ex.i32(thread) % WARP * _EARLY_CTAS + ex.i32(cta)
        with code.when(tirx.all(cta < _EARLY_CTAS, warp < 1)):
            column = code.variable("column", first)
            with code.repeat_while(column < count):
                _prefetch(product, parts, 0, column)
                code.assign(column, column + WARP * _EARLY_CTAS)


def _pieces(product: Product, depth: int) -> list[tuple[Columns, list[tuple[Expr, int]]]]:
    """For each run of columns: the loads of one column, and their bytes up to `depth`."""
    weights = direct_weights(product)
    parts = weights.parts if weights else [Columns(0, None, [Factor(Dense(), product.w)])]

    def of(part: Columns) -> list[tuple[Expr, int]]:
        loads = ex.loads([[factor.values, factor.scales] for factor in part.factors])
        runs = filter(None, (run_along(load, product.depth) for load in loads))
        sizes = (
            (run.load, run.bytes_for(min(depth, product.k)) // VECTOR_BYTES * VECTOR_BYTES)
            for run in runs
            if run.alignment == VECTOR_BYTES
        )
        return [(load, size) for load, size in sizes if size]

    return [(part, of(part)) for part in parts]


def _prefetch(
    product: Product, parts: list[tuple[Columns, list[tuple[Expr, int]]]], b: Value, column: Expr
) -> None:
    for part, pieces in parts:
        with code.when(tirx.all(part.holds(column), ex.i64(column) < product.columns.size)):
            for load, size in pieces:
                memory.prefetch(product.at(load, b=b, j=column - part.first), size)
