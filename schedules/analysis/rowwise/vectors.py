"""Takes a row function's loads out of its expressions, so that each can be one wide access."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.rowwise.description import VECTOR, Read, RowFunction, Write
from tirsched.schedules.analysis.stages import FLOATS, require_plain_elements
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.declined import Declined, require
from tirsched.tir_kernels._products.quantize import FP8

_TRUE = tirx.const(True, "bool")
_LIFTED = (ir.TensorLoad, ir.Call, tirx.Select)
_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def with_reads(function: RowFunction) -> RowFunction:
    """With the widest vectors for which every access is aligned, or is one element of a row."""
    width = ex.simplify(function.width)
    for vector in (VECTOR, VECTOR // 2, VECTOR // 4):
        if ex.static(ex.simplify(width % vector)) == 0:
            with suppress(Declined):
                return _in_vectors(dataclasses.replace(function, vector=vector))
    return _in_vectors(dataclasses.replace(function, vector=1))


def _in_vectors(function: RowFunction) -> RowFunction:
    reader = _Reader(function)
    folds = [fold._replace(term=reader.lift(fold.term, _TRUE)) for fold in function.folds]
    writes = [reader.lift_write(write) for write in function.writes]
    written, read = {w.target.source for w in writes}, {r.source.source for r in reader.reads}
    require(read.isdisjoint(written), "it reads what it writes")
    for tensor in read | written:
        require(tensor in set(function.func.params), "it uses a buffer that is not a parameter")
        require(not tensor.strides and tensor.scope() == "global", "a tensor is strided")
        require_plain_elements(tensor)
    return dataclasses.replace(function, folds=folds, writes=writes, reads=tuple(reader.reads))


def _plain(expr: Expr) -> Expr:
    require(ex.is_pure(expr), "it calls a function that has effects")
    expr = ex.without_lets(expr)
    return ex.rewrite(expr, _ORDERS, _widened)


def _widened(order: Expr) -> Expr:
    narrow = ex.dtype_of(order.a) == "int32"
    return type(order)(ex.widened(order.a), ex.widened(order.b)) if narrow else order


def _by_vectors(vector: int, order: Expr) -> Expr:
    """The same comparison, in a form from which the simplifier drops the place within a vector."""
    if ex.dtype_of(order.a) != "int64":
        return order
    a, b = order.a, order.b
    gap = ex.simplify((a - b if isinstance(order, tirx.LT | tirx.GE) else b - a) // vector)
    return gap < 0 if isinstance(order, tirx.LT | tirx.GT) else gap >= 0


class _Reader:
    def __init__(self, function: RowFunction) -> None:
        self.column, self.vector, self.reads = function.column, function.vector, list[Read]()
        # Neither is known when the loads start, nor the same throughout a vector.
        self.late = [fold.result for fold in function.folds]
        self.has_folds, self.analyzer = bool(function.folds), tvm.sym.Analyzer()
        for axis, extent in (function.rows | {self.column: ex.i64(function.width)}).items():
            self.analyzer.bind(axis, ir.Range.from_min_extent(ex.i64(0), extent))

    def lift_write(self, write: Write) -> Write:
        guard = self.lift(write.guard, _TRUE)
        require(self._is_uniform(guard), "a store's condition depends on a reduction")
        rounds = isinstance(write.value, tirx.Cast) and self.vector >= 4  # into whole words
        target = self._access(write.target, guard, (*FLOATS, *[FP8] * rounds))
        follows = ex.used(target, [self.column]) or not target.indices
        follows = follows or (self.has_folds and not ex.used(write.value, [self.column]))
        require(follows, "a store does not follow the last axis")
        return Write(guard, target, self.lift(write.value, guard))

    def lift(self, expr: Expr, guard: Expr) -> Expr:
        return self._lift(_plain(expr), guard)

    def _lift(self, expr: Expr, guard: Expr) -> Expr:
        """Branches become selects, since each load carries their conditions."""
        nodes = ex.outermost(
            expr, _LIFTED, lambda node: isinstance(node, ir.TensorLoad) or ex.branch_parts(node)
        )
        return ex.replace(expr, _LIFTED, {node: self._lift_node(node, guard) for node in nodes})

    def _lift_node(self, node: Expr, guard: Expr) -> Expr:
        if isinstance(node, ir.TensorLoad):
            return self._read(self._access(node, guard), guard)
        condition, *values = ex.branch_parts(node)
        taken = self._lift(condition, guard)
        sides = zip(values, (taken, tirx.Not(taken)), strict=True)
        return tirx.Select(taken, *(self._lift(v, tirx.all(guard, holds)) for v, holds in sides))

    def _access(
        self, load: ir.TensorLoad, guard: Expr, dtypes: Sequence[str] = FLOATS
    ) -> ir.TensorLoad:
        tensor = load.source
        index = [ex.simplify(ex.widened(self.lift(at, guard))) for at in load.indices]
        require(not ex.used(index, self.late), "an index depends on a reduction")
        if self.vector > 1 and ex.used(index, [self.column]):
            beside = ex.simplify(index[-1] - self.column)
            *row, first = self._at_start_of_vector([*index[:-1], beside])
            require(not ex.used([*row, first], [self.column]), "a tensor is transposed")
            aligned = all(
                self.analyzer.can_prove(n % self.vector == 0) for n in (first, tensor.shape[-1])
            )
            require(aligned, "a row does not start at a whole vector")
            require(str(tensor.dtype) in dtypes, "a row is not float16, bfloat16 or float32")
        return tirx.BufferLoad(tensor, index)

    def _at_start_of_vector(self, index: list[Expr]) -> list[Expr]:
        """Without the column, where it only tells vectors apart, as a head's number does."""
        if not self.has_folds or not ex.used(index, [self.column]):
            return index
        first = index_var("vector") * self.vector
        places = (ex.substitute(index, {self.column: first + at}) for at in range(self.vector))
        each = [[ex.simplify(at) for at in place] for place in places]
        return each[0] if all(ex.same(one, each[0]) for one in each) else index

    def _read(self, load: ir.TensorLoad, guard: Expr) -> Var:
        if not self._is_uniform(guard):  # the rest of it must then keep the load in bounds
            guard = ex.all_of(filter(self._is_uniform, ex.conjuncts(guard)))
            places = zip(load.indices, load.source.shape, strict=True)
            inside = ex.all_of(tirx.all(at >= 0, at < ex.i64(size)) for at, size in places)
            with self.analyzer.constraint_scope(guard):
                safe = self.analyzer.can_prove(inside)
            require(safe, "a load's condition depends on a reduction")
        guard = ex.simplify(guard)
        for at, read in enumerate(self.reads):
            if not ex.same(read.source, load):
                continue
            if ex.static(read.guard) == 1 or ex.same(read.guard, guard):
                return read.value
            # A guard may use only the reads before its own.
            if not ex.used(guard, [other.value for other in self.reads[at:]]):
                self.reads[at] = read._replace(guard=ex.simplify(tirx.any(read.guard, guard)))
                return read.value
        self.reads.append(Read(Var("read", ex.dtype_of(load)), load, guard))
        if self.vector > 1 and ex.used(load, [self.column]):
            self.late.append(self.reads[-1].value)
        return self.reads[-1].value

    def _is_uniform(self, guard: Expr) -> bool:
        if ex.used(guard, self.late):
            return False
        if self.vector == 1 or not ex.used(guard, [self.column]):
            return True
        first = index_var("vector") * self.vector
        each = [ex.substitute(guard, {self.column: first + at}) for at in range(self.vector)]
        each = [
            ex.simplify(ex.rewrite(one, _ORDERS, partial(_by_vectors, self.vector))) for one in each
        ]
        return all(ex.same(one, each[0]) for one in each)
