"""A gated activation goes into the epilogue of one kernel that makes both of its products."""

from dataclasses import replace

from tvm import ir
from tvm.tirx import Expr

from tirsched._graph.graph import Graph, Node
from tirsched._graph.indices import viewed, with_whole_axes
from tirsched._graph.kernel import Kernel, elements
from tirsched._graph.products import epilogue_of, is_product, is_read_in_place
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require


def fuse_gates(graph: Graph) -> None:
    for node in filter(is_product, graph.nodes):
        if node in graph and not _fuse_halves(graph, node):
            _fuse_other(graph, node)


def _fuse_other(graph: Graph, node: Node) -> None:
    """Another product of the same input, which only this one's epilogue uses."""
    for other in filter(is_product, node.producers):
        alone = other.users == [node] and not other.escapes
        if alone and set(other.inputs) & set(node.inputs):
            fused = graph.fused([node], [other])
            if fused and graph.once(is_read_in_place, fused.kernel):
                graph.replace(fused)
                return


def _fuse_halves(graph: Graph, node: Node) -> bool:
    """One product whose columns hold the gates and then the values, or the other way round."""
    halves = node.users
    if node.escapes:
        return False
    if len(halves) == 2 and all(half.kernel.is_view for half in halves):
        fused = epilogue_of(graph, [node, *halves])
    elif len(halves) == 1 and _halves_its_input(halves[0].kernel):
        fused = graph.fused(halves, [node])
    else:
        return False
    kernel = fused and graph.once(_as_two_sums, fused.kernel)
    return bool(fused and kernel and graph.replace(replace(fused, kernel=kernel)))


def _halves_its_input(kernel: Kernel) -> bool:
    """As a split does, once another pass has fused it with the activation."""
    sizes = [*map(elements, kernel.inputs)]
    return kernel.is_map and not kernel.gathers and sizes == [2 * elements(kernel.out.buffer)]


def _as_two_sums(kernel: Kernel) -> Kernel:
    (whole,) = kernel.reductions
    *rows, columns = whole.buffer.shape
    require(ex.static(columns % 2) == 0, "it has no halves")
    kernel = with_whole_axes(viewed(kernel, whole.buffer, [*rows, ex.i64(2), columns // 2]))
    (whole,) = kernel.reductions
    place = len(whole.axes) - 2
    axes = {axis: size for at, (axis, size) in enumerate(whole.spatial.items()) if at != place}
    values = [ex.substitute(whole.value, {whole.axes[place]: ex.i64(half)}) for half in (0, 1)]
    sums = [
        replace(
            whole,
            buffer=blocks.buffer("sum", [*axes.values()], str(whole.buffer.dtype)),
            axes=(*axes,),
            value=value,
        )
        for value in values
    ]

    def from_half(load: ir.TensorLoad) -> Expr:
        if not load.source.same_as(whole.buffer):
            return load
        index = list(load.indices)
        half = ex.static(index.pop(place))
        require(half is not None, "it does not read the halves apart")
        return sums[half or 0].buffer[(*index,)]

    out = replace(kernel.out, value=ex.rewrite(kernel.out.value, ir.TensorLoad, from_half))
    kernel = replace(kernel, reductions=(*sums,), outputs=(out,))
    require(is_read_in_place(kernel), "one product is quicker")
    return kernel
