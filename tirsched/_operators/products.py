"""GEMV and GEMM, in every format."""

from typing import Any

from tirsched._operators.request import Request, Tensor, is_one, shape_of
from tirsched.tir_kernels._gemv import MAX_ROWS
from tirsched.tir_kernels._quantize import FP8


def gemv(x: Tensor, w: Tensor, *, layout: str = "nk") -> Request:
    """`x[m,k]` times `w[n,k]`, or `w[k,n]` with `layout="kn"`."""
    n = shape_of("w", w, 2)[layout == "kn"]
    return _few_rows("gemv", x, {"w": w}, n=n, layout=layout)


def gemv_q4(x: Tensor, words: Tensor, scales: Tensor) -> Request:
    """`x[m,k]` times q4f16_1 weights, `words[n,k/8]` and `scales[n,k/group]`, for any `m`."""
    n, group = shape_of("words", words, 2)[0], _group(x, shape_of("scales", scales, 2)[-1])
    return _few_rows("gemv_q4", x, {"words": words, "scales": scales}, n=n, group=group)


def moe_gemv(x: Tensor, w: Tensor, ids: Tensor) -> Request:
    """`x[1|top_k,k]` times the experts `ids[1,top_k]` of `w[experts,n,k]`."""
    return _experts("moe_gemv", x, {"w": w}, ids)


def moe_gemv_q4(x: Tensor, words: Tensor, scales: Tensor, ids: Tensor) -> Request:
    """`moe_gemv` with `words[experts,n,k/8]` and `scales[experts,n,k/group]`."""
    group = _group(x, shape_of("scales", scales, 3)[-1])
    return _experts("moe_gemv_q4", x, {"words": words, "scales": scales}, ids, group=group)


def gemm(x: Tensor, w: Tensor, *, layout: str = "nk") -> Request:
    """`x[batch?,m,k]` times `w[batch?,n,k]`, or `w[batch?,k,n]` with `layout="kn"`."""
    n = shape_of("w", w, 2, 3)[-1 if layout == "kn" else -2]
    return _many_rows("gemm", x, {"w": w}, x.dtype, n=n, dtype=x.dtype, layout=layout)


def grouped_gemm(x: Tensor, w: Tensor, counts: Tensor, *, layout: str = "nk") -> Request:
    """The next `counts[g]` rows of `x[rows,k]` times `w[g]`, for each `g` in turn."""
    n = shape_of("w", w, 3)[-1 if layout == "kn" else -2]
    return _grouped("grouped_gemm", x, {"w": w}, counts, x.dtype, n=n, dtype=x.dtype, layout=layout)


def gemm_fp8(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Request:
    """e4m3 `x[m,k]` times `w[n,k]`, with block scales or with one for each row."""
    shape_of("x", x, 2)
    others = {"x_scales": x_scales, "w": w, "w_scales": w_scales}
    n = shape_of("w", w, 2)[0]
    return _many_rows("gemm_fp8", x, others, "bfloat16", n=n, scales=_scaling(x_scales))


def grouped_gemm_fp8(
    x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, counts: Tensor
) -> Request:
    """`gemm_fp8` with the groups of `grouped_gemm`."""
    others = {"x_scales": x_scales, "w": w, "w_scales": w_scales}
    arguments = {"n": shape_of("w", w, 3)[1], "scales": _scaling(x_scales)}
    return _grouped("grouped_gemm_fp8", x, others, counts, "bfloat16", **arguments)


def gemm_int4(
    x: Tensor, w: Tensor, scale: Tensor, zero: Tensor, x_scales: Tensor | None = None
) -> Request:
    """`x[batch?,m,k]` times FBGEMM's int4 weights. An e4m3 `x` comes with `x_scales[batch?,m]`."""
    if (x.dtype == FP8) != (x_scales is not None):
        raise ValueError(f"x_scales must be given if x is {FP8}, and only then")
    groups, n = shape_of("scale", scale, 2, 3)[-2:]
    others = {"x_scales": x_scales, "w": w, "scale": scale, "zero": zero}
    arguments = {"n": n, "group": _group(x, groups), "dtype": x.dtype, "scale_dtype": scale.dtype}
    return _many_rows("gemm_int4", x, others, "bfloat16" if x_scales else x.dtype, **arguments)


def _group(x: Tensor, groups: Any) -> Any:
    return shape_of("x", x, 2, 3)[-1] // groups if groups else 0


def _scaling(x_scales: Tensor) -> str:
    return "row" if len(shape_of("x_scales", x_scales, 1, 2)) == 1 else "block"


def _few_rows(kernel: str, x: Tensor, weights: dict[str, Any], **arguments: Any) -> Request:
    m, k = shape_of("x", x, 2)
    lengths = {"m": m if isinstance(m, int) and m <= MAX_ROWS else None}
    out = Tensor((m, arguments["n"]), x.dtype)
    arguments |= {"k": k, "dtype": x.dtype}
    return Request(kernel, arguments, lengths, {"x": x, **weights}, [out])


def _experts(
    kernel: str, x: Tensor, weights: dict[str, Any], ids: Tensor, **arguments: Any
) -> Request:
    (x_rows, k), top_k = shape_of("x", x, 2), shape_of("ids", ids, 2)[1]
    name, first = next(iter(weights.items()))
    experts, n, _ = shape_of(name, first, 3)
    arguments |= dict(experts=experts, top_k=top_k, n=n, k=k, x_rows=x_rows, dtype=x.dtype)
    inputs = {"x": x, **weights, "ids": ids}
    return Request(kernel, arguments, {}, inputs, [Tensor((top_k, n), x.dtype)])


def _many_rows(
    kernel: str, x: Tensor, others: dict[str, Any], out_dtype: str, **arguments: Any
) -> Request:
    *batch, m, k = shape_of("x", x, 2, 3)
    # To the kernels, a batch of 1 means no such axis.
    lengths = {"m": m} | ({"batch": None if is_one(batch[0]) else batch[0]} if batch else {})
    out = Tensor((*batch, m, arguments["n"]), out_dtype)
    return Request(kernel, arguments | {"k": k}, lengths, {"x": x, **others}, [out])


def _grouped(
    kernel: str, x: Tensor, others: dict[str, Any], counts: Tensor, out_dtype: str, **arguments: Any
) -> Request:
    rows, k = shape_of("x", x, 2)
    arguments |= {"groups": others["w"].shape[0], "m": None, "k": k}
    inputs = {"x": x, **others, "counts": counts}
    return Request(kernel, arguments, {}, inputs, [Tensor((rows, arguments["n"]), out_dtype)])
