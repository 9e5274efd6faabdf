"""Kernels, and the tensors between them.

A tensor has no shape here. Each kernel sees it in its own, so a reshape is no operation at all.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm import relax

from tirsched._graph.composition import Made, Source, composed
from tirsched._graph.indices import with_whole_axes
from tirsched._graph.kernel import Kernel
from tirsched.schedules.core.declined import Declined

T = TypeVar("T")


@dataclass(eq=False)
class Tensor:
    node: "Node | None" = None
    given: relax.Expr | None = None  # what it is, if no node makes it
    is_early: bool = False  # it exists before any node runs, as weights do
    escapes: bool = False  # something that is no node reads it
    users: dict["Node", None] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    kernel: Kernel
    inputs: list[Tensor]
    outputs: list[Tensor]
    original: relax.Call | None = None  # until it is changed

    @property
    def users(self) -> list["Node"]:
        return list({user: None for tensor in self.outputs for user in tensor.users})

    @property
    def escapes(self) -> bool:
        return any(tensor.escapes for tensor in self.outputs)

    @property
    def producers(self) -> list["Node"]:
        return list({tensor.node: None for tensor in self.inputs if tensor.node})


def in_order(nodes: Iterable[Node], within: Callable[[Node], bool]) -> list[Node]:
    """`nodes`, each after those of its ancestors that are reached through nodes `within`."""
    done: dict[Node, None] = {}
    waiting = list(nodes)[::-1]
    while waiting:
        missing = [one for one in waiting[-1].producers if one not in done and within(one)]
        if missing:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


class Graph:
    def __init__(self, known: dict[Hashable, Any]) -> None:
        self._nodes: dict[Node, None] = {}
        self._known = known

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    @property
    def nodes(self) -> list[Node]:
        """In an order in which they can run."""
        return in_order(self._nodes, lambda node: True)

    def once(self, work: Callable[..., T], *arguments: Hashable) -> T | None:
        """`None` if it declines. A model's layers are alike, so each answer is kept."""
        if (key := (work, *arguments)) not in self._known:
            try:
                self._known[key] = work(*arguments)
            except Declined:
                self._known[key] = None
        result: T | None = self._known[key]
        return result

    def replace(self, node: Node) -> Node:
        """Adds `node`, and drops the nodes that were only needed for its outputs."""
        former = [tensor.node for tensor in node.outputs if tensor.node]
        self.add(node)
        self.prune(former)
        return node

    def add(self, node: Node) -> Node:
        self._nodes[node] = None
        for tensor in node.inputs:
            tensor.users[node] = None
        for tensor in node.outputs:
            tensor.node = node
        return node

    def prune(self, nodes: Iterable[Node]) -> None:
        """Drops those of `nodes` that nothing needs, and in turn what only they needed."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            needed = any(t.node is node and (t.users or t.escapes) for t in node.outputs)
            if node in self._nodes and not needed:
                del self._nodes[node]
                for tensor in node.inputs:
                    tensor.users.pop(node, None)
                waiting += node.producers

    def fused(self, results: Sequence[Node], others: Iterable[Node]) -> Node | None:
        """A node, not yet added, that gives the outputs of `results`, and inlines `others`."""
        members = {*results, *others}
        places = {node: at for at, node in enumerate(in_order(results, members.__contains__))}
        outside: dict[Tensor, int] = {}

        def source(tensor: Tensor) -> Source:
            if tensor.node in places:
                return Made(places[tensor.node], tensor.node.outputs.index(tensor))
            return outside.setdefault(tensor, len(outside))

        outputs = [tensor for node in results for tensor in node.outputs]
        parts = tuple((node.kernel, (*map(source, node.inputs),)) for node in places)
        found = self.once(_fused, parts, (*map(source, outputs),))
        return found and Node(found[0], [[*outside][at] for at in found[1]], outputs)


def _fused(parts: Any, results: Any) -> tuple[Kernel, list[int]]:
    kernel, sources = composed(parts, results)
    # The attention rule undoes reshapes itself, along the keys too.
    is_attention = kernel.is_product and len(kernel.reductions) > 2
    return kernel if is_attention else with_whole_axes(kernel), sources
