"""Moves the first CTAs' first weights into L2 while the previous kernel is still finishing."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import CHIP
from tirsched.schedules.core.runs import VECTOR_BYTES, run_along
from tirsched.schedules.tiles import memory


def prefetch_weights(
    product: Product, cta: Expr, b: Expr, first_column: Expr, columns: int, depth: int, thread: Expr
) -> None:
    """The first `depth` weights, with their scales, of `columns` rows: one thread for each."""
    runs = (run_along(load, product.depth) for load in ex.loads(product.w))
    pieces = [
        (run.load, run.bytes_for(min(depth, product.k)) // VECTOR_BYTES * VECTOR_BYTES)
        for run in runs
        if run is not None and run.alignment == VECTOR_BYTES
    ]
    if row_bytes := sum(size for _, size in pieces):
        column, early = (
            first_column + thread,
            ex.i64(cta) < CHIP.pause_bytes // (columns * row_bytes),
        )
        with code.when(tirx.all(early, thread < columns, ex.i64(column) < product.columns.size)):
            for load, size in pieces:
                if size:
                    memory.prefetch(product.at(load, b=b, j=column), size)
