"""What becomes of a row's sums after its last key: in a tile, or in split-KV's merge."""

from collections.abc import Callable

from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.analysis.attention.places import COLUMN, MEAN, SEES_A_KEY
from tirsched.schedules.analysis.attention.views import view_of
from tirsched.schedules.attention.softmax import Softmax, inverse
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._options import HALF_DTYPES


def scattered_columns(attention: Operands) -> int:
    """The output's columns, if they must be stored one by one; else 0."""
    view = view_of(attention, "out")
    if view is None or (view.matrix is not None and ex.dtype_of(view.element) == attention.dtype):
        return 0
    return int(view.shape[-1])


class Row:
    """`placed` puts this row's indices into an expression. Its sums times `scale` are its means."""

    def __init__(
        self,
        variant: Variant,
        placed: Callable[[Expr], Expr],
        softmax: Softmax,
        line: int,
        total: Expr,
    ) -> None:
        self._result = variant.result
        if variant.result is not None:
            rounded = ex.dtype_of(variant.result) in HALF_DTYPES
            result = placed(variant.ranges.for_gpu(variant.result, rounded))
            self._result = ex.substitute(result, {SEES_A_KEY: kept(total > 0)})
        if variant.sink is None:
            self.scale = inverse(total)
        else:
            logit = kept(placed(variant.ranges.for_gpu(variant.sink)))
            factor, total = softmax.add_sink(line, total, logit)
            self.scale = kept(factor * inverse(total))
        self.lse = softmax.log_sum(line, total)

    def result(self, mean: Expr, column: Expr) -> Expr:
        if self._result is None:
            return mean
        return ex.substitute(self._result, {MEAN: mean, COLUMN: ex.i64(column)})
