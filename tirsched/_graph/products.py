"""A product takes in the views before it and the element-wise work after it."""

from contextlib import suppress

from tvm import ir, tirx

from tirsched._graph.graph import Graph, Node, in_order
from tirsched._graph.kernel import Kernel, elements, size_in_bytes
from tirsched.schedules.analysis.product.match import match_product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.expr import moving_index
from tirsched.schedules.core.hardware import A100
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemv.model import candidates
from tirsched.schedules.products.gemv.problem import describe
from tirsched.schedules.products.gemv.weights import direct_weights
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._products.gemv import MAX_ROWS

_LONGEST_EPILOGUE = 400  # nodes of its expression
_MOST_AFTER = 40  # operators that are searched for its end


def is_product(node: Node) -> bool:
    return node.kernel.is_product and len(node.kernel.reductions) == 1


def fuse_products(graph: Graph) -> None:
    for node in filter(is_product, graph.nodes):
        for operand in node.producers:
            node = _with_operand(graph, node, operand)
    for node in filter(is_product, graph.nodes[::-1]):
        if fused := epilogue_of(graph, [node]):
            graph.replace(fused)


def _with_operand(graph: Graph, product: Node, operand: Node | None) -> Node:
    """As many of its views as leave it an operand that the product can read in place."""
    chain = []
    while operand is not None and _only_moves(operand.kernel):
        chain.append(operand)
        operand = operand.inputs[0].node
    for count in range(len(chain), 0, -1):
        fused = graph.fused([product], chain[:count])
        if (
            fused
            and graph.once(_reads_in_place, fused.kernel)
            and _is_as_quick(graph, fused, product)
        ):
            return graph.replace(fused)
    return product


def _only_moves(kernel: Kernel) -> bool:
    """A view, or a cast to float32: tensor cores then multiply the same values."""
    value = ex.without_widening(kernel.out.value)
    return kernel.is_map and isinstance(value, ir.TensorLoad) and not kernel.gathers


def _reads_in_place(kernel: Kernel) -> bool:
    if len(kernel.reductions) != 1 or len(kernel.reductions[0].reduce) != 1:
        return False
    (step,) = kernel.reductions
    column = step.moving[-1:]
    for load in ex.loads(step.value):
        along = [*step.reduce, *ex.used(load, column)]
        plain = all(isinstance(at, tirx.Var | tirx.IntImm) for at in load.indices)
        if not plain or not ex.used(moving_index(load)[-1:], along):
            return False
    return True


def _is_as_quick(graph: Graph, fused: Node, plain: Node) -> bool:
    return (graph.once(standing, fused.kernel) or 0) >= (graph.once(standing, plain.kernel) or 0)


def standing(kernel: Kernel) -> int:
    """2 if the product rule can copy both operands as they lie, 1 if it takes it at all."""
    with suppress(Declined):
        gemm = Gemm.of(match_product(kernel.func), None)
        return 1 + (gemm is not None and None not in gemm.layouts)
    return 0


def epilogue_of(graph: Graph, start: list[Node]) -> Node | None:
    """A product, perhaps with views of it, fused with as much of what follows as is worth while."""
    for last, after in reversed(_ends(start)):
        beside = [one for node in after[1:] for one in node.producers if one not in after]
        inlined = in_order(filter(_is_plain_read, beside), _is_plain_read)
        fused = graph.fused([last], [*after, *inlined])
        short = fused and fused.kernel.length <= _LONGEST_EPILOGUE
        if fused and short and (start[1:] or _is_as_quick(graph, fused, start[0])):
            return fused
    return None


def _is_plain_read(node: Node) -> bool:
    kernel = node.kernel
    is_constant = kernel.is_map and not node.inputs and not kernel.is_costly
    return is_constant or (_only_moves(kernel) and not kernel.transposes)


def _ends(start: list[Node]) -> list[tuple[Node, list[Node]]]:
    """Each node at which the epilogue may end, with the nodes up to it.

    It has no other output, and none that is wider than an earlier one.
    """
    product, inside, ends = start[0], start[:], list[tuple[Node, list[Node]]]()
    least = size_in_bytes(product.kernel.out.buffer)
    while len(inside) <= _MOST_AFTER and not any(node.escapes for node in inside):
        users = [user for node in inside for user in node.users if user not in inside]
        # One that waits for another of them comes later.
        ready = [u for u in users if not _descends(u, users) and _is_elementwise(u, inside)]
        if not ready:
            break
        inside.append(node := ready[0])
        closed = all(user in inside for one in inside[:-1] for user in one.users)
        if closed and (size := size_in_bytes(node.kernel.out.buffer)) <= least:
            least = size
            ends.append((node, inside[:]))
    last, members = ends[-1] if ends else (product, [product])
    if (
        not (last.escapes or start[1:])
        and len(last.users) == 1
        and _must_move(view := last.users[0])
    ):
        ends.append((view, [*members, view]))
    return ends


def _descends(node: Node, others: list[Node]) -> bool:
    near = [node]
    for _ in range(_MOST_AFTER // 4):
        near = [one for child in near for one in child.producers if one.kernel.is_map]
        if any(one in others for one in near):
            return True
        near = list(dict.fromkeys(near))
    return False


def _is_elementwise(node: Node, inside: list[Node]) -> bool:
    kernel, slots = node.kernel, [at for at, t in enumerate(node.inputs) if t.node in inside]
    return kernel.is_map and not kernel.gathers and all(map(kernel.is_elementwise_in, slots))


def _must_move(node: Node) -> bool:
    """Whether it is a change of order, as into heads, that no later kernel can do as it reads."""
    kernel = node.kernel
    if (
        not kernel.is_view
        or kernel.transposes
        or elements(kernel.inputs[0]) != elements(kernel.out.buffer)
    ):
        return False
    reorders = {*moving_index(kernel.out.value)} == {*kernel.out.moving}
    return reorders and (node.escapes or any(user.kernel.is_product for user in node.users))


def is_read_in_place(kernel: Kernel) -> bool:
    """Whether the product rule reads all of its weights as they lie, at any of its row counts."""
    product = match_product(kernel.func)
    rows, weights = ex.static(product.rows.size), direct_weights(product)
    if rows is not None and rows <= MAX_ROWS and weights is not None:
        return bool(candidates(describe(product, power_of_two(rows)), A100))
    gemm = Gemm.of(product, None)
    return gemm is not None and None not in gemm.layouts and (rows is None or rows > MAX_ROWS)
