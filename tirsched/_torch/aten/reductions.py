"""Reductions, running sums, sorting, softmax and layer norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from tirsched._relax.norms import layer_norm
from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, axis_of, converts, dtype_name, shape_of

Dims = int | Sequence[int] | None
_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="prod")


def _axes(x: relax.Expr, dims: Dims) -> list[int]:
    """No dimension at all means every one."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ty.ndim)
    return sorted(axis_of(dim, x) for dim in listed if x.ty.ndim)


def _reduce(
    call: Call,
    x: relax.Expr,
    axes: list[int],
    reducer: Callable[..., Expr],
    term: Callable[..., Expr],
    finish: Callable[[Expr], Expr],
    *others: relax.Expr,
) -> relax.Expr:
    """`finish` of the reduced `term(index, x, *others)`. The reduced axes remain, with size 1."""
    shape = [el.i64(1) if axis in axes else size for axis, size in enumerate(shape_of(x))]

    def define(*inputs: te.Tensor) -> te.Tensor:
        over = {axis: te.reduce_axis((el.i64(0), inputs[0].shape[axis]), "k") for axis in axes}

        def total(*at: Expr) -> Expr:
            index = tuple(over[n].var if n in over else place for n, place in enumerate(at))
            value = term(index, *inputs)
            return reducer(value, [*over.values()]) if over else value

        totals = te.compute(shape, total, name="total")
        return te.compute(shape, lambda *at: finish(totals(*at)), name=call.name)

    return call.stages(define, x, *others)


def _accumulate(call: Call, x: relax.Expr, dims: Dims = None, *_: Any) -> relax.Expr:
    axes, wide = _axes(x, dims), el.working_type(call.dtype)
    if el.is_empty(shape_of(x)):
        return call.full({"sum": 0, "prod": 1, "mean": math.nan}[call.name])
    count = math.prod(shape_of(x)[axis] for axis in axes)

    def term(at: el.Index, x: te.Tensor) -> Expr:
        return el.cast(el.cast(x(*at), call.dtype), wide)

    def finish(total: Expr) -> Expr:
        return el.cast(total / el.cast(count, wide) if call.name == "mean" else total, call.dtype)

    reducer = _PRODUCT if call.name == "prod" else te.sum
    return call.reshape(_reduce(call, x, axes, reducer, term, finish))


converts("sum.dim_IntList mean.dim prod.dim_int")(_accumulate)
converts("mean prod")(lambda call, x, dtype: _accumulate(call, x))


@converts("any any.dim any.dims")
def _any(call: Call, x: relax.Expr, dims: Dims = None, keepdim: bool = False) -> relax.Expr:
    if el.is_empty(shape_of(x)):
        return call.full(False)

    def term(at: el.Index, x: te.Tensor) -> Expr:
        return el.cast(el.cast(x(*at), "bool"), "float32")

    axes = [] if dims == [] else _axes(x, dims)
    if len(axes) == x.ty.ndim > 1:  # row by row first, or one CTA would read it all
        rows = _reduce(call, x, [x.ty.ndim - 1], te.max, term, lambda found: found)
        x, axes = call.emit(op.flatten(rows)), [0]
    return call.reshape(_reduce(call, x, axes, te.max, term, lambda n: el.cast(n > 0, call.dtype)))


def _first_key(call: Call) -> Callable[[el.Index, te.Tensor], Expr]:
    """The extreme element has the lowest key. As in PyTorch, NaN beats every number."""
    return lambda at, x: el.rank_key(x(*at), descending="max" in call.name, nan_last=False)


@converts("amax amin max min")
def _extreme(call: Call, x: relax.Expr, dims: Dims = None, keepdim: bool = False) -> relax.Expr:
    value = functools.partial(el.from_rank_key, dtype=call.dtype, descending="max" in call.name)
    return call.reshape(_reduce(call, x, _axes(x, dims), te.min, _first_key(call), value))


