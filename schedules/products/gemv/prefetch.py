"""Moves the first weights into L2 while the previous kernel is still finishing."""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product, Rows
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import CHIP
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.runs import VECTOR_BYTES, run_along
from tirsched.schedules.products.gemv.weights import Columns, direct_weights
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Factor
from tirsched.tir_kernels._integers import ceil_div

_EARLY_CTAS = 64  # these are sure to start before the previous kernel has ended


def prefetch_weights(
    product: Product, cta: Expr, b: Expr, first_column: Expr, columns: int, depth: int, thread: Expr
) -> None:
    """The first `depth` weights, with their scales, of `columns` columns: one thread for each."""
    if product.follows_pause and weight_rows(product):
        return _prefetch_through_pause(product, cta, thread)
    parts = _pieces(product, depth)
    if column_bytes := sum(size for _, size in parts[0][1]):
        early = ex.i64(cta) < CHIP.pause_bytes // (columns * column_bytes)
        with code.when(tirx.all(early, thread < columns)):
            _prefetch(product, parts, b, first_column + thread)


def _prefetch_through_pause(product: Product, cta: Expr, thread: Expr) -> None:
    """More than the resident CTAs will read: the first fetch for all, and for the next kernel."""
    budget = CHIP.long_pause_bytes
    with code.when(tirx.all(cta < _EARLY_CTAS, thread < 1)):
        for runs in weight_rows(product), product.next_weights:
            _prefetch_rows(runs, budget, ex.i32(cta))
            budget -= _bytes(runs)


def weight_rows(product: Product) -> list[Rows]:
    """The weights and scales of the first run of columns, if a column is a row of each."""
    weights, count = direct_weights(product), ex.static(product.columns.size)
    if not weights or not count or product.batch.extents or len(product.columns.extents) != 1:
        return []
    (column,), part, found = product.columns.extents, weights.parts[0], []
    for load in ex.loads([[factor.values, factor.scales] for factor in part.factors]):
        row = ex.i64(0)
        for at, size in [*zip(load.indices, load.source.shape, strict=True)][:-1]:
            row = row * size + at
        first = ex.static(ex.simplify(row - column))
        if first is not None and not ex.scalars([*load.source.shape]):
            found.append(Rows(load.source, first, part.end or count))
    return [r for r in found if math.gcd(r.row_bytes, r.matrix.data_alignment) % VECTOR_BYTES == 0]


def _bytes(runs: Sequence[Rows]) -> int:
    return sum(rows.count * rows.row_bytes for rows in runs)


def _prefetch_rows(runs: Sequence[Rows], budget: int, cta: Expr) -> None:
    """A CTA's part of the same leading share of each run."""
    for rows in runs:
        if (count := min(rows.count * budget // _bytes(runs), rows.count)) > 0:
            each = ceil_div(count, _EARLY_CTAS)
            with code.when((row := cta * each) < count):
                size = code.kept(tirx.min(count - row, each) * rows.row_bytes)
                memory.prefetch(rows.start_of(row), size)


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
