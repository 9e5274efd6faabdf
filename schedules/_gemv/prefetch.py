"""Moves a CTA's first weights into L2 while the previous kernel is still finishing."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._product.description import Product
from tirsched.schedules._product.operands import VECTOR_BYTES, run_along
from tirsched.schedules._tiles import code, memory


def prefetch_weights(
    product: Product, b: Expr, first_column: Expr, columns: int, depth: int, thread: Expr
) -> None:
    """The first `depth` weights, with their scales, of `columns` rows: one thread for each."""
    runs = [run_along(load, product.depth) for load in ex.loads(product.w)]
    column = first_column + thread
    with code.when(tirx.all(thread < columns, ex.i64(column) < product.columns.size)):
        for run in runs:
            if run is not None and run.alignment == VECTOR_BYTES:
                size = run.bytes_for(min(depth, product.k)) // VECTOR_BYTES * VECTOR_BYTES
                if size:
                    memory.prefetch(product.at(run.load, b=b, j=column), size)
