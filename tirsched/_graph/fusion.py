"""The pass that fuses a module's legalised operators."""

from collections.abc import Hashable
from typing import Any

import tvm
from tvm import relax

from tirsched._graph import attention, convolutions, gates, products, rows, siblings
from tirsched._graph.graph import Graph
from tirsched._graph.reader import Reader
from tirsched._graph.writer import Writer


def fuse(for_our_rules: bool) -> tvm.transform.Pass:
    """Without our rules, it only makes functions of the kinds that stock TVM makes too."""

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        known: dict[Hashable, Any] = {}

        @relax.expr_functor.mutator
        class Mutator(relax.PyExprMutator):
            def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
                reader = Reader(mod, block, known)
                _fuse(reader.graph, for_our_rules)
                self.builder_._begin_dataflow_block()
                Writer(self.builder_, reader).write(block)
                return self.builder_._end_block()

        mutator = Mutator(mod)
        for symbol, func in mod.functions_items():
            if isinstance(func, relax.Function) and not {"Primitive", "Codegen"} & {
                *func.attrs.keys()
            }:
                mutator.builder_.update_func(symbol, mutator.visit_expr(func))
        return mutator.builder_.get()

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.fuse")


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
    rows.fuse_stored_rows(graph)
    siblings.join_heads(graph)
    attention.absorb_views(graph)
