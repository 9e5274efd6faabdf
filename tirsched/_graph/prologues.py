"""The norm of a single row goes into the prologue of the GEMV that uses it."""

from tirsched._graph.graph import Graph
from tirsched._graph.kernel import Kernel, size_in_bytes
from tirsched._graph.products import is_read_in_place
from tirsched.schedules.analysis.product.match import match_product

# Every CTA repeats the norm. With more weights, that costs more than the launch that it saves.
_MOST_WEIGHT_BYTES = 2**28


def fuse_norms(graph: Graph) -> None:
    for node in (one for one in graph.nodes if one.kernel.is_product):
        if sum(map(size_in_bytes, node.kernel.inputs)) > _MOST_WEIGHT_BYTES:
            continue
        for norm in node.producers:
            alone = norm.users == [node] and not norm.escapes
            if alone and _reduces_one_row(norm.kernel):
                fused = graph.fused([node], [norm])
                if fused and graph.once(_has_prologue, fused.kernel):
                    graph.replace(fused)
                    break


def _reduces_one_row(kernel: Kernel) -> bool:
    return bool(kernel.reductions) and not any(step.moving for step in kernel.reductions)


def _has_prologue(kernel: Kernel) -> bool:
    return bool(match_product(kernel.func).folds) and is_read_in_place(kernel)
