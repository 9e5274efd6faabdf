"""Reads the tests by which users keep a row without keys from becoming NaN."""

import operator
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.algebra import (
    HIGHEST_FILL,
    constant,
    factors,
    terms,
    unrounded,
)
from tirsched.schedules.analysis.attention.expansion import Reduction
from tirsched.schedules.analysis.attention.fills import without_fills
from tirsched.schedules.analysis.attention.places import COMPARISONS, PRODUCT, SEES_A_KEY
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._attention.loops import LOWEST

NEGLIGIBLE = 1.1e-5  # beside a total of at least 1: far below a 16-bit weight's rounding


def is_number_check(condition: Expr) -> bool:
    """Whether it says no more than that something is not NaN."""
    condition = _as_isnan(condition)
    return isinstance(condition, tirx.Not) and ex.function_name(condition.a) == "isnan"


def _as_isnan(node: Expr) -> Expr:
    if (
        isinstance(node, tirx.EQ | tirx.NE)
        and ex.same(node.a, node.b)
        and "float" in ex.dtype_of(node.a)
    ):
        is_nan = tirx.isnan(ex.cast("float32", node.a))
        return is_nan if isinstance(node, tirx.NE) else tirx.Not(is_nan)
    return node


def with_guards_read(root: Expr, reductions: Mapping[Var, Reduction]) -> Expr:
    """A test of a row's total or maximum becomes `SEES_A_KEY`, and one of a score its masks."""

    def read(node: Expr) -> Expr:
        if "float" not in ex.dtype_of(node.a) or ex.dtype_of(node.a) == "float64":
            return node
        a, b, compare = (
            unrounded(node.a),
            unrounded(node.b),
            getattr(operator, type(node).__name__.lower()),
        )
        if (limit := constant(b)) is not None:
            seen = _seen(a, limit, lambda value: compare(value, limit), reductions)
        elif (limit := constant(a)) is not None:
            seen = _seen(b, limit, lambda value: compare(limit, value), reductions)
        else:
            return _as_isnan(node)
        return node if seen is None else seen

    return ex.rewrite(root, COMPARISONS, read)


def _seen(
    value: Expr, limit: float, holds: Callable[[float], bool], reductions: Mapping[Var, Reduction]
) -> Expr | None:
    """The test `holds` of `value`, if it only tells a hidden score or an empty row from others."""
    reduction = reductions.get(value)
    if reduction and reduction.kind is tirx.Add:
        # Only a sum of weights is sure to be above 0, and one with values is no such sum.
        parts = factors(reduction.term, (), [])
        weights = all(ex.function_name(part) in ("exp", "exp2") for part in parts)
        if not weights or not 0 <= limit <= (NEGLIGIBLE if ex.used(parts, reductions) else 1e-30):
            return None
        return _either(holds(1.0), holds(0.0), SEES_A_KEY)
    score = unrounded(reduction.term) if reduction else value
    if limit > HIGHEST_FILL or not ex.used(score, [PRODUCT]) or ex.used(score, reductions):
        return None
    rest, fills = without_fills(terms(score))
    numbers = [constant(fill.value) for fill in fills]
    # A bias may hold minus infinity too, which hides a key without any fill.
    if reduction and all(fill.is_infinite for fill in fills):
        return _either(holds(0.0), not holds(0.0), SEES_A_KEY)
    if reduction or None in numbers or (limit > LOWEST and len(rest) > 1):
        return None
    caught = [f.seen for f in fills if holds(float(f.value.value)) != holds(0.0)]
    return _either(holds(0.0), not holds(0.0), ex.all_of(caught))


def _either(if_seen: bool, if_hidden: bool, seen: Expr) -> Expr:
    if if_seen == if_hidden:
        return tirx.const(if_seen, "bool")
    return seen if if_seen else ex.negated(seen)
