"""Recognises the products of `tir_kernels` that no single sum of 16-bit products describes."""

from typing import Any

from tvm import tirx

from tirsched.schedules import _expr as ex
from tirsched.schedules._blocks import index_var
from tirsched.schedules._gemm.problem import BlockScales, Gemm, Int4
from tirsched.schedules._identify import arguments_of
from tirsched.schedules._product.description import Axes, Product
from tirsched.tir_kernels import gemm_fp8, gemm_int4, grouped_gemm, grouped_gemm_fp8
from tirsched.tir_kernels._quantize import FP8_BLOCK


def match_identified(func: tirx.PrimFunc) -> Gemm | None:
    for kernel in (grouped_gemm, gemm_fp8, grouped_gemm_fp8, gemm_int4):
        if arguments := arguments_of(func, kernel):
            return (_int4 if kernel is gemm_int4 else _rows_by_weights)(func, arguments)
    return None


def _rows_by_weights(func: tirx.PrimFunc, arguments: dict[str, Any]) -> Gemm:
    """If grouped, every row times every group's weights, of which the counts pick a part."""
    *inputs, out = func.params
    counts = inputs.pop() if "groups" in arguments else None
    x, w = inputs[0], inputs[len(inputs) // 2]
    group, i, j, k = map(index_var, "gijk")
    g, total = [] if counts is None else [group], tirx.Var("total", "float32")
    result, scales = total, None
    if arguments.get("scales") == "row":
        result = total * inputs[1][i] * inputs[3][(*g, j)]
    elif arguments.get("scales") == "block":
        block = k // FP8_BLOCK
        scales = BlockScales(inputs[1][i, block], inputs[3][(*g, j // FP8_BLOCK, block)])
    product = Product(
        func,
        batch=Axes(dict.fromkeys(g, w.shape[0])),
        rows=Axes({i: x.shape[0]}),
        columns=Axes({j: out.shape[1]}),
        depth=Axes({k: x.shape[1]}),
        x=x[i, k],
        w=w[(*g, k, j) if arguments.get("layout") == "kn" else (*g, j, k)],
        total=total,
        result=ex.cast(str(out.dtype), result),
        out=out,
        out_index=(i, j),
    )
    return Gemm(product, counts, scales)


def _int4(func: tirx.PrimFunc, arguments: dict[str, Any]) -> Gemm:
    """Transposed: only the left operand can come from registers, where the weights are unpacked."""
    x, *x_scales, w, scale, zero, out = func.params
    batch, i, j, k = map(index_var, "bijk")
    b, total = [] if arguments["batch"] == 1 else [batch], tirx.Var("total", "float32")
    product = Product(
        func,
        batch=Axes(dict.fromkeys(b, x.shape[0])),
        rows=Axes({j: out.shape[-1]}),
        columns=Axes({i: out.shape[-2]}),
        depth=Axes({k: x.shape[-1]}),
        x=w[(*b, j, k // 2)],
        w=x[(*b, i, k)],
        total=total,
        result=ex.cast(str(out.dtype), total * x_scales[0][(*b, i)] if x_scales else total),
        out=out,
        out_index=(*b, i, j),
    )
    place = (*b, k // arguments["group"], j)
    return Gemm(product, int4=Int4(scale[place], zero[place], arguments["group"]))
