"""Cuts a graph of ATen calls into runs that TVM takes, and the calls that stay with PyTorch."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from tirsched._torch.aten.sizes import SYMBOLIC

# From a run as a module of its own, to what the whole graph calls with the sizes and its inputs.
Compile = Callable[[fx.GraphModule], Callable[..., Any]]


def symbols_of(module: fx.GraphModule) -> list[fx.Node]:
    inputs = {node: node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")}
    sizes = {v.node.expr: node for node, v in inputs.items() if isinstance(v, torch.SymInt)}
    return [node for formula, node in sizes.items() if formula.is_Symbol]


def partitioned(
    module: fx.GraphModule, left: Collection[fx.Node], compile_run: Compile
) -> fx.GraphModule:
    """The calls in `left` stay as they are."""
    return _Partitioner(module, left, compile_run).module


class _Partitioner:
    """Views and sizes cost nothing, so each side works out those that it needs."""

    def __init__(
        self, module: fx.GraphModule, left: Collection[fx.Node], compile_run: Compile
    ) -> None:
        self._source, self._left, self._compile = module, left, compile_run
        self._graph, self._outer = fx.Graph(), dict[fx.Node, fx.Node]()
        run: list[fx.Node] = []
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._outside(node)
            elif node.op == "output" or node in left:
                self._call(run)
                self._outside(node)
                run = []
            elif not self._is_free(node):
                run.append(node)
        self.module = fx.GraphModule(module, self._graph)

    def _is_free(self, node: fx.Node) -> bool:
        if node.op != "call_function" or node in self._left:
            return False
        if node.target is operator.getitem:
            return self._is_free(node.all_input_nodes[0])
        return isinstance(node.meta.get("val"), (*SYMBOLIC, int)) or getattr(
            node.target, "is_view", False
        )

    def _outside(self, node: fx.Node) -> fx.Node:
        if node not in self._outer:
            self._outer[node] = self._graph.node_copy(node, self._outside)
        return self._outer[node]

    def _call(self, run: list[fx.Node]) -> None:
        graph, inner, inputs, members = fx.Graph(), dict[fx.Node, Any](), list[fx.Node](), set(run)

        def inside(node: fx.Node) -> fx.Node:
            if node in inner:
                return inner[node]
            if isinstance(value := node.meta.get("val"), (*SYMBOLIC, int)):
                inner[node] = graph.call_function(int)  # the importer reads its formula
            elif node in members or self._is_free(node):
                inner[node] = graph.node_copy(node, inside)
            else:
                inputs.append(node)
                inner[node] = graph.placeholder(node.name)
            inner[node].meta["val"] = value
            return inner[node]

        def escapes(node: fx.Node) -> bool:
            return any(
                escapes(user) if self._is_free(user) else user not in members for user in node.users
            )

        for node in run:
            inside(node)
        if not (outputs := [node for node in run if escapes(node)]):
            return
        graph.output([inner[node] for node in outputs])
        compiled = self._compile(fx.GraphModule(torch.nn.Module(), graph))
        sizes = [*map(self._outside, symbols_of(self._source))]
        results = self._graph.call_function(compiled, (sizes, *map(self._outside, inputs)))
        for at, node in enumerate(outputs):
            self._outer[node] = self._graph.call_function(operator.getitem, (results, at))
