"""Splits a sum's term into the product's two factors."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.runs import is_constant_over
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK


class Factors(NamedTuple):
    a: Expr
    b: Expr
    outside: list[Expr]  # scales that are the same along the sum, and so multiply its total


def factors_of(term: tirx.Mul, spatial: Iterable[Var], depth: Axes) -> Factors:
    """fp8 values come with scales, which people multiply in any order."""
    as_written = Factors(ex.without_widening(term.a), ex.without_widening(term.b), [])
    leaves = _multiplied(term)
    if not any(isinstance(one, tirx.Cast) and ex.dtype_of(one.value) == FP8 for one in leaves):
        return as_written
    values, scales, outside = list[Expr](), list[Expr](), list[Expr]()
    for leaf in leaves:
        gathered = any(ex.loads(load.indices) for load in ex.loads(leaf))  # its id needs a guard
        if not ex.used(leaf, depth.extents) and not gathered:
            outside.append(leaf)
        else:
            (scales if is_constant_over(leaf, depth, FP8_BLOCK) else values).append(leaf)
    if len(values) != 2:
        return as_written

    def axes(leaf: Expr) -> set[Var]:
        return set(ex.used(leaf, spatial))

    own: list[list[Expr]] = [[], []]
    for scale in sorted(scales, key=lambda scale: -len(axes(scale))):
        owners = [own[side] for side in (0, 1) if axes(scale) <= axes(values[side])]
        if not owners:
            return as_written
        min(owners, key=len).append(scale)
    a, b = (
        value * functools.reduce(operator.mul, theirs) if theirs else ex.without_widening(value)
        for value, theirs in zip(values, own, strict=True)
    )
    return Factors(a, b, outside)


def _multiplied(value: Expr) -> list[Expr]:
    if isinstance(value, tirx.Mul) and ex.dtype_of(value) == "float32":
        return _multiplied(value.a) + _multiplied(value.b)
    return [value]