@converts("argmax argmin")
def _place_of_extreme(call: Call, x: relax.Expr, dim: int | None, keepdim: bool) -> relax.Expr:
    """The first, among equals."""
    if dim is None or not x.ty.ndim:
        x, dim = call.reshape(x, [math.prod(shape_of(x))]), 0
    axis, key = axis_of(dim, x), _first_key(call)
    lowest = _reduce(call, x, [axis], te.min, key, lambda total: total)

    def place(at: el.Index, x: te.Tensor, lowest: te.Tensor) -> Expr:
        found = tirx.EQ(key(at, x), el.broadcast(lowest, at))
        return tirx.Select(found, el.i64(at[axis]), x.shape[axis])

    return call.reshape(_reduce(call, x, [axis], te.min, place, lambda total: total, lowest))


@converts("cumsum cumprod")
def _running(call: Call, x: relax.Expr, dim: int, dtype: Any) -> relax.Expr:
    x = call.cast(x, call.dtype)
    if not x.ty.ndim:
        return x
    running = getattr(op, call.name)(call.cast(x, el.working_type(call.dtype)), axis_of(dim, x))
    return call.cast(call.emit(running), call.dtype)


@converts("sort.stable")
def _sort(call: Call, x: relax.Expr, stable: Any, dim: int, descending: bool) -> list[relax.Expr]:
    """It is always stable, and NaN counts as the largest."""
    if not x.ty.ndim:
        return [x, call.compute(lambda _: el.i64(0))]
    axis = axis_of(dim, x)
    keys = call.compute(lambda at, x: el.rank_key(x(*at), descending, not descending), x)
    order = call.emit(op.argsort(keys, axis, dtype="int64"))
    return [call.compute(lambda at, x, by: x(*el.with_axis(at, axis, by(*at))), x, order), order]


converts("sort")(lambda call, x, dim, descending: _sort(call, x, True, dim, descending))


@converts("histc")
def _histogram(call: Call, x: relax.Expr, bins: int, least: float, most: float) -> relax.Expr:
    if not least < most or (call.dtype != el.working_type(call.dtype) and el.is_float(call.dtype)):
        raise ValueError("it must have a min below its max, and values that are not 16-bit floats")
    if el.is_empty(shape_of(x)):
        return call.full(0)
    wide = call.dtype if el.is_float(call.dtype) else "float64"

    def count(at: el.Index, x: te.Tensor) -> Expr:
        each = te.reduce_axis((el.i64(0), x.shape[0]), "k")
        value, low, high = (el.cast(one, wide) for one in (x(each.var), least, most))
        place = tirx.min(el.cast((value - low) * bins / (high - low), "int64"), bins - 1)
        inside = tirx.all(el.at_most(low, value), el.at_most(value, high), place == at[0])
        return te.sum(el.cast(inside, "int32"), [each])

    return call.cast(call.compute(count, call.reshape(x, [math.prod(shape_of(x))])), call.dtype)


@converts("bucketize.Tensor")
def _bucketize(call: Call, x: relax.Expr, bounds: relax.Expr, narrow: bool, right: bool) -> Any:
    common = dtype_name(torch.result_type(*call.examples))
    if el.is_empty(shape_of(bounds)):
        return call.full(0)

    def keys(tensor: relax.Expr) -> relax.Expr:
        flat = call.reshape(tensor, [math.prod(shape_of(tensor))])
        return call.compute(
            lambda at, t: el.rank_key(el.cast(t(*at), common)), flat, shape=shape_of(flat)
        )

    return call.reshape(call.emit(op.bucketize(keys(x), keys(bounds), narrow, right)))


@converts("_softmax _log_softmax")
def _softmax(call: Call, x: relax.Expr, dim: int, half_to_float: bool) -> relax.Expr:
    rows = call.reshape(call.cast(x, call.dtype), shape_of(x) or [1])
    return call.reshape(call.emit(getattr(op.nn, call.name)(rows, axis_of(dim, x))))


@converts("layer_norm")
def _layer_norm(
    call: Call, x: relax.Expr, normalized: list[Any], weight: Any, bias: Any, eps: float, _: bool
) -> relax.Expr:
    axes = range(x.ty.ndim - len(normalized), x.ty.ndim)
    given = {name: t for name, t in (("weight", weight), ("bias", bias)) if t is not None}

    def define(x: te.Tensor, *affine: te.Tensor) -> te.Tensor:
        return layer_norm(x, axes=axes, epsilon=eps, **dict(zip(given, affine, strict=True)))

    return call.stages(define, x, *given.values())
