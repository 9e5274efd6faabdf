"""Weights that lie in several tensors, each for a run of columns, as those of Q, K and V do."""

import itertools
from typing import NamedTuple

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.evaluate import evaluate

_MOST_PARTS = 4
_BRANCHES = (tirx.Select, ir.Call)


class Part(NamedTuple):
    first: int
    columns: Axes  # which count from `first`

    def restricted(self, value: Expr) -> Expr:
        """`value` within this part, without the branches that choose among the parts."""
        ((column, size),), analyzer = self.columns.extents.items(), tvm.sym.Analyzer()
        analyzer.bind(column, ir.Range.from_min_extent(ex.i64(0), size))

        def decided(node: Expr) -> Expr:
            condition, *sides = ex.branch_parts(node) or [None]
            holds = (
                ex.static(analyzer.simplify(condition))
                if sides and not ex.loads(condition)
                else None
            )
            return node if holds is None else sides[1 - holds]

        def tidy(load: ir.TensorLoad) -> Expr:
            return tirx.BufferLoad(
                load.source, [analyzer.simplify(ex.widened(at)) for at in load.indices]
            )

        moved = ex.substitute(value, {column: column + self.first})
        return ex.rewrite(ex.rewrite(moved, _BRANCHES, decided), ir.TensorLoad, tidy)


def parts_of(weights: Expr, columns: Axes) -> list[Part]:
    """Empty unless there are several."""
    branches = [*filter(None, map(ex.branch_parts, ex.find(weights, _BRANCHES)))]
    size = ex.static(columns.size)
    if not branches or not size or len(columns.extents) != 1:
        return []
    (column,), ends = columns.extents, {0, size}
    for condition, *_ in branches:
        if (holds := evaluate(condition, {column: np.arange(size)})) is None:
            return []
        ends.update((np.flatnonzero(np.diff(holds)) + 1).tolist())
    runs = itertools.pairwise(sorted(ends)) if 2 < len(ends) <= _MOST_PARTS + 1 else ()
    return [Part(first, Axes({column: ex.i64(end - first)})) for first, end in runs]
