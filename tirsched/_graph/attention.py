"""Two products with a softmax between them become one function for the attention rule."""

from collections.abc import Callable

import tvm
from tvm import tirx

from tirsched._graph.graph import Graph, Node, Tensor, in_order
from tirsched._graph.kernel import Kernel, elements
from tirsched._graph.masks import with_masks_as_selects
from tirsched.schedules.analysis.attention.match import match_attention
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._options import HALF_DTYPES

_MOST_BETWEEN = 100  # operators that are searched for the first product, those of a mask included


def is_attention(node: Node) -> bool:
    return node.kernel.is_product and len(node.kernel.reductions) > 2


def fuse_attention(graph: Graph) -> None:
    for node in graph.nodes:
        if node in graph and (core := [node] if is_attention(node) else _core(node)):
            last, after = _views_after(node)
            before = _feeding(core)
            if not _try(graph, last, [*core, *after, *before]):
                _try(graph, node, [*core, *before])


def absorb_views(graph: Graph) -> None:
    """For those that have appeared since `fuse_attention`."""
    for node in filter(is_attention, graph.nodes):
        _try(graph, node, [node, *in_order(filter(_is_view, node.producers), _is_view)])


def _is_view(node: Node) -> bool:
    return node.kernel.is_view


def _try(graph: Graph, last: Node, members: list[Node]) -> bool:
    fused = graph.fused([last], members) if len(members) > 1 else None
    kernel = graph.once(_accepted, fused.kernel) if fused else None
    return bool(fused and kernel and graph.replace(Node(kernel, fused.inputs, fused.outputs)))


def _accepted(kernel: Kernel) -> Kernel:
    kernel = with_masks_as_selects(kernel)
    match_attention(kernel.func)
    return kernel


def _core(last: Node) -> list[Node]:
    """The nodes from the scores' product to `last`, if nothing else reads what lies between."""
    if not last.kernel.is_product:
        return []
    for weights in last.producers:
        found, waiting = {weights: None}, [weights]
        while waiting and len(found) <= _MOST_BETWEEN:
            node = waiting.pop(0)
            inner = [] if node.kernel.is_product else node.producers
            waiting += [one for one in inner if one not in found]
            found |= dict.fromkeys(waiting)
        for first in (node for node in found if node.kernel.is_product and node is not weights):
            core = [first]
            for node in in_order([weights], found.__contains__):
                core += [node] * any(one in core for one in node.producers)
            closed = all(not one.escapes and {*one.users} <= {*core, last} for one in core)
            if closed and any(one.kernel.reductions for one in core[1:]):
                return [*core, last]
    return []


def _views_after(node: Node) -> tuple[Node, list[Node]]:
    """The casts and transposes that the result goes through."""
    after = list[Node]()
    while not node.escapes and len(node.users) == 1:
        kernel, size = node.users[0].kernel, elements(node.kernel.out.buffer)
        moves = kernel.is_view and not kernel.transposes and elements(kernel.out.buffer) == size
        if not (moves or _narrows(kernel)):
            break
        after.append(node := node.users[0])
    return node, after


def _narrows(kernel: Kernel) -> bool:
    narrow = str(kernel.out.buffer.dtype) in HALF_DTYPES
    return kernel.only_moves and narrow and kernel.is_elementwise_in(0)


def _feeding(core: list[Node]) -> list[Node]:
    """What attention works out itself: its operands' views and scales, its masks and biases."""
    if len(core) == 1:
        operands, others = core[0].inputs[:3], core[0].inputs[3:]
    else:
        operands = [*core[0].inputs, *core[-1].inputs]
        others = [tensor for node in core[1:-1] for tensor in node.inputs]

    def reached(tensors: list[Tensor], inlines: Callable[[Node], bool]) -> list[Node]:
        def within(node: Node) -> bool:
            return node not in core and node.kernel.is_map and inlines(node)

        return in_order((t.node for t in tensors if t.node and within(t.node)), within)

    return [*reached(operands, _is_view_or_scale), *reached(others, _is_quick)]


def _is_view_or_scale(node: Node) -> bool:
    kernel = node.kernel
    if kernel.is_view or elements(kernel.out.buffer) == 1:
        return True
    tensors = [at for at, tensor in enumerate(kernel.inputs) if elements(tensor) > 1]
    if len(tensors) != 1 or not kernel.is_elementwise_in(tensors[0]):
        return False
    source, value = kernel.inputs[tensors[0]], kernel.out.value
    while isinstance(value, tirx.Cast):
        value = value.value
    scales = isinstance(value, tirx.Mul | tirx.Div) and len(kernel.loads_of(tensors[0])) == 1
    scales = scales and not (isinstance(value, tirx.Div) and source in set(ex.buffers_of(value.b)))
    only_scales = scales and not ex.find(value, (tirx.Add, tirx.Sub, tirx.Select, tvm.ir.Call))
    return ex.item_bytes(source.dtype) == 2 and (
        only_scales or isinstance(value, tvm.ir.TensorLoad)
    )


def _is_quick(node: Node) -> bool:
    """Whether each score can afford it. A table of biases is looked up beforehand, once."""
    kernel = node.kernel
    looks_up = (kernel.gathers or kernel.transposes) and "float" in str(kernel.out.buffer.dtype)
    return elements(kernel.out.buffer) == 1 or not (kernel.is_costly or looks_up)
