"""Weights that are an expression are worked out once, into scratch, for a product of many rows.

That serves any format, and the product then has TMA and the records of plain weights.
"""

import math
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.case import GemmCase
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.problem import Config
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.cp_async import PIECE
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._options import MAX_SIZE

# Up to these rows, a GEMV for computed weights and a GEMM for packed ones are quicker.
MOST_STREAMED, _MOST_PACKED = 96, 512
_THREADS = 128
_LINES = 4  # that a thread takes, so that they share their scales
_LONGEST_RUN = 16  # of weights in one word


def is_worth_unpacking(case: GemmCase) -> bool:
    gemm, product = case.gemm, case.gemm.product
    if gemm.weights.format.packed:  # mma.sync's warps cannot unpack while others multiply
        in_nibbles = gemm.weights.format.bits == 4
        computed = in_nibbles and case.m > _MOST_PACKED and not case.gpu.hopper
    else:
        is_loaded = isinstance(product.w, ir.TensorLoad)
        is_whole = gemm.weights.values.same_as(product.w)
        computed = is_whole and not is_loaded and case.m > MOST_STREAMED
    plain = not (gemm.parts or product.gate) and gemm.counts is None
    count = ex.static(_matrices(product).size)
    sizes = [ex.static(size) or 1 for size in (*product.columns.extents.values(), product.k)]
    whole = len(sizes) == 2 and all(size % PIECE == 0 for size in sizes)
    # A branch may keep a load within its tensor, and an index that is loaded may lie anywhere.
    direct = not ex.is_conditional(product.w) and not product.gathers
    fits = 0 < (count or 0) * math.prod(sizes) <= MAX_SIZE
    return computed and plain and direct and whole and fits


@dataclass(frozen=True)
class UnpackingCase(GemmCase):
    source: Product | None = None

    @staticmethod
    def of(case: GemmCase) -> "UnpackingCase":
        product = replace(case.gemm.product, w=ex.cast(case.gemm.dtype, case.gemm.product.w))
        axes = _matrices(product).extents | _axes(product)
        scratch = blocks.buffer("weights", [*axes.values()], ex.dtype_of(product.w))
        gemm = Gemm.of(replace(product, w=scratch[tuple(axes)]), None)
        assert gemm is not None
        return UnpackingCase(gemm, case.m, case.gpu, case.has_no_limit, case.above, product)

    def launches(self, config: Config) -> int:
        return 2

    def emit(self, config: Config) -> None:
        assert self.source is not None
        with stream_scratch(scratch := self.gemm.product.w.source):
            _emit_unpacking(self.source, scratch, self.gpu)
            super().emit(config)


def _matrices(product: Product) -> Axes:
    """The axes of the batch along which the weights differ."""
    return Axes({a: n for a, n in product.batch.extents.items() if ex.used(product.w, [a])})


def _axes(product: Product) -> dict[Var, Expr]:
    """In the order in which the packed weights lie, so that nothing is transposed."""
    sides = product.columns.extents, product.depth.extents
    return sides[0] | sides[1] if product.weight_run()[0] == "nk" else sides[1] | sides[0]


def _emit_unpacking(product: Product, scratch: tirx.Buffer, gpu: Gpu) -> None:
    """A thread's block holds whole words, so that its shifts are constants and its loads shared."""
    (down, height), (across, width) = _axes(product).items()
    lines, run = _in_a_word(product.w, down), math.lcm(_in_a_word(product.w, across), PIECE)
    lines = lines if lines > 1 else _LINES
    counts = ceil_div(int(height), lines), ceil_div(int(width), run)
    block, analyzer = [blocks.index_var(name) for name in ("down", "across")], tvm.sym.Analyzer()
    for variable, count in zip(block, counts, strict=True):
        analyzer.bind(variable, ir.Range.from_min_extent(ex.i64(0), ex.i64(count)))

    matrices = _matrices(product)
    threads = int(matrices.size) * math.prod(counts)
    with launch.kernel(gpu, ceil_div(threads, _THREADS), _THREADS, 0) as cta:
        cta.await_previous_kernel(ex.buffers_of(product.w))
        thread = cta.index * _THREADS + cta.thread
        matrix, place = code.divide(tirx.min(thread, threads - 1), math.prod(counts))
        places = map(ex.i64, code.divide(place, counts[1]))
        own, loaded = matrices.at(matrix) | dict(zip(block, places, strict=True)), {}

        def held(load: ir.TensorLoad) -> Expr:
            index = [analyzer.simplify(at) for at in load.indices]
            # What lies past the edge is dropped, and may have no memory.
            inside = [tirx.min(at, n - 1) for at, n in zip(index, load.source.shape, strict=True)]
            load = tirx.BufferLoad(load.source, [*map(analyzer.simplify, inside)])
            if (key := tvm_ffi.StructuralKey(load)) not in loaded:
                loaded[key] = code.variable("packed", ex.substitute(load, own))
            return loaded[key]

        def weight(row: Expr, column: Expr) -> Expr:
            value = ex.substitute(product.w, {down: row, across: column})
            value = ex.rewrite(value, (tirx.FloorDiv, tirx.FloorMod), analyzer.simplify)
            return ex.substitute(ex.rewrite(value, ir.TensorLoad, held), own)

        pieces = [
            (block[0] * lines + line, block[1] * run + start)
            for line in range(lines)
            for start in range(0, run, PIECE)
        ]
        values = [[weight(row, column + at) for at in range(PIECE)] for row, column in pieces]
        for (row, column), piece in zip(pieces, values, strict=True):
            inside = analyzer.simplify(tirx.all(row < height, column < width))
            wanted = tirx.all(thread < threads, ex.substitute(inside, own))
            words = [*map(halves.join, piece[::2], piece[1::2])]
            first = scratch[(*matrices.extents, row, column)]
            memory.store_global(ex.substitute(first, own), words, wanted)


def _in_a_word(weights: Expr, axis: Var) -> int:
    """How many weights along `axis` come from one load of the least shared tensor."""
    indices = [load.indices for load in ex.loads(weights)]
    divisors = (ex.static(d.b) or 1 for d in ex.find(indices, tirx.FloorDiv) if d.a.same_as(axis))
    return min((n for n in divisors if n <= _LONGEST_RUN), default=1)
