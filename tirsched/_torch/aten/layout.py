"""Operators that make a tensor, or move its elements without computing."""

import itertools
import math
from typing import Any

import torch
import tvm_ffi
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, axis_of, converts, shape_of
from tirsched.schedules.core.expr import simplify

converts("alias clone detach lift_fresh_copy")(lambda call, x, *_: x)
converts("_to_copy convert_element_type")(lambda call, x, *_: call.cast(x, call.dtype))
converts("view squeeze.dim squeeze.dims unsqueeze")(lambda call, x, *_: call.reshape(x))
converts("full full_like")(lambda call, size, value, *_: call.full(value))
converts("scalar_tensor")(lambda call, value, *_: call.full(value))
converts("empty.memory_format empty_permuted empty_strided")(lambda call, *_: call.full(0))
converts("permute")(lambda call, x, dims: call.emit(op.permute_dims(x, dims)) if dims else x)
converts("copy")(lambda call, old, new, _: _expand(call, call.cast(new, call.dtype)))


@converts("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any, *_: Any) -> relax.Expr:
    wide = "float64" if el.is_float(call.dtype) else "int64"
    start, step = el.cast(start, wide), el.cast(step, wide)
    return call.compute(lambda at: el.cast(start + el.cast(at[0], wide) * step, call.dtype))


@converts("expand")
def _expand(call: Call, x: relax.Expr, *_: Any) -> relax.Expr:
    same = tvm_ffi.structural_equal(relax.ShapeExpr(call.shape), x.ty.shape)
    return x if same else call.compute(lambda at, x: el.broadcast(x, at), x)


def _position(index: Any, size: Expr) -> Expr:
    """A negative one counts from the end."""
    index = el.i64(index)
    return simplify(tirx.Select(index < 0, tirx.max(index + size, el.i64(0)), index))


def _cut(
    call: Call, x: relax.Expr, axis: int, first: Expr, step: Any, shape: list[Expr]
) -> relax.Expr:
    if tvm_ffi.structural_equal(relax.ShapeExpr(shape), x.ty.shape):
        return x
    return call.compute(
        lambda at, x: x(*el.with_axis(at, axis, first + at[axis] * step)), x, shape=shape
    )


@converts("slice.Tensor")
def _slice(call: Call, x: relax.Expr, dim: int, start: Any, end: Any, step: Any) -> relax.Expr:
    size = shape_of(x)[dim]
    first = _position(0 if start is None else start, size)
    last = size if end is None else tirx.min(_position(end, size), size)
    call.sizes.define(call.results[0].shape[dim], tirx.max(last - first + step - 1, 0) // step)
    return _cut(call, x, axis_of(dim, x), first, step, call.shape)


@converts("split_with_sizes")
def _split(call: Call, x: relax.Expr, sizes: list[Any], dim: int) -> list[relax.Expr]:
    axis, lengths = axis_of(dim, x), [*map(el.i64, sizes)]
    return [
        _cut(call, x, axis, first, 1, [*el.with_axis((*shape_of(x),), axis, length)])
        for first, length in zip(itertools.accumulate([el.i64(0), *lengths]), lengths, strict=False)
    ]


@converts("select.int")
def _select(call: Call, x: relax.Expr, dim: int, index: Any) -> relax.Expr:
    axis, size = axis_of(dim, x), shape_of(x)[dim]
    place = simplify(el.clamped(_position(index, size), size))
    return call.compute(lambda at, x: x(*at[:axis], place, *at[axis:]), x)


@converts("slice_scatter")
def _slice_scatter(
    call: Call, x: relax.Expr, part: relax.Expr, dim: int, start: Any, end: Any, step: Any
) -> relax.Expr:
    axis, first = axis_of(dim, x), _position(0 if start is None else start, shape_of(x)[dim])

    def element(at: el.Index, x: te.Tensor, part: te.Tensor) -> Expr:
        turn, rest = (at[axis] - first) // step, (at[axis] - first) % step
        inside = tirx.all(at[axis] >= first, turn < part.shape[axis], rest < 1)
        new = el.cast(part(*el.with_axis(at, axis, turn)), call.dtype)
        return tirx.if_then_else(inside, new, x(*at))

    return x if el.is_empty(shape_of(part)) else call.compute(element, x, part)


@converts("cat")
def _cat(call: Call, tensors: list[relax.Expr], dim: int) -> relax.Expr:
    parts = [call.cast(t, call.dtype) for t in tensors if not el.is_empty(shape_of(t))]
    return call.emit(op.concat(parts, dim)) if len(parts) > 1 else parts[0]


@converts("flip")
def _flip(call: Call, x: relax.Expr, dims: list[int]) -> relax.Expr:
    axes, shape = {axis_of(dim, x) for dim in dims}, call.shape
    return call.compute(
        lambda at, x: x(*(shape[n] - 1 - i if n in axes else i for n, i in enumerate(at))), x
    )


@converts("repeat")
def _repeat(call: Call, x: relax.Expr, repeats: list[Any]) -> relax.Expr:
    def element(at: el.Index, x: te.Tensor) -> Expr:
        return x(*(i % n for i, n in zip(at[len(at) - len(x.shape) :], x.shape, strict=True)))

    return call.compute(element, x)


@converts("constant_pad_nd")
def _pad(call: Call, x: relax.Expr, pads: list[Any], value: Any) -> relax.Expr:
    """`pads` holds each axis's two amounts, the last axis first. Negative ones cut."""
    rank = x.ty.ndim
    before = {rank - 1 - n: el.i64(amount) for n, amount in enumerate(pads[::2])}

    def element(at: el.Index, x: te.Tensor) -> Expr:
        source = [i - before.get(n, 0) for n, i in enumerate(at)]
        inside = [tirx.all(source[n] >= 0, source[n] < x.shape[n]) for n in before]
        return tirx.if_then_else(tirx.all(True, *inside), x(*source), el.cast(value, call.dtype))

    return call.full(value) if el.is_empty(shape_of(x)) else call.compute(element, x)


@converts("diagonal")
def _diagonal(call: Call, x: relax.Expr, offset: int, dim1: int, dim2: int) -> relax.Expr:
    shifts = {axis_of(dim1, x): max(-offset, 0), axis_of(dim2, x): max(offset, 0)}

    def element(at: el.Index, x: te.Tensor) -> Expr:
        others = iter(at)
        return x(*(at[-1] + shifts[n] if n in shifts else next(others) for n in range(x.ndim)))

    return call.compute(element, x)


@converts("unfold")
def _unfold(call: Call, x: relax.Expr, dim: int, size: int, step: int) -> relax.Expr:
    axis = axis_of(dim, x)
    if not x.ty.ndim:
        return call.reshape(x)
    return call.compute(lambda at, x: x(*el.with_axis(at[:-1], axis, at[axis] * step + at[-1])), x)


@converts("as_strided")
def _as_strided(call: Call, x: relax.Expr, size: Any, strides: Any, offset: Any) -> relax.Expr:
    """It addresses PyTorch's storage, which is known only if `x` is all of that."""
    given: torch.Tensor = call.examples[0]
    whole = given.untyped_storage().nbytes() == given.numel() * given.element_size()
    if not whole or not torch._prims_common.is_non_overlapping_and_dense_or_false(given):
        raise ValueError("its input must not be a part of a larger tensor")
    steps = [tirx.max(call.sizes.of(stride), el.i64(1)) for stride in given.stride()]

    def element(at: el.Index, x: te.Tensor) -> Expr:
        first = el.i64(0 if offset is None else offset)
        place = sum(map(math.prod, zip(at, strides, strict=True)), first)
        return x(*(place // step % n for step, n in zip(steps, x.shape, strict=True)))

    return call.compute(element, x)
