"""MLC-LLM's block-scaled fp8 product is a call into Triton, which our kernel can answer."""

import tvm
from tvm import relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from tirsched._relax.calls import emit
from tirsched.schedules.core.expr import find, static
from tirsched.schedules.core.targets import gpu_for
from tirsched.tir_kernels._products.low_precision import gemm_fp8_operator
from tirsched.tir_kernels._products.quantize import FP8_BLOCK

_PRODUCT = "mlc.triton.w8a8_block_fp8_matmul"


def replace_triton_products(target: tvm.target.Target) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        if target.kind.name == "cuda" and not getattr(gpu_for(target), "hopper", False):
            return mod
        replacer = _Replacer(mod)
        for name, func in mod.functions_items():
            if any(one.global_symbol == _PRODUCT for one in find(func, relax.ExternFunc)):
                replacer.builder_.update_func(name, replacer.visit_expr(func))
        return replacer.builder_.get()

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.replace_triton_products")


@mutator
class _Replacer(PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not call.args or getattr(call.args[0], "global_symbol", "") != _PRODUCT:
            return call
        x, w, x_scales, w_scales, _, _, *blocks = call.args[1].fields
        if [*map(static, blocks[:2])] != [FP8_BLOCK] * 2 or call.ty.dtype != "bfloat16":
            return call
        return emit(self.builder_, gemm_fp8_operator, x, x_scales, w, w_scales)[0]
