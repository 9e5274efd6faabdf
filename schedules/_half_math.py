"""Rewrites 16-bit arithmetic into forms that cost a kernel less."""

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules import _expr as ex
from tirsched.tir_kernels._arguments import HALF_DTYPES

_FUNCTIONS = ("erf", "exp", "exp2", "log", "log1p", "rsqrt", "sigmoid", "sqrt", "tanh")


def in_float32(result: Expr) -> Expr:
    """Functions and quotients are worked out in float32 and then rounded, as PyTorch does.

    CUDA's 16-bit forms take over twice the instructions, and spill the sums.
    """

    def widened(node: Expr) -> Expr:
        dtype = ex.dtype_of(node)
        if dtype not in HALF_DTYPES:
            return node
        if isinstance(node, tirx.Div):
            return ex.cast(dtype, ex.cast("float32", node.a) / ex.cast("float32", node.b))
        name = node.op.name.rpartition(".")[2]
        if name not in _FUNCTIONS:
            return node
        return ex.cast(dtype, getattr(tirx, name)(ex.cast("float32", node.args[0])))

    return tvm_ffi.structural_map(result, [(tirx.Div, widened), (ir.Call, widened)])


def with_roundings_named(result: Expr, total: Var) -> tuple[Expr, dict[str, Var]]:
    """With a variable wherever `result` goes on working with `total` rounded to 16 bits."""
    rounded: dict[str, Var] = {}

    def name(cast: tirx.Cast) -> Expr:
        dtype = ex.dtype_of(cast)
        if cast.same_as(result) or not cast.value.same_as(total) or dtype not in HALF_DTYPES:
            return cast
        return rounded.setdefault(dtype, Var("rounded", dtype))

    return tvm_ffi.structural_map(result, (tirx.Cast, name)), rounded
