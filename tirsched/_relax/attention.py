"""Relax's attention operators. TVM's own legalisation is wrong for GQA, and lacks the rest."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm.relax import Expr, op

from tirsched._relax.calls import described, emit, kernels_can_run
from tirsched.tir_kernels._attention.meaning import POSITIONS
from tirsched.tir_kernels._attention.operators import attention_operator
from tirsched.tir_kernels._attention.spec import MAX_DIM
from tirsched.tir_kernels._options import HALF_DTYPES, one_of


def legalize_attention() -> dict[str, Callable[[relax.BlockBuilder, relax.Call], Expr]]:
    """For `LegalizeOps`."""
    return {
        "relax.nn.attention": _whole,
        "relax.nn.attention_bias": _whole,
        "relax.nn.attention_var_len": _packed,
    }


def _whole(builder: relax.BlockBuilder, call: relax.Call) -> Expr:
    q, k, v, *bias = call.args
    never_longer = tvm.sym.Analyzer().can_prove(q.ty.shape[1] <= k.ty.shape[1])
    return attend(builder, q, k, v, bias=next(iter(bias), None), **_options(call, never_longer))


def _packed(builder: relax.BlockBuilder, call: relax.Call) -> Expr:
    q, k, v, q_offsets, kv_offsets = list(call.args)[:5]
    options = _options(call, q_offsets.same_as(kv_offsets))
    if not _has_kernel(q, k, v, None, options["scale"]):
        raise ValueError(
            f"attention_var_len needs float16 or bfloat16, heads of at most {MAX_DIM},"
            " a scale above 0, and sm_80 or newer"
        )
    q, k, v = (builder.emit(op.squeeze(tensor, 0)) for tensor in (q, k, v))
    for name, offsets in (("q_offsets", q_offsets), ("kv_offsets", kv_offsets)):
        options[name] = op.astype(offsets, "int32")
    return op.expand_dims(_by_kernel(builder, q, k, v, **options), 0)


def _options(call: relax.Call, never_longer: bool) -> dict[str, Any]:
    """Relax shifts a bottom-right mask by the lengths' distance, whichever is the longer."""
    scale, mask, window = call.attrs.scale, call.attrs.causal_mask, call.attrs.window_size
    one_of("causal_mask", mask, (None, "TopLeft", "BottomRight"))
    bottom_right = "bottom_right" if never_longer or mask is None else "absolute"
    return {
        "causal": mask is not None,
        "align": "top_left" if mask == "TopLeft" else bottom_right,
        "scale": None if scale is None else float(scale),
        "window": None if window is None else int(window),
    }


def attend(builder: relax.BlockBuilder, q: Expr, k: Expr, v: Expr, **options: Any) -> Expr:
    """`options` are those of the attention operator, among mask, bias, causal, scale and window."""
    covered = _has_kernel(q, k, v, options.get("bias"), options.get("scale"))
    return (_by_kernel if covered else _by_products)(builder, q, k, v, **options)


def _has_kernel(q: Expr, k: Expr, v: Expr, bias: Expr | None, scale: float | None) -> bool:
    tensors = [described("attention's input", tensor) for tensor in (q, k, v)]
    dtypes = {str(tensor.ty.dtype) for tensor in (q, k, v, bias) if tensor is not None}
    return (
        kernels_can_run()
        and len(dtypes) == 1
        and dtypes <= set(HALF_DTYPES)
        and all(isinstance(size, int) for tensor in tensors for size in tensor.shape[-2:])
        and all(tensor.shape[-1] <= MAX_DIM for tensor in tensors)
        and tensors[1].shape[-2] == tensors[2].shape[-2]
        and (scale is None or scale > 0)
    )


def _by_kernel(builder: relax.BlockBuilder, *tensors: Expr, **options: Any) -> Expr:
    """Zeros bring each head's size to a multiple of 8."""
    sizes, rank = [int(tensor.ty.shape[-1]) for tensor in tensors], tensors[0].ty.ndim
    padded = [
        op.nn.pad(tensor, [0] * (2 * rank - 1) + [-size % 8]) if size % 8 else tensor
        for tensor, size in zip(tensors, sizes, strict=True)
    ]
    options["scale"] = options.get("scale") or sizes[0] ** -0.5
    (out,) = emit(builder, attention_operator, *padded, **options)
    return op.strided_slice(out, [rank - 1], [0], [sizes[2]]) if sizes[2] % 8 else out


def _by_products(
    builder: relax.BlockBuilder,
    q: Expr,
    k: Expr,
    v: Expr,
    *,
    mask: Expr | None = None,
    bias: Expr | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    scale: float | None = None,
    window: int | None = None,
) -> Expr:
    """With the scores in memory: for float32, and whatever else the kernel does not take."""
    dtype = "float64" if str(q.ty.dtype) == "float64" else "float32"

    def by_head(tensor: Expr, order: list[int]) -> Expr:
        group = tvm.sym.Analyzer().simplify(q.ty.shape[2] // tensor.ty.shape[2])
        repeated = tensor if int(group) == 1 else op.repeat(tensor, int(group), axis=2)
        return op.permute_dims(op.astype(repeated, dtype), order)

    def scaled_and_hidden(products: te.Tensor, dims: te.Tensor) -> te.Tensor:
        gain = tirx.rsqrt(dims.shape[-1].astype(dtype)) if scale is None else scale
        shift = POSITIONS[align if causal else "bottom_right"](
            products.shape[3] - products.shape[2]
        )

        def score(b: tirx.Var, head: tirx.Var, i: tirx.Var, j: tirx.Var) -> tirx.Expr:
            behind = i + shift - j
            seen = [behind >= 0] * causal + ([tirx.abs(behind) < window] if window else [])
            value = products[b, head, i, j] * gain
            return tirx.Select(tirx.all(*seen), value, hidden) if seen else value

        return te.compute(products.shape, score, name="scores")

    hidden, nothing = tirx.const(-math.inf, dtype), relax.const(-math.inf, dtype)
    products = builder.emit(op.matmul(by_head(q, [0, 2, 1, 3]), by_head(k, [0, 2, 3, 1])))
    scores = builder.emit_te(scaled_and_hidden, products, q)
    if bias is not None:
        scores = op.add(scores, op.astype(bias, dtype))
    scores = builder.emit(scores if mask is None else op.where(mask, scores, nothing))
    # A row without keys has a softmax of NaN, and every weight of it is hidden.
    weights = op.where(op.equal(scores, nothing), relax.const(0, dtype), op.nn.softmax(scores))
    out = op.matmul(weights, by_head(v, [0, 2, 1, 3]))
    return op.astype(op.permute_dims(out, [0, 2, 1, 3]), q.ty.dtype)
