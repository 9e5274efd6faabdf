"""Matrix products in fp8, and with int4 weights."""

from collections.abc import Iterator
from typing import Annotated

from tvm import tirx

from tirsched.tir_kernels._indexing import f32
from tirsched.tir_kernels._operator import Request, Tensor, operator, request, shape_of
from tirsched.tir_kernels._options import HALF_DTYPES, Arguments, Choice, Size, one_of
from tirsched.tir_kernels._products.common import (
    GROUP_MEANING,
    Columns,
    GroupedDepth,
    Groups,
    Matrices,
    Rows,
    batch_axis,
    batch_of,
    grouped_rows,
    summed,
    summed_by_group,
)
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK, INT4_GROUPS
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

Fp8Depth = Annotated[int, Size("the length of each sum", unit=16)]
Scales = Annotated[
    str, Choice("DeepGEMM's blocks, or `x_scales[m]` and `w_scales[n]`", ("block", "row"))
]
Group = Annotated[int, Choice(f"{GROUP_MEANING}; at least {FP8_BLOCK} with fp8", INT4_GROUPS)]
Activations = Annotated[
    str, Choice("the type of `x`; fp8 adds `x_scales`, and gives bfloat16", (*HALF_DTYPES, FP8))
]
ScaleType = Annotated[
    str | None,
    Choice("of `scale` and `zero`; by default the output's", (None, *HALF_DTYPES, "float32")),
]


def gemm_fp8(*, m: Rows, n: Columns, k: Fp8Depth, scales: Scales = "block") -> tirx.PrimFunc:
    """`(x[m,k], x_scales[m,k/128], w[n,k], w_scales[n/128,k/128], out[m,n])`, e4m3 to bfloat16.

    With `scales="row"` they are `x_scales[m]` and `w_scales[n]`. Scales are float32.
    """
    return GEMM_FP8.make(**locals())


def grouped_gemm_fp8(
    *, groups: Groups, m: Rows, n: Columns, k: Fp8Depth, scales: Scales = "block"
) -> tirx.PrimFunc:
    """`gemm_fp8` with a leading `groups` on `w` and its scales, and `grouped_gemm`'s `counts`."""
    return GROUPED_GEMM_FP8.make(**locals())


def gemm_int4(
    *,
    m: Rows,
    n: Columns,
    k: GroupedDepth,
    group: Group = 128,
    batch: Matrices = 1,
    dtype: Activations = "float16",
    scale_dtype: ScaleType = None,
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k/2], scale[k/group,n], zero[k/group,n], out[m,n])` in FBGEMM's format.

    `w` is int8, with the signed `q` of even `k` in each low nibble; a weight is `q * scale + zero`.
    For `dtype="float8_e4m3fn"`, float32 `x_scales[m]` follow x and the output is bfloat16. With a
    `batch` other than 1 each tensor has that leading dimension.
    """
    return GEMM_INT4.make(**locals())


def _fp8_parameters(arguments: Arguments) -> Iterator[Parameter]:
    rows, groups = (grouped_rows(arguments), "groups") if "groups" in arguments else ("m", "")
    across, along = "n", ""
    if arguments["scales"] == "block":
        across, along = (f"ceil_div({size},{FP8_BLOCK})" for size in ("n", "k"))
    yield Parameter("x", f"{rows} k", FP8)
    yield Parameter("x_scales", f"{rows} {along}", "float32")
    yield Parameter("w", f"{groups} n k", FP8)
    yield Parameter("w_scales", f"{groups} {across} {along}", "float32")
    if groups:
        yield Parameter("counts", groups, "int32")
    yield Parameter("out", f"{rows} n", "bfloat16")


def _fp8_loops(declared: Declared) -> tirx.PrimFunc:
    x, x_scales, w, w_scales, *counts = (inputs := declared.placeholders()).values()

    def term(*index: tirx.Expr) -> tirx.Expr:
        *g, i, j, k = index
        if declared.arguments["scales"] == "row":
            return f32(x(i, k)) * x_scales(i) * (f32(w(*g, j, k)) * w_scales(*g, j))
        left, right = x_scales(i, k // FP8_BLOCK), w_scales(*g, j // FP8_BLOCK, k // FP8_BLOCK)
        return f32(x(i, k)) * left * (f32(w(*g, j, k)) * right)

    return (summed_by_group if counts else summed)(declared, inputs, term)


def _int4_parameters(arguments: Arguments) -> Iterator[Parameter]:
    batch, fp8 = batch_axis(arguments), arguments["dtype"] == FP8
    out = "bfloat16" if fp8 else "dtype"
    yield Parameter("x", f"{batch} m k")
    if fp8:
        yield Parameter("x_scales", f"{batch} m", "float32")
    yield Parameter("w", f"{batch} n k//2", "int8")
    for name in ("scale", "zero"):
        yield Parameter(name, f"{batch} k//group n", f"scale_dtype|{out}")
    yield Parameter("out", f"{batch} m n", out)


def _int4_loops(declared: Declared) -> tirx.PrimFunc:
    x, *x_scales, w, scale, zero = (inputs := declared.placeholders()).values()

    def term(*index: tirx.Expr) -> tirx.Expr:
        *b, i, j, k = index
        nibble = w(*b, j, k // 2).astype("int32") >> (k % 2 * 4).astype("int32") & 15
        group = (*b, k // declared.extent("group"), j)
        dequantised = f32((nibble ^ 8) - 8) * f32(scale(*group)) + f32(zero(*group))
        value = f32(x(*b, i, k)) * x_scales[0](*b, i) if x_scales else f32(x(*b, i, k))
        return value * dequantised

    return summed(declared, inputs, term)


def _check_int4(arguments: Arguments) -> None:
    if arguments["dtype"] == FP8:  # a step of an fp8 sum takes one scale
        one_of("group", arguments["group"], [group for group in INT4_GROUPS if group >= FP8_BLOCK])


GEMM_FP8 = Spec(gemm_fp8, _fp8_parameters, _fp8_loops)
GROUPED_GEMM_FP8 = Spec(grouped_gemm_fp8, _fp8_parameters, _fp8_loops, labelled=True)
GEMM_INT4 = Spec(gemm_int4, _int4_parameters, _int4_loops, _check_int4)


@operator(GEMM_FP8)
def gemm_fp8_operator(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Request:
    """e4m3 `x[m,k]` times `w[n,k]`, with block scales or with one for each row."""
    return request(GEMM_FP8, locals(), scales=_scaling(x_scales))


@operator(GROUPED_GEMM_FP8)
def grouped_gemm_fp8_operator(
    x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, counts: Tensor
) -> Request:
    """`gemm_fp8` with the groups of `grouped_gemm`."""
    return request(GROUPED_GEMM_FP8, locals(), scales=_scaling(x_scales))


@operator(GEMM_INT4)
def gemm_int4_operator(
    x: Tensor, w: Tensor, scale: Tensor, zero: Tensor, x_scales: Tensor | None = None
) -> Request:
    """`x[batch?,m,k]` times FBGEMM's int4 weights. An e4m3 `x` comes with `x_scales[batch?,m]`."""
    if (x.dtype == FP8) != (x_scales is not None):
        raise ValueError(f"x_scales must be given if x is {FP8}, and only then")
    return request(GEMM_INT4, locals(), dtype=x.dtype, **batch_of(x))


def _scaling(x_scales: Tensor) -> str:
    return "row" if len(shape_of("x_scales", x_scales, 1, 2)) == 1 else "block"
