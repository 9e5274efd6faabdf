"""Operands that lie in a user's tensors, in any order of axes."""

import math
from dataclasses import dataclass
from functools import cached_property

from tvm import ir
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import BATCH, COLUMN, HEAD, QUERY, Ranges
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._attention.keys import DenseKeys, KeySource, Sequence
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._indexing import Index

PIECE = 8  # 16-bit values that are loaded together


@dataclass(frozen=True, eq=False)
class View:
    """An operand's element. In keys and values, `QUERY` counts keys, and `HEAD` key heads."""

    element: Expr
    shape: tuple[Expr, Expr, Expr, Expr]  # batch, rows, heads, columns
    ranges: Ranges

    def at(self, *index: Index) -> Expr:
        values = zip((BATCH, QUERY, HEAD, COLUMN), map(ex.i64, index), strict=True)
        return ex.substitute(self.element, dict(values))

    @cached_property
    def matrix(self) -> tuple[Expr, Expr] | None:
        """Its first element's offset and its rows' stride, if the rows are aligned pieces."""
        load = self.element
        if not isinstance(load, ir.TensorLoad) or ex.loads(load.indices) or not load.indices:
            return None
        shape = [*map(ex.i64, load.source.shape)]
        offset = sum(
            ex.i64(at) * math.prod(shape[axis + 1 :]) for axis, at in enumerate(load.indices)
        )
        start, below = (
            self.ranges.index(ex.substitute(offset, {QUERY: ex.i64(row), COLUMN: ex.i64(0)}))
            for row in (0, 1)
        )
        stride = ex.simplify(below - start) if ex.used(load, [QUERY]) else self.shape[-1]
        rest = self.ranges.index(offset - (start + QUERY * stride + COLUMN))
        sizes = start, stride, shape[-1], self.shape[-1]
        whole = all(ex.static(self.ranges.index(size % PIECE)) == 0 for size in sizes)
        forward = not ex.used(stride, [BATCH, HEAD]) and self.ranges.proves(stride >= 0)
        aligned = whole and load.source.data_alignment % 16 == 0
        inside = not self.ranges.doubts(load)
        return (start, stride) if ex.static(rest) == 0 and forward and aligned and inside else None


@dataclass(frozen=True, eq=False)
class _ViewedKeys(DenseKeys):
    views: dict[str, View]

    def element(self, name: str, outer: Index, head: Index, row: Index, column: Index) -> Expr:
        if name in self.views:
            return self.views[name].at(outer, row, head, column)
        return super().element(name, outer, head, row, column)


@dataclass(frozen=True, eq=False)
class ViewedOperands(Operands):
    """An operand with a view has a tensor only for its shape."""

    views: dict[str, View]

    @cached_property
    def keys(self) -> KeySource:
        return _ViewedKeys(self.tensors, self.views)

    def of_query(self, name: str, sequence: Sequence, i: Index, *rest: Index) -> ir.TensorLoad:
        if name in self.views:
            return self.views[name].at(sequence.b, i, *rest)
        return super().of_query(name, sequence, i, *rest)

    def of_token(self, name: str, token: Expr, *rest: Index) -> ir.TensorLoad:
        load = super().of_token(name, token, *rest)
        return self.views[name].at(*load.indices) if name in self.views else load


def view_of(operands: Operands, name: str) -> View | None:
    return operands.views.get(name) if isinstance(operands, ViewedOperands) else None
