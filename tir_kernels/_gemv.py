"""Matrix-vector products: dense, int4, and their mixture-of-experts forms."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import te, tirx

from tirsched.tir_kernels._arguments import (
    HALF_DTYPES,
    length,
    one_of,
    placeholder,
    require_allocatable,
    rounded,
    size,
)
from tirsched.tir_kernels._quantize import Q4_ZERO, check_q4_group

MAX_ROWS = 8


class _Weights(NamedTuple):
    tensors: list[te.Tensor]
    at: Callable[..., tirx.Expr]  # (*leading, n, k) to the weight's value


def gemv(
    *, n: int, k: int, m: int | None = 1, dtype: str = "float16", layout: str = "nk"
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k], out[m,n])`, or `w[k,n]` with `layout="kn"`.

    `m` is 1 to 8, or `None` for a symbolic count.
    """
    one_of("layout", layout, ("nk", "kn"))
    return _product(_dense([], n, k, dtype, layout), length("m", m, MAX_ROWS), n, k, dtype)


def gemv_q4(
    *, n: int, k: int, m: int | None = 1, group: int = 32, dtype: str = "float16"
) -> tirx.PrimFunc:
    """`(x[m,k], words[n,k/8], scales[n,k/group], out[m,n])` in MLC-LLM's q4f16_1 layout.

    `m` may be any count, so that one copy of the weights also serves prefill.
    """
    return _product(_q4([], n, k, group, dtype), length("m", m), n, k, dtype)


def moe_gemv(
    *, experts: int, top_k: int, n: int, k: int, x_rows: int = 1, dtype: str = "float16"
) -> tirx.PrimFunc:
    """`(x[x_rows,k], w[experts,n,k], ids[1,top_k], out[top_k,n])`; `x_rows` is 1 or `top_k`.

    An id outside `[0, experts)` gives a row of zeros.
    """
    weights = _dense([size("experts", experts)], n, k, dtype, "nk")
    return _expert_product(weights, experts, top_k, x_rows, n, k, dtype)


def moe_gemv_q4(
    *,
    experts: int,
    top_k: int,
    n: int,
    k: int,
    x_rows: int = 1,
    group: int = 32,
    dtype: str = "float16",
) -> tirx.PrimFunc:
    """`moe_gemv` with `words[experts,n,k/8], scales[experts,n,k/group]` in place of `w`."""
    weights = _q4([size("experts", experts)], n, k, group, dtype)
    return _expert_product(weights, experts, top_k, x_rows, n, k, dtype)


def _dense(leading: list[tirx.Expr], n: int, k: int, dtype: str, layout: str) -> _Weights:
    one_of("dtype", dtype, HALF_DTYPES)
    if layout == "kn":
        w = placeholder((size("k", k), size("n", n)), dtype, "w")
        return _Weights([w], lambda row, column: w(column, row))
    w = placeholder((*leading, size("n", n), size("k", k)), dtype, "w")
    return _Weights([w], w)


def _q4(leading: list[tirx.Expr], n: int, k: int, group: int, dtype: str) -> _Weights:
    one_of("dtype", dtype, HALF_DTYPES)
    rows, columns = size("n", n), size("k", k)
    check_q4_group(k, group)
    words = placeholder((*leading, rows, columns // 8), "uint32", "words")
    scales = placeholder((*leading, rows, columns // group), dtype, "scales")

    def at(*index: tirx.Expr) -> tirx.Expr:
        *row, column = index
        shifted = words(*row, column // 8) >> (column % 8 * 4).astype("uint32")
        level = (shifted & tirx.const(15, "uint32")).astype(dtype)
        return (level - tirx.const(Q4_ZERO, dtype)) * scales(*row, column // group)

    return _Weights([words, scales], at)


def _product(weights: _Weights, rows: tirx.Expr, n: int, k: int, dtype: str) -> tirx.PrimFunc:
    x = placeholder((rows, size("k", k)), dtype, "x")
    r = te.reduce_axis((0, size("k", k)), "k")
    total = te.compute(
        (rows, size("n", n)),
        lambda i, j: te.sum(x(i, r).astype("float32") * weights.at(j, r).astype("float32"), r),
        name="sum",
    )
    return te.create_prim_func([x, *weights.tensors, rounded(total, dtype)])


def _expert_product(
    weights: _Weights, experts: int, top_k: int, x_rows: int, n: int, k: int, dtype: str
) -> tirx.PrimFunc:
    shape = (size("top_k", top_k), size("n", n))
    require_allocatable("out", shape)
    one_of("x_rows", x_rows, (1, top_k))
    x = placeholder((size("x_rows", x_rows), size("k", k)), dtype, "x")
    ids = placeholder((size("rows", 1), shape[0]), "int32", "ids")
    r = te.reduce_axis((0, size("k", k)), "k")

    def term(e: tirx.Var, j: tirx.Var) -> tirx.Expr:
        expert = tirx.min(tirx.max(ids(0, e), 0), experts - 1).astype("int64")
        value = x(e if x_rows > 1 else 0, r)
        return te.sum(value.astype("float32") * weights.at(expert, j, r).astype("float32"), r)

    def result(e: tirx.Var, j: tirx.Var) -> tirx.Expr:
        exists = tirx.all(ids(0, e) >= 0, ids(0, e) < experts)
        return tirx.Select(exists, total(e, j).astype(dtype), tirx.const(0, dtype))

    total = te.compute(shape, term, name="sum")
    return te.create_prim_func([x, *weights.tensors, ids, te.compute(shape, result, name="out")])
