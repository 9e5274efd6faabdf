"""Marks the products that follow the paged cache's attention.

Memory is nearly idle while one token attends, so such a GEMV prefetches more of its weights.
"""

import tvm
from tvm import ir, relax, tirx
from tvm.relax.analysis import has_reshape_pattern

from tirsched.schedules.analysis.product.description import AFTER_PAUSE

_ATTENTION = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"


def mark_pauses() -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        follows: dict[ir.GlobalVar, bool] = {}  # at all of its calls
        for func in mod.functions.values():
            if isinstance(func, relax.Function):
                _note_calls(mod, func, follows)
        mod = mod.clone()
        for name in (name for name, always in follows.items() if always):
            mod[name] = mod[name].with_attr(AFTER_PAUSE, True)
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.mark_pauses")


def _note_calls(mod: tvm.IRModule, func: relax.Function, follows: dict[ir.GlobalVar, bool]) -> None:
    attended = set[relax.Expr]()
    for binding in (binding for block in func.body.blocks for binding in block.bindings):
        first, *rest = getattr(binding.value, "args", None) or [binding.value]
        inputs = getattr(rest[0], "fields", ()) if rest else ()
        reads = not attended.isdisjoint(inputs)
        if isinstance(first, ir.GlobalVar) and isinstance(mod[first], tirx.PrimFunc):
            if reads and has_reshape_pattern(mod[first]):
                attended.add(binding.var)
            else:
                follows[first] = reads and follows.get(first, True)
        elif first in attended or getattr(first, "global_symbol", "") == _ATTENTION:
            attended.add(binding.var)
