"""A row function's kernel: each thread starts all of its loads, and then computes and stores."""

import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.rowwise.description import VECTOR, Fold, Read, RowFunction, Write
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.fragment import fold as fold_lane
from tirsched.tir_kernels._integers import ceil_div

_WORDS = 4  # of the widest access


@dataclass(frozen=True)
class Layout:
    kind: ClassVar[str] = "vectors"
    threads: int = logged("threads")
    lanes: int = logged("lanes")  # threads that share a row
    vectors: int = logged("vectors", 1)  # that a thread takes of a row
    rows: int = logged("rows", 1)  # that a thread takes, one after another


class _Place(NamedTuple):
    """One vector of a thread, and what the function's variables are in each of its columns."""

    exists: Expr
    columns: list[dict[Var, Expr]]

    def at_start(self, expr: Expr) -> Expr:
        return ex.substitute(expr, self.columns[0])

    def each(self, expr: Expr) -> list[Expr]:
        return [ex.substitute(expr, values) for values in self.columns]


def _row_groups(function: RowFunction, layout: Layout) -> dict[Var, Expr]:
    groups = dict(function.rows)
    for axis in list(groups)[-1:]:
        groups[axis] = ex.simplify(ceil_div(groups[axis], layout.rows))
    return groups


def thread_count(function: RowFunction, layout: Layout) -> Expr:
    count = ex.i64(layout.lanes)
    for extent in _row_groups(function, layout).values():
        count *= extent
    return ex.simplify(count)


def shared_bytes(function: RowFunction, layout: Layout) -> int:
    return len(function.folds) * (layout.lanes // WARP) * 4


def emit(function: RowFunction, layout: Layout, gpu: Gpu) -> None:
    ctas = ceil_div(thread_count(function, layout), layout.threads)
    with launch.kernel(gpu, ctas, layout.threads, shared_bytes(function, layout)) as cta:
        places = _places(function, layout, cta.index * layout.threads + cta.thread)
        scalars = (r.source for r in function.reads if not ex.used(r.source, [function.column]))
        cta.await_previous_kernel(dict.fromkeys(load.source for load in scalars))
        _load(function, places)
        for fold in function.folds:
            result = _fold(fold, places, layout, cta)
            for values in itertools.chain(*(place.columns for place in places)):
                values[fold.result] = result
        for place, write in itertools.product(places, function.writes):
            _store(write, place)


def _places(function: RowFunction, layout: Layout, thread: Expr) -> list[_Place]:
    """Their indices are bound variables, so that the simplifier can tell which loads are one."""
    rest, lane = code.divide(thread, layout.lanes)
    first = {function.column: lane * VECTOR}
    for position, (axis, extent) in reversed(
        list(enumerate(_row_groups(function, layout).items()))
    ):
        rest, at = code.divide(rest, extent) if position else (rest, rest)
        first[axis] = at * (layout.rows if position == len(function.rows) - 1 else 1)
    for axis, value in first.items():
        code.emit(tirx.Bind(axis, ex.i64(value)))
    inside = ex.i64(thread) < thread_count(function, layout)
    places = []
    for row, vector in itertools.product(range(layout.rows), range(layout.vectors)):
        moved = {axis: axis + row for axis in list(function.rows)[-1:]}
        column = function.column + vector * layout.lanes * VECTOR
        limits = [at < function.rows[axis] for axis, at in moved.items()]
        exists = code.variable("exists", ex.all_of([inside, column < function.width, *limits]))
        places.append(
            _Place(exists, [moved | {function.column: column + at} for at in range(VECTOR)])
        )
    return places


def _load(function: RowFunction, places: list[_Place]) -> None:
    """Places share what they both read: weights, and the rows of a convolution."""
    for batch in _batches(function.reads):
        loads: list[tuple[ir.TensorLoad, list[tuple[_Place, Read]]]] = []
        for read, place in itertools.product(batch, places):
            index = [ex.simplify(place.at_start(at)) for at in read.source.indices]
            load = tirx.BufferLoad(read.source.source, index)
            users = next((users for known, users in loads if ex.same(known, load)), None)
            if users is None:
                loads.append((load, users := []))
            users.append((place, read))
        for load, users in loads:
            wanted = tirx.any(*(tirx.all(p.exists, p.at_start(r.guard)) for p, r in users))
            wide = ex.used(users[0][1].source, [function.column])
            values = (_load_vector if wide else _load_scalar)(load, wanted)
            for place, read in users:
                for known, value in zip(place.columns, values, strict=True):
                    known[read.value] = value


def _batches(reads: tuple[Read, ...]) -> list[list[Read]]:
    """Runs of reads of which none needs another's value."""
    batches: list[list[Read]] = [[]]
    for read in reads:
        if ex.used([read.source, read.guard], [other.value for other in batches[-1]]):
            batches.append([])
        batches[-1].append(read)
    return batches


def _load_scalar(load: ir.TensorLoad, wanted: Expr) -> list[Expr]:
    value = code.variable("scalar", 0, ex.dtype_of(load))
    with code.when(wanted):
        code.assign(value, load)
    return [value] * VECTOR


def _pieces(first: ir.TensorLoad, words: list[Expr]) -> list[tuple[ir.TensorLoad, list[Expr]]]:
    *row, column = first.indices
    return [
        (tirx.BufferLoad(first.source, [*row, column + at]), words[at : at + _WORDS])
        for at in range(0, len(words), _WORDS)
    ]


def _load_vector(first: ir.TensorLoad, wanted: Expr) -> list[Expr]:
    dtype = ex.dtype_of(first)
    wide = dtype == "float32"
    words = code.registers("vector", VECTOR if wide else _WORDS, dtype if wide else "uint32", 0)
    with code.when(wanted):
        for start, piece in _pieces(first, words):
            memory.load_global(piece, start)
    return words if wide else [halves.unpack(dtype, w, odd) for w in words for odd in (0, 1)]


def _store(write: Write, place: _Place) -> None:
    with code.when(tirx.all(place.exists, place.at_start(write.guard))):
        values = place.each(write.value)
        if ex.dtype_of(write.value) == "float32":
            words = [code.variable("result", value) for value in values]
        else:
            words = list(map(halves.join, values[::2], values[1::2]))
        for start, piece in _pieces(place.at_start(write.target), words):
            memory.store_global(start, piece)


def _fold(fold: Fold, places: list[_Place], layout: Layout, cta: launch.Cta) -> Expr:
    def across_lanes(value: Expr) -> Expr:
        return shuffles.across_lanes(value, min(layout.lanes, WARP), fold.combine)

    parts = [
        code.select(place.exists, fold_lane(place.each(fold.term), fold.combine), fold.start)
        for place in places
    ]
    result = across_lanes(fold_lane([fold.start, *parts], fold.combine, 1))
    if (warps := layout.lanes // WARP) <= 1:
        return result
    table = cta.shared(4 * warps, 4)
    with code.when(cta.lane < 1):
        memory.store_shared(table + 4 * cta.warp, [result])
    cta.sync()
    (theirs,) = memory.load_shared(table + 4 * tirx.min(cta.lane, warps - 1), 1, "float32")
    return across_lanes(code.variable("folded", code.select(cta.lane < warps, theirs, fold.start)))
