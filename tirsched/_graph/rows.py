"""What lies between the products is gathered into as few row-wise kernels as is worth while."""

from collections import Counter
from dataclasses import dataclass, field

from tirsched._graph.graph import Graph, Node
from tirsched._graph.kernel import Kernel, elements, size_in_bytes
from tirsched.schedules.analysis.rowwise.match import match_rows
from tirsched.schedules.core import expr as ex

_LONGEST = 1200  # nodes of a kernel's expressions, indices included


@dataclass(eq=False)
class _Group:
    """A node whose output is stored, and the nodes that are inlined into it."""

    root: Node
    copies: Counter[Node] = field(default_factory=Counter)  # in the inlined expression

    def copies_of(self, node: Node) -> int:
        return sum(
            self.copies[user] * len(user.kernel.loads_of(slot))
            for user in node.users
            for slot, tensor in enumerate(user.inputs)
            if tensor.node is node
        )

    @property
    def length(self) -> int:
        return sum(node.kernel.length * count for node, count in self.copies.items())

    @property
    def elements(self) -> int:
        kernels = [
            node.kernel for node in self.copies if node is self.root or node.kernel.reductions
        ]
        read = [tensor for kernel in kernels if kernel.reductions for tensor in kernel.inputs]
        return max(map(elements, [self.root.kernel.out.buffer, *read]))


def fuse_rows(graph: Graph, folds: bool) -> None:
    """With `folds`, a reduction along each row joins the work that uses it."""
    roots = _groups(graph, folds, set())
    # A norm whose result is then cut into heads cannot join that work, but can be a kernel itself.
    lonely = (g.root for g in roots if folds and g.root.kernel.reductions and not g.root.escapes)
    if ends := {end for node in lonely if (end := _end_of_norm(node))}:
        roots = _groups(graph, folds, ends)
    for group in roots:
        if len(group.copies) > 1 and (fused := graph.fused([group.root], group.copies)):
            graph.replace(fused)


def _groups(graph: Graph, folds: bool, stored: set[Node]) -> list[_Group]:
    groups: dict[Node, list[_Group]] = {}
    roots: list[_Group] = []
    for node in graph.nodes[::-1]:
        if node.kernel.is_product:
            continue
        users = [*{group: None for user in node.users for group in groups.get(user, ())}]
        needed = node.escapes or node in stored or any(user not in groups for user in node.users)
        if needed or not _is_inlined(graph, node, users, folds):
            roots.append(_Group(node, Counter([node])))
            groups[node] = roots[-1:]
            continue
        groups[node] = users
        for group in users:
            group.copies[node] = 1 if node.kernel.reductions else group.copies_of(node)
    return roots


def _end_of_norm(fold: Node) -> Node | None:
    """The last node after `fold` that still has the rows that it reduces."""
    node, end = fold, None
    while len(node.users) == 1 and node.users[0].kernel.is_map and not node.users[0].kernel.is_view:
        node = node.users[0]
        if ex.same(node.kernel.out.buffer.shape, fold.kernel.inputs[0].shape):
            end = node
    return end


def _is_inlined(graph: Graph, node: Node, groups: list[_Group], folds: bool) -> bool:
    kernel, out = node.kernel, node.kernel.out.buffer
    if any(g.length + kernel.length * g.copies_of(node) > _LONGEST for g in groups):
        return False
    if kernel.reductions:
        fused = (
            folds and len(groups) == 1 and graph.fused([groups[0].root], [*groups[0].copies, node])
        )
        return bool(fused and graph.once(is_rowwise, fused.kernel))
    if (
        kernel.transposes
        and not kernel.gathers
        and any(one.kernel.reductions for g in groups for one in g.copies)
    ):
        return False
    is_repeated = any(elements(out) < g.elements for g in groups)
    if kernel.transposes and is_repeated and all(tensor.is_early for tensor in node.inputs):
        return False  # a convolution's taps, which every row would gather again
    is_row_term = not out.shape or ex.static(out.shape[-1]) == 1
    if kernel.is_costly and not is_row_term and is_repeated:
        return False
    if len(groups) == 1 or kernel.is_view:
        return True
    pairs = zip(node.inputs, kernel.inputs, strict=True)
    read = sum(size_in_bytes(seen) for t, seen in pairs if not t.node or t.node.inputs)
    return not kernel.is_costly and read <= size_in_bytes(out)


def is_rowwise(kernel: Kernel) -> bool:
    return not match_rows(kernel.func).strided_reads


def fuse_stored_rows(graph: Graph) -> None:
    """A kernel that stores a row goes on to use it, as a residual sum and the norm that follows."""
    for node in graph.nodes:
        if node not in graph or node.kernel.is_product or node.kernel.transposes:
            continue
        late = {tensor for tensor in node.inputs if not tensor.is_early}
        for first in (one for one in node.producers if one.inputs and not one.kernel.is_product):
            alike = ex.same(first.kernel.out.buffer.shape, node.kernel.out.buffer.shape)
            slots = [at for at, tensor in enumerate(node.inputs) if tensor.node is first]
            in_place = node.kernel.reductions or all(map(node.kernel.is_elementwise_in, slots))
            ready = late | {*node.kernel.variables} <= {
                *first.inputs,
                *first.outputs,
                *first.kernel.variables,
            }
            if alike and in_place and ready:
                fused = graph.fused([first, node], [])
                if (
                    fused
                    and fused.kernel.length <= _LONGEST
                    and graph.once(is_rowwise, fused.kernel)
                ):
                    graph.replace(fused)
                    break
