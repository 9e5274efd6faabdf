"""Norms. TVM's take the variance as a difference of two large sums, and have no bfloat16."""

import math
from collections.abc import Callable, Iterable, Sequence

from tvm import te, tirx

Element = Callable[..., tirx.Expr]  # of a tensor, at an index


def layer_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    axes: Iterable[int],
    epsilon: float,
) -> te.Tensor:
    inner = [int(axis) % x.ndim for axis in axes]
    return _affine("layer_norm", x, _standardised(x, x.shape, inner, epsilon), weight, bias, inner)


def group_norm(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor,
    *,
    groups: int | None,
    channel_axis: int,
    axes: Iterable[int],
    epsilon: float,
) -> te.Tensor:
    """Without `groups`, each channel is one: that is instance norm."""
    c, shape = channel_axis % x.ndim, list(x.shape)
    size = shape[c] // groups if groups else 1
    inner = [c + 1, *(n + (n > c) for n in (int(axis) % x.ndim for axis in axes) if n != c)]
    by_group = _standardised(
        lambda *at: x(*at[:c], at[c] * size + at[c + 1], *at[c + 2 :]),
        [*shape[:c], shape[c] // size, size, *shape[c + 1 :]],
        inner,
        epsilon,
    )

    def standardised(*at: tirx.Expr) -> tirx.Expr:
        return by_group(*at[:c], at[c] // size, at[c] % size, *at[c + 1 :])

    return _affine("group_norm", x, standardised, weight, bias, [c])


def _standardised(
    x: Element, shape: Sequence[tirx.Expr], inner: list[int], epsilon: float
) -> Element:
    """With a mean of 0 and a variance of 1 over the axes `inner`, in at least float32."""
    outer = [axis for axis in range(len(shape)) if axis not in inner]
    wide = "float64" if str(tirx.convert(x(*[0] * len(shape))).ty.dtype) == "float64" else "float32"
    count = tirx.convert(math.prod(shape[axis] for axis in inner)).astype(wide)

    def mean(name: str, term: Element) -> Element:
        over = {axis: te.reduce_axis((0, shape[axis]), "k") for axis in inner}

        def total(*row: tirx.Var) -> tirx.Expr:
            index = dict(zip(outer, row, strict=True)) | {n: k.var for n, k in over.items()}
            return te.sum(term(*(index[axis] for axis in range(len(shape)))), [*over.values()])

        sums = te.compute([shape[axis] for axis in outer], total, name=name)
        return lambda *at: sums(*(at[axis] for axis in outer)) / count

    def shifted(*at: tirx.Expr) -> tirx.Expr:
        """By the row's first element, so that a row far from 0 keeps its digits in the sum."""
        first = (0 if axis in inner else place for axis, place in enumerate(at))
        return x(*at).astype(wide) - x(*first).astype(wide)

    def centred(*at: tirx.Expr) -> tirx.Expr:
        return shifted(*at) - centre(*at)

    centre = mean("sums", shifted)
    variance = mean("squares", lambda *at: centred(*at) * centred(*at))
    return lambda *at: centred(*at) * tirx.rsqrt(variance(*at) + tirx.const(epsilon, wide))


def _affine(
    name: str,
    x: te.Tensor,
    standardised: Element,
    weight: te.Tensor | None,
    bias: te.Tensor | None,
    axes: list[int],
) -> te.Tensor:
    def element(*at: tirx.Var) -> tirx.Expr:
        value, place = standardised(*at), [at[axis] for axis in axes]
        wide = value.ty.dtype
        value = value if weight is None else value * weight(*place).astype(wide)
        return (value if bias is None else value + bias(*place).astype(wide)).astype(x.dtype)

    return te.compute(x.shape, element, name=name)
