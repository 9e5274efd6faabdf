"""Makes passes of plain functions."""

from collections.abc import Callable

import tvm
from tvm import relax, tirx

Rewrite = Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]


def rewrite_calls(rewrite: Rewrite, name: str) -> tvm.transform.Pass:
    """Replaces each call of a Relax function for which `rewrite` returns something."""

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.visit_expr_post_order(call)
            rewritten = rewrite(self.builder_, call)
            return call if rewritten is None else rewritten

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        mutator = Mutator(mod)
        for symbol, func in mod.functions_items():
            if isinstance(func, relax.Function):
                changed = relax.analysis.remove_all_unused(mutator.visit_expr(func))
                mutator.builder_.update_func(symbol, changed)
        return mutator.builder_.get()

    return tvm.transform.module_pass(run, opt_level=0, name=name)


def rewrite_kernels(
    rewrite: Callable[[tirx.PrimFunc], tirx.PrimFunc], name: str
) -> tvm.transform.Pass:
    return tirx.transform.prim_func_pass(lambda func, *_: rewrite(func), opt_level=0, name=name)
