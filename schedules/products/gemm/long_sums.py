"""A very long sum with few outputs, split over more SMs than a cluster has.

Its parts are the batch of a product into float32 scratch. A second kernel adds them up in a fixed
order, and applies the epilogue.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.case import Branch, Case
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.case import GemmCase
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.problem import Config, Fusion, Problem
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.tiles import launch
from tirsched.schedules.tiles.cp_async import PIECE
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.tir_kernels._integers import ceil_div

_LEAST_LENGTH, _LEAST_PART = 8192, 256  # terms
_MOST_OUTPUTS = 1 << 20  # more make tiles enough
_NEAR = (6, 8, 12, 16, 24, 32, 64)  # the counts of parts that are tried
_LEAST_SAVING = 0.04
_THREADS = 128


def best_parts(case: GemmCase) -> int:
    """1 unless the model expects a gain."""
    gemm, problem, gpu = case.gemm, case.problem, case.gpu
    plain = isinstance(problem.weights, Dense) and not (gemm.parts or gemm.product.gate)
    outputs = case.m * problem.n
    few = problem.batch == 1 and 0 < outputs <= _MOST_OUTPUTS and not case.has_no_limit
    if not (plain and few) or problem.grouped or problem.k < max(_LEAST_LENGTH, 8 * problem.n):
        return 1
    if any(_depth_dimension(one, gemm.product) is None for one in (gemm.product.x, gemm.product.w)):
        return 1

    def time_us(own: Problem) -> float:
        return estimate_us(own, case.m, candidates(own, case.m, gpu)[0], gpu)

    def in_parts_us(parts: int) -> float:
        own = replace(problem, batch=parts, k=problem.k // parts, fusion=Fusion())
        fit = gpu.fit.gemm
        return time_us(own) + fit.partial_sums_us + 4 * parts * outputs / fit.partial_bytes_per_us

    most = min(gpu.sms, problem.k // _LEAST_PART)
    even = [parts for parts in range(2, most + 1) if problem.k % (parts * PIECE) == 0]
    tried = {min(even, key=lambda parts: abs(parts - near)) for near in _NEAR if even}
    times = {parts: in_parts_us(parts) for parts in sorted(tried)}
    times[1] = time_us(problem) * (1 - _LEAST_SAVING)
    return min(times, key=times.__getitem__)


@dataclass(frozen=True)
class LongSumCase(GemmCase):
    source: Product | None = None

    @staticmethod
    def of(case: GemmCase, parts: int) -> "LongSumCase":
        gemm = Gemm.of(_in_parts(case.gemm.product, parts), None)
        assert gemm is not None
        return LongSumCase(gemm, case.m, case.gpu, False, case.above, case.gemm.product)

    def launches(self, config: Config) -> int:
        return 2

    def times_us(self, own: Config, later: Case[Any], theirs: Any) -> tuple[float, float]:
        return 0, math.inf  # each row count has parts of its own

    @staticmethod
    def dealt(branches: list[Branch], most: int) -> list[tuple[Branch, Any]]:
        return []

    def emit(self, config: Config) -> None:
        assert self.source is not None
        whole, parts = self.source, self.gemm.product
        for view, tensor in ((parts.x, whole.x), (parts.w, whole.w)):
            code.emit(tirx.DeclBuffer(view.source, data=tensor.source.data))
        with stream_scratch(parts.out):
            super().emit(config)
            _emit_totals(whole, parts, self.gpu)

    def explain(self, config: Config) -> dict[str, str]:
        return super().explain(config) | {"parts": f"{self.problem.batch}, and a second kernel"}


def _depth_dimension(operand: Expr, product: Product) -> int | None:
    """If `operand` is a tensor with one dimension that is just the sum's."""
    if not isinstance(operand, ir.TensorLoad) or ex.static(operand.source.elem_offset) != 0:
        return None
    (depth,), shape = product.depth.extents, operand.source.shape
    places = [at for at, index in enumerate(operand.indices) if ex.used(index, [depth])]
    is_own = len(places) == 1 and operand.indices[places[0]].same_as(depth)
    return places[0] if is_own and ex.static(shape[places[0]]) == product.k else None


def _in_parts(product: Product, parts: int) -> Product:
    """Over views of the operands, in which the sum's dimension is two."""
    part, depth = map(blocks.index_var, ("part", "depth"))
    split = {part: ex.i64(parts), depth: ex.i64(product.k // parts)}

    def viewed(operand: ir.TensorLoad) -> ir.TensorLoad:
        tensor, at = operand.source, _depth_dimension(operand, product)
        assert at is not None
        shape, index = [*tensor.shape], [*operand.indices]
        shape[at : at + 1], index[at : at + 1] = split.values(), split
        aligned = {"data_alignment": tensor.data_alignment, "layout": None}
        return tirx.decl_buffer(shape, tensor.dtype, f"{tensor.name}_parts", **aligned)[(*index,)]

    batch, within = (Axes({axis: extent}) for axis, extent in split.items())
    outputs = batch.extents | product.rows.extents | product.columns.extents
    partial = blocks.buffer("partial_sums", [*outputs.values()], "float32")
    axes = batch, product.rows, product.columns, within
    result = product.total, product.total, partial, (*outputs,)
    return Product(*axes, *result, viewed(product.x), viewed(product.w), product.parameters)


def _emit_totals(whole: Product, parts: Product, gpu: Gpu) -> None:
    rows, columns = whole.rows.size, whole.columns.size
    with launch.kernel(gpu, ceil_div(rows * columns, _THREADS), _THREADS, 0) as cta:
        cta.await_previous_kernel([parts.out, *ex.buffers_of(whole.result)])
        row, column = code.divide(cta.index * _THREADS + cta.thread, columns)
        with code.when(ex.i64(row) < rows):
            total = code.variable("total", ex.cast("float32", 0))
            with code.unrolled(int(parts.batch.size), "part") as part:
                code.assign(total, total + parts.at(parts.element, part, row, column))
            code.emit(whole.store(0, row, column, total))
