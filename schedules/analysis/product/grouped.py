"""Grouped products. Which rows a group takes is data, so they are known by their label."""

from tvm import tirx
from tvm.tirx import Buffer

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.labels import verified_label
from tirsched.tir_kernels._products.gemm import GROUPED_GEMM
from tirsched.tir_kernels._products.low_precision import GROUPED_GEMM_FP8
from tirsched.tir_kernels._products.quantize import FP8_BLOCK


def match_grouped(func: tirx.PrimFunc) -> tuple[Product, Buffer] | None:
    """Every row times every group's weights, and the counts that pick a part of that."""
    label = verified_label(func, GROUPED_GEMM, GROUPED_GEMM_FP8)
    if label is None:
        return None
    *inputs, counts, out = func.params
    rows, weights = inputs[0], inputs[len(inputs) // 2]
    g, i, j, k = map(index_var, "gijk")
    x, w = rows[i, k], weights[(g, k, j) if label.arguments.get("layout") == "kn" else (g, j, k)]
    result = total = tirx.Var("total", "float32")
    if scales := label.arguments.get("scales"):
        x, w, (x_scales, w_scales) = ex.cast("float32", x), ex.cast("float32", w), inputs[1::2]
        if scales == "row":
            result = total * x_scales[i] * w_scales[g, j]
        else:
            x, w = x * x_scales[i, k // FP8_BLOCK], w * w_scales[g, j // FP8_BLOCK, k // FP8_BLOCK]
    extents = {g: counts.shape[0], i: out.shape[0], j: out.shape[1], k: rows.shape[1]}
    batch, down, across, depth = (Axes({axis: extent}) for axis, extent in extents.items())
    rounded = ex.cast(str(out.dtype), result)
    return Product(
        batch, down, across, depth, total, rounded, out, (i, j), x, w, (*func.params,)
    ), counts
