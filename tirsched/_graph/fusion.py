"""The pass that fuses a module's legalised operators."""

from collections.abc import Callable, Hashable
from typing import Any

import tvm
from tvm import ir, relax

from tirsched._graph import attention, convolutions, gates, products, prologues, rows, siblings
from tirsched._graph.graph import Graph
from tirsched._graph.reader import Reader
from tirsched._graph.writer import Writer
from tirsched.schedules.core.expr import find


def fuse(for_our_rules: bool) -> tvm.transform.Pass:
    """Without our rules, it only makes functions of the kinds that stock TVM makes too."""

    def steps(graph: Graph) -> bool:
        _fuse(graph, for_our_rules)
        return True

    return _pass(steps, "tirsched.fuse")


def fuse_decoding() -> tvm.transform.Pass:
    """For a module that TVM has fused: its gated activations and single rows' norms join GEMVs."""

    def steps(graph: Graph) -> bool:
        before = graph.nodes
        gates.fuse_gates(graph)
        prologues.fuse_norms(graph)
        return graph.nodes != before

    return _pass(steps, "tirsched.fuse_decoding")


def _pass(steps: Callable[[Graph], bool], name: str) -> tvm.transform.Pass:
    """A block is written anew if `steps` says so."""

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        known: dict[Hashable, Any] = {}

        @relax.expr_functor.mutator
        class Mutator(relax.PyExprMutator):
            def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
                reader = Reader(mod, block, known)
                if not steps(reader.graph):
                    return block
                self.builder_._begin_dataflow_block()
                Writer(self.builder_, reader).write(block)
                return self.builder_._end_block()

        mutator = Mutator(mod)
        for symbol, func in mod.functions_items():
            if isinstance(func, relax.Function) and not {"Primitive", "Codegen"} & {
                *func.attrs.keys()
            }:
                mutator.builder_.update_func(symbol, mutator.visit_expr(func))
        fused = mutator.builder_.get()
        for symbol in _called(mod) - _called(fused):
            if "global_symbol" not in fused[symbol].attrs:
                del fused[symbol]
        return fused

    return tvm.transform.module_pass(run, opt_level=0, name=name)


def _called(mod: tvm.IRModule) -> set[ir.GlobalVar]:
    bodies = [func.body for func in mod.functions.values() if hasattr(func, "body")]
    return {*find(bodies, ir.GlobalVar)}


def _fuse(graph: Graph, for_our_rules: bool) -> None:
    if not for_our_rules:
        products.fuse_products(graph)
        return rows.fuse_rows(graph, folds=False)
    attention.fuse_attention(graph)
    products.fuse_products(graph)
    convolutions.unfold_convolutions(graph)
    gates.fuse_gates(graph)
    siblings.join_products(graph)
    attention.absorb_views(graph)
    rows.fuse_rows(graph, folds=True)
    prologues.fuse_norms(graph)
    rows.fuse_stored_rows(graph)
    siblings.join_norms(graph)
    siblings.join_heads(graph)
    attention.absorb_views(graph)
