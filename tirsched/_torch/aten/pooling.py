"""Pooling over windows of the last two or three axes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax, te, tirx
from tvm.tirx import Expr

from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, converts, shape_of


class _Window(NamedTuple):
    """Along one axis: for output `i`, `taps` places `gap` apart from `start(i)`, below `end(i)`."""

    start: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    taps: Any
    gap: int = 1


def _sliding(call: Call, x: relax.Expr, size: Any, stride: Any, *others: Any) -> list[_Window]:
    rank = 3 if "3d" in call.name else 2
    lists = ([*values] * (rank // len(values)) for values in (size, stride or size, *others))

    def window(length: Expr, taps: int, step: int, pad: int, gap: int = 1) -> _Window:
        def end(i: Expr) -> Expr:
            return tirx.min(i * step - pad + taps * gap, length + pad)

        return _Window(lambda i: i * step - pad, end, taps, gap)

    return list(map(window, shape_of(x)[-rank:], *lists))


def _over(
    windows: list[_Window], at: el.Index, x: te.Tensor
) -> tuple[list[tirx.IterVar], Expr, el.Index]:
    """The axes of a reduction, whether its place exists, and the nearest element that does."""
    taps = [te.reduce_axis((el.i64(0), el.i64(window.taps)), "k") for window in windows]
    rank, inside, index = len(windows), [], []
    for window, tap, i, size in zip(windows, taps, at[-rank:], [*x.shape][-rank:], strict=True):
        place = window.start(i) + tap.var * window.gap
        inside += [place >= 0, place < tirx.min(window.end(i), size)]
        index.append(el.clamped(place, size))
    return taps, tirx.all(*inside), (*at[:-rank], *index)


def _average(
    call: Call, x: relax.Expr, windows: list[_Window], padded: bool, divisor: int | None
) -> relax.Expr:
    wide, rank = el.working_type(call.dtype), len(windows)

    def define(x: te.Tensor) -> te.Tensor:
        def total(*at: Expr) -> Expr:
            taps, inside, index = _over(windows, at, x)
            return te.sum(tirx.Select(inside, el.cast(x(*index), wide), el.constant(0, wide)), taps)

        def span(window: _Window, i: Expr, size: Expr) -> Expr:
            start, end = window.start(i), window.end(i)
            return end - start if padded else tirx.min(end, size) - tirx.max(start, el.i64(0))

        def mean(*at: Expr) -> Expr:
            count = divisor or math.prod(map(span, windows, at[-rank:], [*x.shape][-rank:]))
            return el.cast(tirx.div(totals(*at), el.cast(count, wide)), call.dtype)

        totals = te.compute(call.shape, total, name="total")
        return te.compute(call.shape, mean, name=call.name)

    return call.stages(define, x)


@converts("avg_pool2d avg_pool3d")
def _avg_pool(call: Call, x: relax.Expr, *options: Any) -> relax.Expr:
    size, stride, padding, _, padded, divisor = options
    return _average(call, x, _sliding(call, x, size, stride, padding), padded, divisor)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(call: Call, x: relax.Expr, sizes: list[Any]) -> relax.Expr:
    def window(length: Expr, count: Any) -> _Window:
        taps = tirx.min(length, (length + count - 1) // count + 1)
        return _Window(lambda i: i * length // count, lambda i: -(-(i + 1) * length // count), taps)

    return _average(call, x, list(map(window, shape_of(x)[-len(sizes) :], sizes)), True, None)


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(call: Call, x: relax.Expr, *options: Any) -> list[relax.Expr]:
    windows = _sliding(call, x, *options[:4])

    def key(x: te.Tensor, index: el.Index) -> Expr:
        return el.rank_key(x(*index), descending=True, nan_last=False)

    def lowest_key(at: el.Index, x: te.Tensor) -> Expr:
        taps, inside, index = _over(windows, at, x)
        own = key(x, index)
        return te.min(tirx.Select(inside, own, tirx.max_value(str(own.ty.dtype))), taps)

    def first_place(at: el.Index, x: te.Tensor, keys: te.Tensor) -> Expr:
        (taps, inside, index), place = _over(windows, at, x), el.i64(0)
        for axis in range(-len(windows), 0):
            place = place * x.shape[axis] + index[axis]
        found = tirx.all(inside, tirx.EQ(key(x, index), keys(*at)))
        return te.min(tirx.Select(found, place, tirx.max_value("int64")), taps)

    keys = call.compute(lowest_key, x)
    values = call.compute(lambda at, k: el.from_rank_key(k(*at), call.dtype, descending=True), keys)
    return [values, call.compute(first_place, x, keys)]
