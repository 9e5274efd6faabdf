"""The row-wise rule. Memory bounds its kernels, so each has one layout and nothing to tune."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from tvm import ir, tirx

from tirsched.schedules.analysis.rowwise.description import VECTOR, RowFunction
from tirsched.schedules.analysis.rowwise.match import match_rows
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import SYMBOLIC, Branch, Case
from tirsched.schedules.core.checks import tile_check
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.rowwise import kernel
from tirsched.schedules.rowwise.kernel import Layout
from tirsched.schedules.rowwise.transpose import Transpose, Turned
from tirsched.tir_kernels._integers import ceil_div, power_of_two, round_up
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE

_THREADS, _MOST_THREADS, _TILE_THREADS = 128, 1024, 256
_HELD = 16  # a thread's columns, which its registers keep until the row's result is known
_IN_ONE_WARP = 3  # vectors of a thread
_WIDTHS = (256, 2048)  # a fold over a symbolic width has a kernel up to each, and one beyond
_ROWS = 4  # of a thread, where they share loads or arithmetic
_MOST_NODES = 1000  # of an expression that is worth unrolling


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "rowwise"
    width: int = logged("width")  # or SYMBOLIC
    folds: int = logged("folds", 0)


@dataclass(frozen=True)
class RowCase(Case[Layout]):
    function: RowFunction
    width: int  # the most columns that it serves, or SYMBOLIC
    gpu: Gpu
    is_spread: bool = False  # each element has a thread

    config_types = (Layout,)
    family = "RowWise"

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.width, len(self.function.folds))

    def candidates(self) -> list[Layout]:
        if self.is_spread:
            return [Layout(_THREADS, 0)]
        return [self._folding() if self.function.folds else self._mapping()]

    def _mapping(self) -> Layout:
        function, vector = self.function, self.function.vector
        # Narrow loads are as quick if a thread has more of them under way.
        vectors = min(max((self.width or _WIDTHS[0]) // vector // WARP, 1), VECTOR // vector)
        merged = Layout(_THREADS, 0, vectors, _ROWS)
        # With a static count, rows are merged only while each SM keeps a CTA.
        count = ex.static(kernel.thread_count(function, merged))
        last = [ex.static(extent) or _ROWS for extent in function.rows.values()][-1:]
        many = last >= [_ROWS] and (count is None or count >= _THREADS * self.gpu.sms)
        return merged if many and vectors == 1 else Layout(_THREADS, 0, vectors)

    def _folding(self) -> Layout:
        vector = self.function.vector
        count, held = ceil_div(self.width, vector), min(_HELD // vector, VECTOR)
        if not 0 < count <= _MOST_THREADS * held:
            return Layout(_MOST_THREADS, _MOST_THREADS, held, loops=1)
        if count <= WARP:
            return Layout(_THREADS, power_of_two(count))
        if count <= WARP * _IN_ONE_WARP:  # which needs no barrier
            return Layout(_THREADS, WARP, ceil_div(count, WARP))
        lanes = round_up(ceil_div(count, held), WARP)
        return Layout(lanes if lanes > WARP else _THREADS, lanes, ceil_div(count, lanes))

    def fits(self, config: Layout) -> bool:
        return config in self.candidates()

    def checks(self, config: Layout) -> list[tirx.Stmt]:
        function = self.function
        count = kernel.thread_count(function, config) + config.threads
        checks = {f"the output is too large: it takes over {MAX_SIZE} threads": count <= MAX_SIZE}
        accesses = [*(r.source for r in function.reads), *(w.target for w in function.writes)]
        for tensor in buffers_of([one for one in accesses if ex.used(one, [function.column])]):
            message = f"{tensor.name} must start at a multiple of {function.vector} elements"
            checks[message] = tensor.elem_offset % function.vector < 1
        return [host_check(ex.simplify(holds), message) for message, holds in checks.items()]

    def emit(self, config: Layout) -> None:
        kernel.emit(self.function, config, self.gpu)

    def explain(self, config: Layout) -> dict[str, str]:
        return {
            "threads": str(config.threads)
            + f", of which {config.lanes} share a row" * bool(config.lanes),
            "vector": f"{self.function.vector} columns",
            "shared memory": f"{kernel.shared_bytes(self.function, config)} bytes",
        }


@dataclass(frozen=True)
class TransposeCase(Case[Turned]):
    transpose: Transpose
    gpu: Gpu

    config_types = (Turned,)
    family = "RowWise"

    @cached_property
    def problem(self) -> Problem:
        return Problem(ex.static(self.transpose.function.width) or SYMBOLIC)

    def candidates(self) -> list[Turned]:
        return [Turned(_TILE_THREADS)]

    def fits(self, config: Turned) -> bool:
        return config in self.candidates()

    def checks(self, config: Turned) -> list[tirx.Stmt]:
        return [tile_check(self.transpose.ctas)]

    def emit(self, config: Turned) -> None:
        self.transpose.emit(config, self.gpu)

    def explain(self, config: Turned) -> dict[str, str]:
        return {
            "threads": str(config.threads),
            "shared memory": f"{self.transpose.shared_bytes} bytes",
        }


class RowWise(TemplateRule):
    """Functions that treat each row alone: element-wise work, norms, softmax, gathers, scatters."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        function = (plain := match_rows(func)).for_gpu()
        values = [*(f.term for f in function.folds), *(w.value for w in function.writes)]
        require(len(ex.find(values, tirx.Expr)) <= _MOST_NODES, "its arithmetic is too long")
        require(
            not function.folds or not function.strided_reads, "it reduces across a tensor's rows"
        )
        exists = ex.simplify(
            ex.all_of(size > 0 for size in (*function.rows.values(), function.width))
        )
        if transpose := Transpose.of(function):
            return [Branch(exists, TransposeCase(transpose, gpu))]
        width = ex.static(function.width) or SYMBOLIC
        bounds = () if width or not function.folds else _WIDTHS
        # Each kernel binds the axes, and so needs variables of its own.
        short = [
            Branch(
                tirx.all(exists, function.width <= n), RowCase(match_rows(func).for_gpu(), n, gpu)
            )
            for n in bounds
        ]
        if _rotates(plain):
            elements = math.prod(map(ex.i64, (*function.rows.values(), function.width)))
            few = ex.simplify(tirx.all(exists, elements <= gpu.sms * gpu.threads_per_sm))
            spread = RowCase(replace(match_rows(func).for_gpu(), vector=1), width, gpu, True)
            if ex.static(few):
                return [Branch(few, spread)]
            short += [Branch(few, spread)] * (ex.static(few) is None)
        return [*short, Branch(exists, RowCase(function, width, gpu))]


def _rotates(function: RowFunction) -> bool:
    """Whether it takes a sine of what it loads. A thread's eight would take 2 us in turn."""
    calls = ex.find([write.value for write in function.writes], ir.Call)
    sines = [call for call in calls if ex.function_name(call) == "sin"]
    return not function.folds and bool(ex.used(sines, [read.value for read in function.reads]))
