"""A convolution with many filters becomes a GEMM, over rows that a first kernel unfolds.

The unfolded rows cost little beside so many filters, and the GEMM is twice as quick as the
contraction rule. The weights are read where they lie.
"""

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched._graph.graph import Graph, Node, Tensor
from tirsched._graph.indices import tidied, with_whole_axes
from tirsched._graph.kernel import Kernel, Step, elements
from tirsched._graph.products import is_product, is_read_in_place
from tirsched.schedules.analysis.rowwise.description import VECTOR
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.declined import Declined, require

_LEAST_FILTERS = 768  # unfolding takes about as long as the products with 560 filters
_LEAST_FOR_PATCHES = 128  # which do not overlap, and so are not repeated


def unfold_convolutions(graph: Graph) -> None:
    for node in filter(is_product, graph.nodes):
        if found := graph.once(_unfolded, node.kernel):
            unfold, product, view = found
            rows = graph.add(Node(unfold, _inputs_of(unfold, node), [Tensor()]))
            made = graph.add(Node(product, [*rows.outputs, *_inputs_of(product, node)], [Tensor()]))
            graph.replace(Node(view, made.outputs, node.outputs))


def _inputs_of(part: Kernel, node: Node) -> list[Tensor]:
    given = {
        seen.name: tensor for seen, tensor in zip(node.kernel.inputs, node.inputs, strict=True)
    }
    return [given[seen.name] for seen in part.inputs if seen.name in given]


def _unfolded(kernel: Kernel) -> tuple[Kernel, Kernel, Kernel]:
    """The unfolding, the product with the filters as its last axis, and the view back."""
    (step,), out = kernel.reductions, kernel.out
    require(len({tensor.name for tensor in kernel.inputs}) == len(kernel.inputs), "names repeat")
    x, w = _factors(step)
    (channel,) = ex.used(w, step.axes)
    rows = {axis: size for axis, size in step.spatial.items() if not axis.same_as(channel)}
    taps = Axes({axis: step.reduce[axis] for axis in ex.moving_index(w) if axis in step.reduce})
    filters, depth = step.spatial[channel], blocks.index_var("k")
    repeats = elements(blocks.buffer("rows", [*rows.values(), taps.size], "int8")) > max(
        map(elements, ex.buffers_of(x))
    )
    require(
        (ex.static(filters) or 0) >= (_LEAST_FILTERS if repeats else _LEAST_FOR_PATCHES),
        "it has few filters",
    )
    reads = [load for load in ex.loads(out.value) if load.source.same_as(step.buffer)]
    in_place = all(ex.same(ex.moving_index(load), out.moving) for load in reads)
    require(in_place and ex.same(out.buffer.shape, step.buffer.shape), "its output is moved")

    # Taps that lie in whole vectors stay an axis of their own.
    if ex.static([*taps.extents.values()][-1] % VECTOR) == 0:
        unfolded = Step.over("unfolded", rows | taps.extents, x)
    else:
        unfolded = Step.over(
            "unfolded", rows | {depth: taps.size}, ex.substitute(x, taps.at(depth))
        )
    unfold = Kernel("unfold", (*ex.buffers_of(x),), (), (tidied(unfolded),))

    left = blocks.buffer("unfolded", [*rows.values(), taps.size], ex.dtype_of(x))
    order = -1 if ex.moving_index(w)[-1].same_as(channel) else 1
    right = blocks.buffer(w.source.name, [filters, taps.size][::order], ex.dtype_of(w))
    factors = left[(*rows, depth)], right[(channel, depth)[::order]]
    term = tirx.Mul(*(ex.cast(ex.dtype_of(step.total), factor) for factor in factors))
    sums = blocks.buffer("sums", [*rows.values(), filters], str(step.buffer.dtype))
    summed = Step(
        sums, (*rows, channel), step.total + term, {depth: taps.size}, step.total, step.start
    )
    value = ex.replace(out.value, ir.TensorLoad, dict.fromkeys(reads, sums[summed.axes]))
    value = ex.substitute(value, dict(zip(out.axes, step.axes, strict=True)))
    result = tidied(Step.over("out", summed.spatial, value))
    others = [tensor for tensor in ex.buffers_of(value) if not tensor.same_as(sums)]
    product = Kernel(kernel.name, (left, right, *others), (tidied(summed),), (result,), True)
    require(is_read_in_place(product := with_whole_axes(product)), "it gets no quick GEMM")

    back = Step.over("out", step.spatial, result.buffer[summed.axes])
    return unfold, product, Kernel("", (result.buffer,), (), (tidied(back),))


def _factors(step: Step) -> tuple[Expr, ir.TensorLoad]:
    """The input's element, padding included, and the filter's."""
    update, taps = step.value, [axis for axis, n in step.reduce.items() if ex.static(n) != 1]
    term = ex.without_widening(update.b) if isinstance(update, tirx.Add) else None
    if len(taps) < 2 or not isinstance(term, tirx.Mul) or not update.a.same_as(step.total):
        raise Declined("it is no convolution")
    x, w = map(ex.without_widening, (term.a, term.b))
    index = ex.moving_index(w) if isinstance(w, ir.TensorLoad) else []
    own = [at for at in index if at not in step.reduce]
    extents = step.spatial | step.reduce
    whole = (
        all(isinstance(at, Var) for at in index) and len({*index}) == len(index) == len(taps) + 1
    )
    require(whole and len(own) == 1 and own[0] in {index[0], index[-1]}, "it has groups")
    sizes = [size for size in w.source.shape if ex.static(size) != 1]
    require(
        ex.same(sizes, [extents[at] for at in index]) and not ex.used(x, own), "it is depthwise"
    )
    return x, w
