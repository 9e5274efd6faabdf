"""Matrix products in fp8, and with int4 weights."""

from collections.abc import Callable

from tvm import te, tirx

from tirsched.tir_kernels._arguments import (
    HALF_DTYPES,
    identified,
    length,
    multiple,
    one_of,
    placeholder,
    rounded,
    size,
)
from tirsched.tir_kernels._gemm import Groups
from tirsched.tir_kernels._indexing import f32
from tirsched.tir_kernels._quantize import FP8, FP8_BLOCK, INT4_GROUPS


def gemm_fp8(*, m: int | None, n: int, k: int, scales: str = "block") -> tirx.PrimFunc:
    """`(x[m,k], x_scales[m,k/128], w[n,k], w_scales[n/128,k/128], out[m,n])`, e4m3 to bfloat16.

    With `scales="row"` they are `x_scales[m]` and `w_scales[n]`. Scales are float32.
    """
    arguments = dict(locals())
    tensors, term = _fp8_operands(length("m", m), [], n, k, scales)
    r = te.reduce_axis((0, size("k", k)), "k")
    total = te.compute(
        (tensors[0].shape[0], size("n", n)), lambda i, j: te.sum(term(i, j, r), r), name="sum"
    )
    return identified(
        te.create_prim_func([*tensors, rounded(total, "bfloat16")]), "gemm_fp8", arguments
    )


def grouped_gemm_fp8(
    *, groups: int, m: int | None, n: int, k: int, scales: str = "block"
) -> tirx.PrimFunc:
    """`gemm_fp8` with a leading `groups` on `w` and its scales, and `grouped_gemm`'s `counts`."""
    arguments, dealt = dict(locals()), Groups(groups, m)
    tensors, term = _fp8_operands(dealt.rows, [dealt.count], n, k, scales)
    total = dealt.sums(n, k, lambda g, i, j, r: term(i, j, r, g))
    func = te.create_prim_func([*tensors, dealt.counts, rounded(total, "bfloat16")])
    return identified(func, "grouped_gemm_fp8", arguments)


def _fp8_operands(
    rows: tirx.Expr, leading: list[tirx.Expr], n: int, k: int, scales: str
) -> tuple[list[te.Tensor], Callable[..., tirx.Expr]]:
    """The four inputs, and the sum's term at `(i, j, k, *leading)`."""
    one_of("scales", scales, ("block", "row"))
    multiple("k", k, 16)
    columns, depth, by_block = size("n", n), size("k", k), scales == "block"
    across, along = ((extent + FP8_BLOCK - 1) // FP8_BLOCK for extent in (columns, depth))
    x, w = (
        placeholder((rows, depth), FP8, "x"),
        placeholder((*leading, columns, depth), FP8, "w"),
    )
    x_scales = placeholder((rows, along) if by_block else (rows,), "float32", "x_scales")
    w_shape = (across, along) if by_block else (columns,)
    w_scales = placeholder((*leading, *w_shape), "float32", "w_scales")

    def term(i: tirx.Expr, j: tirx.Expr, r: tirx.Expr, *g: tirx.Expr) -> tirx.Expr:
        own = (
            (x_scales(i, r // FP8_BLOCK), w_scales(*g, j // FP8_BLOCK, r // FP8_BLOCK))
            if by_block
            else (x_scales(i), w_scales(*g, j))
        )
        return f32(x(i, r)) * own[0] * (f32(w(*g, j, r)) * own[1])

    return [x, x_scales, w, w_scales], term


def gemm_int4(
    *,
    m: int | None,
    n: int,
    k: int,
    group: int = 128,
    batch: int | None = 1,
    dtype: str = "float16",
    scale_dtype: str | None = None,
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k/2], scale[k/group,n], zero[k/group,n], out[m,n])` in FBGEMM's format.

    `w` is int8, with the signed `q` of even `k` in each low nibble; a weight is `q * scale + zero`.
    For `dtype="float8_e4m3fn"`, float32 `x_scales[m]` follow x and the output is bfloat16. With a
    `batch` other than 1 each tensor has that leading dimension.
    """
    arguments = dict(locals())
    one_of("dtype", dtype, (*HALF_DTYPES, FP8))
    one_of("scale_dtype", scale_dtype, (None, *HALF_DTYPES, "float32"))
    one_of("group", group, [g for g in INT4_GROUPS if dtype != FP8 or g >= FP8_BLOCK])
    multiple("k", k, group, "group")
    leading = [] if batch == 1 else [length("batch", batch)]
    rows, columns, depth = length("m", m), size("n", n), size("k", k)
    out_dtype = "bfloat16" if dtype == FP8 else dtype
    x = placeholder((*leading, rows, depth), dtype, "x")
    x_scales = [placeholder((*leading, rows), "float32", "x_scales")] if dtype == FP8 else []
    w = placeholder((*leading, columns, depth // 2), "int8", "w")
    scale, zero = (
        placeholder((*leading, depth // group, columns), scale_dtype or out_dtype, name)
        for name in ("scale", "zero")
    )
    r = te.reduce_axis((0, depth), "k")

    def term(*index: tirx.Var) -> tirx.Expr:
        *b, i, j = index
        nibble = w(*b, j, r // 2).astype("int32") >> (r % 2 * 4).astype("int32") & 15
        weight = f32((nibble ^ 8) - 8) * f32(scale(*b, r // group, j)) + f32(
            zero(*b, r // group, j)
        )
        value = f32(x(*b, i, r)) * x_scales[0](*b, i) if x_scales else f32(x(*b, i, r))
        return te.sum(value * weight, r)

    out = rounded(te.compute((*leading, rows, columns), term, name="sum"), out_dtype)
    return identified(
        te.create_prim_func([x, *x_scales, w, scale, zero, out]), "gemm_int4", arguments
    )
