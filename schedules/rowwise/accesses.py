"""A thread's vectors: it starts all of their loads, and later computes and stores them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.rowwise.description import Read, RowFunction, Write
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.tiles import halves, memory
from tirsched.tir_kernels._products.quantize import FP8

_PLAIN = ir.TensorLoad, Var
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod
_WORDS = 4  # of the widest access


class Terms:
    """Works each function and each rounding out once. The CUDA compiler repeats many of them."""

    def __init__(self, function: RowFunction) -> None:
        self._known: dict[tvm_ffi.StructuralKey, Expr] = {}
        self._ranges = tvm.sym.Analyzer()
        for axis, extent in (function.rows | {function.column: function.width}).items():
            self._ranges.bind(axis, ir.Range.from_min_extent(ex.i64(0), ex.i64(extent)))

    def divided(self, index: Expr) -> Expr:
        """In 32 bits where they do. A 64-bit division takes longer than an element's load."""

        def held(node: Expr) -> Expr:
            if not _needs_product(node):
                return node
            bound = self._ranges.const_int_bound(node.a)
            if bound.min_value < 0 or bound.max_value >= 2**31:
                return node
            if (key := tvm_ffi.StructuralKey(node)) not in self._known:
                part = code.divide(node.a, node.b)[isinstance(node, tirx.FloorMod)]
                self._known[key] = ex.cast(ex.dtype_of(node), part)
            return self._known[key]

        # Once simplified, neighbouring places have the same divisions.
        simple = ex.rewrite(index, _DIVISIONS, lambda n: ex.simplify(n) if _needs_product(n) else n)
        return ex.rewrite(simple, _DIVISIONS, held)

    def shared(self, value: Expr) -> Expr:
        """It must be called outside any branch that a later call is not in."""
        value = halves.with_quick_rounding(self.divided(value))
        return ex.rewrite(value, (ir.Call, tirx.Cast), self._held)

    def _held(self, node: Expr) -> Expr:
        if isinstance(node, tirx.Cast):
            is_costly = ex.dtype_of(node) == "float32" and not isinstance(node.value, _PLAIN)
        else:
            is_costly = ex.dtype_of(node) in ("float32", "uint16")
        if not is_costly:
            return node
        if (key := tvm_ffi.StructuralKey(node)) not in self._known:
            self._known[key] = code.variable("term", node)
        return self._known[key]


def _needs_product(division: Expr) -> bool:
    """Whether it divides an index by a constant that no shift can stand for."""
    divisor = ex.static(division.b) or 1
    return 1 < divisor < 2**31 and divisor.bit_count() > 1 and not ex.loads(division)


class Place(NamedTuple):
    """One vector of a thread, and what the function's variables are in each of its columns."""

    exists: Expr
    columns: list[dict[Var, Expr]]
    terms: Terms

    def at_start(self, expr: Expr) -> Expr:
        return ex.substitute(expr, self.columns[0])

    def each(self, expr: Expr) -> list[Expr]:
        return [self.terms.shared(ex.substitute(expr, values)) for values in self.columns]


def plainly_read(function: RowFunction) -> list[tirx.Buffer]:
    scalars = (read.source for read in function.reads if not _is_wide(function, read))
    return list(dict.fromkeys(load.source for load in scalars))


def _is_wide(function: RowFunction, read: Read) -> bool:
    return function.vector > 1 and bool(ex.used(read.source, [function.column]))


def load_reads(function: RowFunction, reads: Sequence[Read], places: list[Place]) -> None:
    """Places share what they both read: weights, and the rows of a convolution."""
    for batch in _batches(reads):
        loads: list[tuple[ir.TensorLoad, list[tuple[Place, Read]]]] = []
        for read, place in itertools.product(batch, places):
            index = [
                place.terms.divided(ex.simplify(place.at_start(at))) for at in read.source.indices
            ]
            load = tirx.BufferLoad(read.source.source, index)
            users = next((users for known, users in loads if ex.same(known, load)), None)
            if users is None:
                loads.append((load, users := []))
            users.append((place, read))
        for load, users in loads:
            wanted = tirx.any(
                *(tirx.all(p.exists, p.terms.divided(p.at_start(r.guard))) for p, r in users)
            )
            wide = _is_wide(function, users[0][1])
            values = (_load_vector if wide else _load_scalar)(load, wanted, function.vector)
            for place, read in users:
                for known, value in zip(place.columns, values, strict=True):
                    known[read.value] = value


def _batches(reads: Sequence[Read]) -> list[list[Read]]:
    """Runs of reads of which none needs another's value."""
    batches: list[list[Read]] = [[]]
    for read in reads:
        if ex.used([read.source, read.guard], [other.value for other in batches[-1]]):
            batches.append([])
        batches[-1].append(read)
    return batches


def _load_scalar(load: ir.TensorLoad, wanted: Expr, count: int) -> list[Expr]:
    value = code.variable("scalar", 0, ex.dtype_of(load))
    with code.when(wanted):
        code.assign(value, load)
    return [value] * count


def _pieces(first: ir.TensorLoad, words: list[Expr]) -> list[tuple[ir.TensorLoad, list[Expr]]]:
    *row, column = first.indices
    return [
        (tirx.BufferLoad(first.source, [*row, column + at]), words[at : at + _WORDS])
        for at in range(0, len(words), _WORDS)
    ]


def _load_vector(first: ir.TensorLoad, wanted: Expr, count: int) -> list[Expr]:
    dtype = ex.dtype_of(first)
    wide = dtype == "float32"
    words = code.registers("vector", count if wide else count // 2, dtype if wide else "uint32", 0)
    with code.when(wanted):
        for start, piece in _pieces(first, words):
            memory.load_global(piece, start)
    return words if wide else [halves.unpack(dtype, w, odd) for w in words for odd in (0, 1)]


def store(write: Write, place: Place, column: Var) -> None:
    wanted, target = (
        tirx.all(place.exists, place.at_start(write.guard)),
        place.at_start(write.target),
    )
    if not ex.used(write.target, [column]):  # a row has one, which its first thread stores
        with code.when(tirx.all(wanted, place.at_start(column) < 1)):
            return code.assign(target, place.at_start(write.value))
    dtype, single = ex.dtype_of(write.value), len(place.columns) == 1
    is_rounded = dtype == FP8 and not single
    values = place.each(ex.cast("float32", write.value.value) if is_rounded else write.value)
    with code.when(wanted):
        if single:
            return code.assign(target, values[0])
        if is_rounded:
            words = [halves.to_e4m3(values[at : at + 4]) for at in range(0, len(values), 4)]
        elif dtype == "float32":
            words = [code.variable("result", value) for value in values]
        else:
            words = list(map(halves.join, values[::2], values[1::2]))
        for start, piece in _pieces(target, words):
            memory.store_global(start, piece)
