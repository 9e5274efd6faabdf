"""A row function's kernel. A row stays in registers if it fits, and is else read for each fold."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.rowwise.description import Read, RowFunction
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.rowwise.accesses import Place, Terms, load_reads, plainly_read, store
from tirsched.schedules.tiles import launch
from tirsched.schedules.tiles.fragment import fold as fold_lane
from tirsched.schedules.tiles.reduction import across_threads
from tirsched.tir_kernels._integers import ceil_div


@dataclass(frozen=True)
class Layout:
    kind: ClassVar[str] = "vectors"
    threads: int = logged("threads")
    lanes: int = logged("lanes")  # threads that share a row; 0 for as many as it needs
    vectors: int = logged("vectors", 1)  # that a thread takes of a row at a time
    rows: int = logged("rows", 1)  # that a thread takes, one after another
    loops: int = logged("loops", 0)  # the lanes go along the row in turns


def _lanes(function: RowFunction, layout: Layout) -> Expr:
    needed = ceil_div(function.width, layout.vectors * function.vector)
    return ex.simplify(ex.i64(layout.lanes or needed))


def _row_groups(function: RowFunction, layout: Layout) -> dict[Var, Expr]:
    groups = dict(function.rows)
    for axis in list(groups)[-1:]:
        groups[axis] = ex.simplify(ceil_div(groups[axis], layout.rows))
    return groups


def thread_count(function: RowFunction, layout: Layout) -> Expr:
    count = _lanes(function, layout)
    for extent in _row_groups(function, layout).values():
        count *= extent
    return ex.simplify(count)


def shared_bytes(function: RowFunction, layout: Layout) -> int:
    return len(function.folds) * (layout.lanes // WARP) * 4


def emit(function: RowFunction, layout: Layout, gpu: Gpu) -> None:
    ctas = ceil_div(thread_count(function, layout), layout.threads)
    with launch.kernel(gpu, ctas, layout.threads, shared_bytes(function, layout)) as cta:
        launch.start_next_kernel(gpu)  # so that it can prefetch while a short kernel runs
        thread = cta.index * layout.threads + cta.thread
        _bind_axes(function, layout, thread)
        inside = code.variable("inside", ex.i64(thread) < thread_count(function, layout))
        held = [] if layout.loops else _places(function, layout, inside, 0)
        for place, term in itertools.product(held, _terms_of_places(function)):
            place.each(term)  # while the previous kernel ends
        cta.await_previous_kernel(plainly_read(function))
        load_reads(function, function.reads, held)
        results: dict[Var, Expr] = {}

        def passes(*values: object) -> Iterator[list[Place]]:
            """The thread's vectors, with what `values` need."""
            if not layout.loops:
                yield _with_results(held, results)
                return
            span = layout.lanes * layout.vectors * function.vector
            with code.loop(ceil_div(function.width, span), "turn", unroll=False) as turn:
                places = _places(function, layout, inside, ex.i64(turn) * span)
                load_reads(function, _needed(function, values), places)
                yield _with_results(places, results)

        for fold in function.folds:
            own = code.variable("own", fold.start)
            for places in passes(fold.term):
                parts = [
                    code.select(
                        place.exists, fold_lane(place.each(fold.term), fold.combine), fold.start
                    )
                    for place in places
                ]
                code.assign(own, fold_lane([own, *parts], fold.combine, 1))
            results[fold.result] = across_threads(cta, own, layout.lanes, fold.combine, fold.start)
        for places in passes(*map(list, function.writes)):
            for place, write in itertools.product(places, function.writes):
                store(write, place, function.column)


def _bind_axes(function: RowFunction, layout: Layout, thread: Expr) -> None:
    """To the thread's first element. The simplifier can then tell which loads are one."""
    rest, lane = code.divide(thread, _lanes(function, layout))
    first = {function.column: lane * function.vector}
    for position, (axis, extent) in reversed(
        list(enumerate(_row_groups(function, layout).items()))
    ):
        rest, at = code.divide(rest, extent) if position else (rest, rest)
        first[axis] = at * (layout.rows if position == len(function.rows) - 1 else 1)
    for axis, value in first.items():
        code.emit(tirx.Bind(axis, ex.i64(value)))


def _terms_of_places(function: RowFunction) -> list[Expr]:
    """The functions that depend on no tensor, as a rotation's frequencies do."""
    late = [*(read.value for read in function.reads), *(fold.result for fold in function.folds)]
    values = [write.value for write in function.writes]
    return ex.outermost(
        values, ir.Call, lambda call: ex.dtype_of(call) == "float32" and not ex.used(call, late)
    )


def _places(function: RowFunction, layout: Layout, inside: Expr, skipped: Value) -> list[Place]:
    places, step, terms = [], _lanes(function, layout) * function.vector, Terms(function)
    for row, vector in itertools.product(range(layout.rows), range(layout.vectors)):
        moved = {axis: axis + row for axis in list(function.rows)[-1:]}
        column = function.column + skipped + vector * step
        limits = [at < function.rows[axis] for axis, at in moved.items()]
        exists = code.variable("exists", ex.all_of([inside, column < function.width, *limits]))
        columns = [moved | {function.column: column + at} for at in range(function.vector)]
        places.append(Place(exists, columns, terms))
    return places


def _needed(function: RowFunction, values: Sequence[object]) -> list[Read]:
    reads = list[Read]()
    for read in reversed(function.reads):
        if ex.used([*values, *([one.source, one.guard] for one in reads)], [read.value]):
            reads.insert(0, read)
    return reads


def _with_results(places: list[Place], results: dict[Var, Expr]) -> list[Place]:
    return [
        place._replace(columns=[known | results for known in place.columns]) for place in places
    ]
