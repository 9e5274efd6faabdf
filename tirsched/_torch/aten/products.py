"""Matrix products, convolutions and attention. Each sums in float32, and rounds once."""

import math
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm.ir import Op
from tvm.relax import op
from tvm.tirx import Expr

from tirsched._relax.attention import attend
from tirsched._relax.calls import emit
from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, converts, shape_of, type_of
from tirsched._torch.aten.pointwise import pointwise
from tirsched.tir_kernels._operator import OPERATORS
from tirsched.tir_kernels._options import HALF_DTYPES

_SWAP_HEADS = [0, 2, 1, 3]


def _sums(call: Call, x: relax.Expr, w: relax.Expr) -> relax.Expr:
    wide = el.working_type(call.dtype)
    if el.is_empty(shape_of(x)):
        return call.compute(lambda _: el.constant(0, wide))
    return call.emit(op.matmul(x, w, out_dtype=wide))


def _finished(call: Call, sums: relax.Expr, bias: Any, beta: Any = 1, alpha: Any = 1) -> relax.Expr:
    """A `beta` of 0 drops the bias, even if that is NaN."""
    wide = el.working_type(call.dtype)
    if bias is None or beta == 0:
        return pointwise(call, lambda total, a: total * a, [sums, alpha], wide)
    return pointwise(
        call, lambda total, c, a, b: total * a + c * b, [sums, bias, alpha, beta], wide
    )


@converts("mm bmm")
def _product(call: Call, x: relax.Expr, w: relax.Expr) -> relax.Expr:
    return call.cast(_sums(call, x, w), call.dtype)


@converts("addmm")
def _addmm(call: Call, bias: Any, x: relax.Expr, w: relax.Expr, *factors: Any) -> relax.Expr:
    return _finished(call, _sums(call, x, w), bias, *factors)


