"""The row-wise rule. Memory bounds its kernels, so each has one layout and nothing to tune."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tvm import tirx

from tirsched.schedules.analysis.rowwise.description import VECTOR, RowFunction
from tirsched.schedules.analysis.rowwise.match import match_rows
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch, Case
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.rowwise import kernel
from tirsched.schedules.rowwise.kernel import Layout
from tirsched.tir_kernels._integers import ceil_div, power_of_two, round_up
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE

_THREADS, _MOST_THREADS = 128, 1024
_FOLDED_VECTORS = 2  # of a thread, whose registers keep them until the row's result is known
_WIDEST_FOLD = _MOST_THREADS * _FOLDED_VECTORS * VECTOR
_ROWS = 4  # of a thread, where they share loads or arithmetic
_MOST_NODES = 1000  # of an expression that is worth unrolling


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "rowwise"
    width: int = logged("width")
    folds: int = logged("folds", 0)


@dataclass(frozen=True)
class RowCase(Case[Layout]):
    function: RowFunction
    gpu: Gpu
    config_types = (Layout,)
    family = "RowWise"

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.function.width, len(self.function.folds))

    def candidates(self) -> list[Layout]:
        function, vectors = self.function, self.function.width // VECTOR
        if not function.folds:
            # With a static count, rows are merged only while each SM keeps a CTA.
            count = ex.static(kernel.thread_count(function, Layout(_THREADS, vectors, rows=_ROWS)))
            last = [ex.static(extent) or _ROWS for extent in function.rows.values()][-1:]
            many = last >= [_ROWS] and (count is None or count >= _THREADS * self.gpu.sms)
            return [Layout(_THREADS, vectors, rows=_ROWS if many else 1)]
        if vectors <= WARP:
            return [Layout(_THREADS, power_of_two(vectors))]
        lanes = round_up(ceil_div(vectors, _FOLDED_VECTORS), WARP)
        return [Layout(lanes if lanes > WARP else _THREADS, lanes, _FOLDED_VECTORS)]

    def fits(self, config: Layout) -> bool:
        return config in self.candidates()

    def checks(self, config: Layout) -> list[tirx.Stmt]:
        function = self.function
        count = kernel.thread_count(function, config) + config.threads
        checks = {f"the output is too large: it takes over {MAX_SIZE} threads": count <= MAX_SIZE}
        accesses = [*(r.source for r in function.reads), *(w.target for w in function.writes)]
        for tensor in buffers_of([one for one in accesses if ex.used(one, [function.column])]):
            message = f"{tensor.name} must start at a multiple of {VECTOR} elements"
            checks[message] = tensor.elem_offset % VECTOR < 1
        return [host_check(ex.simplify(holds), message) for message, holds in checks.items()]

    def emit(self, config: Layout) -> None:
        kernel.emit(self.function, config, self.gpu)

    def explain(self, config: Layout) -> dict[str, str]:
        return {
            "threads": f"{config.threads}, of which {config.lanes} share a row",
            "shared memory": f"{kernel.shared_bytes(self.function, config)} bytes",
        }


class RowWise(TemplateRule):
    """Functions that treat each row alone: element-wise work, norms, softmax, gathers, scatters."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        function = match_rows(func).for_gpu()
        narrow = not function.folds or function.width <= _WIDEST_FOLD
        require(narrow, f"it reduces rows of over {_WIDEST_FOLD} columns")
        values = [*(f.term for f in function.folds), *(w.value for w in function.writes)]
        require(len(ex.find(values, tirx.Expr)) <= _MOST_NODES, "its arithmetic is too long")
        exists = ex.all_of(extent > 0 for extent in function.rows.values())
        return [Branch(ex.simplify(exists), RowCase(function, gpu))]
