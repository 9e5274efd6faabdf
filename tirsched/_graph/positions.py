"""Integers and conditions that follow from positions alone become formulas."""

from dataclasses import replace

from tvm import ir, tirx

from tirsched._graph.graph import Graph, Node
from tirsched._graph.indices import ranges_of
from tirsched._graph.kernel import Kernel
from tirsched.schedules.core import expr as ex

_LONGEST_FORMULA = 100


def settle(graph: Graph, node: Node) -> Node:
    """Adds `node`, with the formulas that it reads inlined if it then is one itself."""
    graph.add(node)
    kernel = node.kernel
    if kernel.reductions and not any(
        ex.static(n) != 1 for s in kernel.reductions for n in s.reduce.values()
    ):
        return graph.add(graph.fused([node], []) or node)  # a sum of one term
    formulas = all(t.node and not t.node.inputs and t.node.kernel.is_map for t in node.inputs)
    if not (kernel.is_map and formulas and node.inputs) or "float" in str(kernel.out.buffer.dtype):
        return node
    fused = graph.fused([node], node.producers)
    formula = graph.once(_simplified, fused.kernel) if fused else None
    if formula is None or formula.length > _LONGEST_FORMULA or formula.is_costly:
        return node
    return graph.add(Node(formula, [], node.outputs))


def constant_of(kernel: Kernel) -> int | None:
    return ex.static(kernel.out.value) if kernel.is_map else None


def _simplified(kernel: Kernel) -> Kernel:
    out, analyzer = kernel.out, ranges_of(kernel.out).analyzer
    if any("float" in ex.dtype_of(cast.value) for cast in ex.find(out.value, tirx.Cast)) or ex.find(
        out.value, tirx.FloatImm
    ):
        return kernel
    value = analyzer.simplify(out.value)
    # A concatenation leaves a branch, and both of its sides may come to the same.
    for condition, *_ in filter(None, map(ex.branch_parts, ex.find(value, (tirx.Select, ir.Call)))):
        sides = []
        for holds in (condition, ex.negated(condition)):
            with analyzer.constraint_scope(holds):
                sides.append(analyzer.simplify(value))
        if ex.same(*sides):
            value = sides[0]
            break
    return replace(kernel, outputs=(replace(out, value=value),))
