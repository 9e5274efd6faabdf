"""Puts our operators in place of the calls that were recognised."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from tirsched import torch_ops  # noqa: F401 (it registers the operators)
from tirsched._torch.aten.call import dtype_name
from tirsched._torch.mixture.experts import Experts, Product, experts_summed_by
from tirsched._torch.mixture.nodes import Mismatch, plain, require, shape
from tirsched._torch.mixture.router import routing_of
from tirsched._torch.operator import NAMESPACE
from tirsched.tir_kernels._moe.experts import MOE
from tirsched.tir_kernels._moe.routing import MOE_ROUTE

aten = torch.ops.aten


def fuse_mixtures(graph: fx.Graph, may_transpose: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """`moe` wants weights as `[expert, n, k]`, and to transpose them all on each call costs more
    than it gains. Returns the inputs that the caller must now give transposed."""
    transposed = []
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        try:
            layer = experts_summed_by(total)
            turned = [product.weights for product in (layer.up, layer.down) if product.transposed]
            require(all(may_transpose(one) and len(one.users) == 1 for one in turned))
            require(not _escapes(layer.gated.both, total))
            _require_within_limits(layer)
        except Mismatch:
            continue
        with graph.inserting_before(total):
            total.replace_all_uses_with(_Writer(graph).layer(layer, total))
        graph.eliminate_dead_code()
        transposed += turned
    return transposed


def _escapes(node: fx.Node, total: fx.Node) -> bool:
    """Whether others need what lies between, as a backward pass does."""
    seen, waiting = {total}, [node]
    while waiting:
        waiting += (new := waiting.pop().users.keys() - seen)
        seen |= new
    return any(one.op == "output" or one > total for one in seen)


def _require_within_limits(layer: Experts) -> None:
    experts, hidden, inner = layer.down.sizes
    products = layer.up, layer.down
    types = {t.meta["val"].dtype for p in products for t in (p.weights, p.bias) if t is not None}
    sizes = {"experts": experts, "top_k": layer.top_k, "hidden": hidden, "inner": inner}
    try:
        (dtype,) = map(dtype_name, types)
        MOE.checked({"tokens": None, "dtype": dtype, **sizes})
    except ValueError:
        raise Mismatch from None


class _Writer:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph

    def layer(self, layer: Experts, total: fx.Node) -> fx.Node:
        up, down = layer.up, layer.down
        x = self._as(layer.x, up.weights.meta["val"].dtype, down.sizes[1])
        tensors = x, *self._routed(layer), *map(self._weights, (up, down))
        options = {"activation": layer.gated.activation, "interleaved": layer.gated.interleaved}
        out, _ = self._ours("moe", *tensors, up_bias=up.bias, down_bias=down.bias, **options)
        return self._as(out, total.meta["val"].dtype, down.sizes[1])

    def _routed(self, layer: Experts) -> list[fx.Node]:
        with suppress(Mismatch, ValueError):
            options = routing_of(layer.ids, layer.gates, layer.top_k)
            logits, bias = options.pop("logits"), options.pop("bias", None)
            experts = shape(logits)[1]
            MOE_ROUTE.checked({"tokens": None, "experts": experts, "top_k": layer.top_k, **options})
            dtype = min((one.meta["val"].dtype for one in (logits, plain(logits))), key=_width)
            require(dtype != torch.float64)
            bias = bias and self._call(aten._to_copy.default, bias, dtype=torch.float32)
            logits = self._as(logits, dtype, experts)
            return self._ours("moe_route", logits, layer.top_k, bias=bias, **options)
        given = (layer.ids, torch.int32), (layer.gates, torch.float32)
        return [self._as(node, dtype, layer.top_k) for node, dtype in given]

    def _weights(self, product: Product) -> fx.Node:
        if product.transposed:
            product.weights.meta["val"] = product.weights.meta["val"].mT.contiguous()
        return product.weights

    def _as(self, node: fx.Node, dtype: torch.dtype, width: int) -> fx.Node:
        if plain(node).meta["val"].dtype == dtype:
            node = plain(node)
        if node.meta["val"].dtype != dtype:
            node = self._call(aten._to_copy.default, node, dtype=dtype)
        if not node.meta["val"].is_contiguous():
            node = self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return (
            node if shape(node)[1:] == [width] else self._call(aten.view.default, node, [-1, width])
        )

    def _ours(self, name: str, *arguments: Any, **options: Any) -> list[fx.Node]:
        target = getattr(getattr(torch.ops, NAMESPACE), name).default
        results = self._call(target, *arguments, **options)
        return [self._call(operator.getitem, results, index) for index in (0, 1)]

    def _call(self, target: Any, *arguments: Any, **options: Any) -> fx.Node:
        node = self._graph.call_function(target, arguments, options)
        examples, named = fx.map_arg((arguments, options), lambda one: one.meta["val"])
        node.meta["val"] = target(*examples, **named)
        return node


def _width(dtype: torch.dtype) -> int:
    return dtype.itemsize