@converts("linear")
def _linear(call: Call, x: relax.Expr, w: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    columns = call.emit(op.permute_dims(w, [1, 0])) if w.ty.ndim == 2 else w
    return _finished(call, _sums(call, x, columns), bias)


@converts("_grouped_mm grouped_mm_fallback")  # the second is transformers' own
def _grouped(call: Call, x: relax.Expr, w: relax.Expr, ends: Any, *rest: Any) -> relax.Expr:
    if (x.ty.ndim, w.ty.ndim) != (2, 3) or any(one is not None for one in rest):
        raise ValueError("it must multiply runs of rows by matrices, with no bias or out_dtype")
    groups, depth, _ = shape_of(w)
    if call.dtype in HALF_DTYPES and all(isinstance(n, tirx.IntImm) for n in shape_of(w)):

        def count(at: el.Index, ends: te.Tensor) -> Expr:
            before = tirx.if_then_else(at[0] > 0, ends(at[0] - 1), el.constant(0, str(ends.dtype)))
            return el.cast(ends(*at) - before, "int32")

        counts, stored = call.compute(count, ends, shape=[groups]), _before(call, w, [0, 2, 1])
        weights, layout = (w, "kn") if stored is None else (stored, "nk")
        return emit(call.builder, OPERATORS["grouped_gemm"], x, weights, counts, layout=layout)[0]

    def group(at: el.Index, ends: te.Tensor) -> Expr:
        each = te.reduce_axis((el.i64(0), groups), "g")
        return te.sum(el.cast(el.i64(ends(each.var)) <= at[0], "int64"), [each])

    def element(at: el.Index, x: te.Tensor, w: te.Tensor, of_row: te.Tensor) -> Expr:
        k, own, wide = (
            te.reduce_axis((el.i64(0), depth), "k"),
            of_row(at[0]),
            el.working_type(call.dtype),
        )
        term = el.cast(x(at[0], k.var), wide) * el.cast(w(own, k.var, at[1]), wide)
        return te.sum(tirx.if_then_else(own < groups, term, el.constant(0, wide)), [k])

    of_row = call.compute(group, ends, shape=call.shape[:1])
    return call.cast(call.compute(element, x, w, of_row), call.dtype)


@converts("convolution")
def _convolution(call: Call, x: relax.Expr, w: relax.Expr, bias: Any, *options: Any) -> relax.Expr:
    *lists, transposed, _, groups = options
    rank, wide = x.ty.ndim - 2, el.working_type(call.dtype)
    strides, padding, dilation = ([*values] * (rank // len(values)) for values in lists)
    if transposed:
        sums = _transposed_convolution(call, x, w, strides, padding, dilation, groups)
    else:
        convolve = getattr(op.nn, f"conv{rank}d")
        sums = call.emit(convolve(x, w, strides, padding, dilation, groups, out_dtype=wide))
    by_channel = bias is not None and call.reshape(bias, [*shape_of(bias), *[1] * rank])
    return _finished(call, sums, None if bias is None else by_channel)


def _transposed_convolution(call: Call, x: relax.Expr, w: relax.Expr, *options: Any) -> relax.Expr:
    """TVM's own lacks groups and dilation."""
    *lists, groups = options
    wide = el.working_type(call.dtype)

    def element(at: el.Index, x: te.Tensor, w: te.Tensor) -> Expr:
        b, out, *places = at
        sizes = (w.shape[0] // groups, *list(w.shape)[2:])
        channel, *taps = (te.reduce_axis((el.i64(0), size), "k") for size in sizes)
        source, hits = [], []
        for place, tap, size, stride, pad, gap in zip(
            places, taps, list(x.shape)[2:], *lists, strict=True
        ):
            spread = place + pad - tap.var * gap
            source.append(spread // stride)
            hits += [spread >= 0, spread % stride < 1, source[-1] < size]
        row = out // w.shape[1] * sizes[0] + channel.var
        weight = el.cast(w(row, out % w.shape[1], *(tap.var for tap in taps)), wide)
        term = el.cast(x(b, row, *source), wide) * weight
        return te.sum(
            tirx.if_then_else(tirx.all(*hits), term, el.constant(0, wide)), [channel, *taps]
        )

    return call.compute(element, x, w)


@converts("scaled_dot_product_attention")
def _attention(call: Call, q: relax.Expr, k: relax.Expr, v: relax.Expr, *rest: Any) -> relax.Expr:
    mask, dropout, causal, scale, _ = rest
    if dropout:
        raise ValueError("it must have no dropout")
    if el.is_empty(shape_of(v)):
        return call.full(0)
    *batch, heads = [el.i64(1), *call.shape[:-2]]

    def four_axes(tensor: relax.Expr, least: list[Expr]) -> relax.Expr:
        """With one batch axis, and broadcast to the leading sizes `least`."""
        given = [el.i64(1)] * (len(batch) + 3 - tensor.ty.ndim) + shape_of(tensor)
        whole = [*least, *given[len(least) :]]
        if not all(map(tvm.sym.Analyzer().can_prove_equal, given, whole)):
            tensor = call.compute(lambda at, x: el.broadcast(x, at), tensor, shape=whole)
        return call.reshape(tensor, [math.prod(whole[:-3]), *whole[-3:]])

    tensors = four_axes(q, [*batch, heads]), four_axes(k, batch), four_axes(v, batch)
    options = {"causal": causal, "align": "top_left", "scale": scale}
    if mask is not None:
        shared = all(map(el.is_one, shape_of(mask)[:-3]))
        kind = "mask" if type_of(mask) == "bool" else "bias"
        options[kind] = four_axes(mask, [] if shared else batch)
    out = attend(call.builder, *(_heads_swapped(call, tensor) for tensor in tensors), **options)
    return call.reshape(call.emit(op.permute_dims(out, _SWAP_HEADS)))


def _heads_swapped(call: Call, tensor: relax.Expr) -> relax.Expr:
    """Models swap the axes for PyTorch's sake, and our kernel takes them as they were."""
    before = _before(call, tensor, _SWAP_HEADS)
    return call.emit(op.permute_dims(tensor, _SWAP_HEADS)) if before is None else before


def _before(call: Call, tensor: relax.Expr, axes: list[int]) -> relax.Expr | None:
    """What it was made from, if that was by this permutation."""
    made: Any = isinstance(tensor, relax.Var) and call.builder.lookup_binding(tensor)
    permuted = isinstance(made, relax.Call) and made.op == Op.get("relax.permute_dims")
    return made.args[0] if permuted and list(map(int, made.attrs.axes or ())) == axes else None
