"""The least and the greatest value of an expression, as its variables run over ranges.

TVM's own interval analysis works at build time. This one makes code, for ranges that a kernel
knows only as it runs. Of a condition, the least value says that it holds everywhere, and the
greatest that it may hold somewhere.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex


class Interval(NamedTuple):
    low: Expr
    high: Expr


_UNKNOWN = Interval(tirx.const(False, "bool"), tirx.const(True, "bool"))
_RISING = (tirx.Add, tirx.Min, tirx.Max, tirx.And, tirx.Or)  # with both operands
_OPPOSED = (tirx.Sub, tirx.GT, tirx.GE)  # rising with the first, and falling with the second
_ORDER_KEEPING_CASTS = {
    ("bool", "int32"),
    ("bool", "int64"),
    ("int32", "int64"),
    ("int64", "int32"),
}
_ORDER_KEEPING_CASTS |= {("int32", "float32"), ("int64", "float32")}


def interval(
    expr: Expr, ranges: Mapping[Var, Interval], keep: Callable[[Expr], Expr] = lambda value: value
) -> Interval | None:
    """`None` if it cannot be told, which never happens to a condition.

    `keep` may put a value that is used more than once in a register.
    """
    if not ex.used(expr, ranges):
        return Interval(value := keep(expr), value)
    if expr in ranges:
        return ranges[expr]
    operands = ex.branch_parts(expr) or [
        getattr(expr, n) for n in ("a", "b", "value") if hasattr(expr, n)
    ]
    known = [found for one in operands if (found := interval(one, ranges, keep)) is not None]
    result = _combined(expr, *known) if operands and len(known) == len(operands) else None
    if result is None:
        return _UNKNOWN if ex.dtype_of(expr) == "bool" else None
    return Interval(*map(keep, result))


def _combined(node: Expr, a: Interval, *others: Interval) -> tuple[Expr, Expr] | None:
    kind = type(node)
    if kind is tirx.Not:
        return tirx.Not(a.high), tirx.Not(a.low)
    if kind is tirx.Cast:
        ordered = (ex.dtype_of(node.value), dtype := ex.dtype_of(node)) in _ORDER_KEEPING_CASTS
        return (ex.cast(dtype, a.low), ex.cast(dtype, a.high)) if ordered else None
    if len(others) != 1:
        return _selected(a, *others) if others else None
    (b,) = others
    if kind in _RISING:
        return kind(a.low, b.low), kind(a.high, b.high)
    if kind in _OPPOSED:
        return kind(a.low, b.high), kind(a.high, b.low)
    if kind in (tirx.LT, tirx.LE):
        return kind(a.high, b.low), kind(a.low, b.high)
    if kind in (tirx.EQ, tirx.NE) and ex.dtype_of(a.low).startswith("int"):
        always = tirx.And(a.low >= b.high, a.high <= b.low)
        somewhere = tirx.And(a.low <= b.high, a.high >= b.low)
        return (always, somewhere) if kind is tirx.EQ else (tirx.Not(somewhere), tirx.Not(always))
    if kind is tirx.Mul and ex.dtype_of(node).startswith("int"):
        p, q, r, s = (x * y for x in a for y in b)
        return tirx.min(tirx.min(p, q), tirx.min(r, s)), tirx.max(tirx.max(p, q), tirx.max(r, s))
    if (ex.static(node.b) or 0) <= 0:
        return None
    if kind in (tirx.FloorDiv, tirx.Div, tirx.RShift):
        return kind(a.low, node.b), kind(a.high, node.b)
    if kind is tirx.FloorMod:
        one_period = tirx.EQ(a.low // node.b, a.high // node.b)
        low = tirx.Select(one_period, a.low % node.b, node.b * 0)
        return low, tirx.Select(one_period, a.high % node.b, node.b - 1)
    return None


def _selected(condition: Interval, yes: Interval, no: Interval) -> tuple[Expr, Expr]:
    is_condition = ex.dtype_of(yes.low) == "bool"
    either = (tirx.And, tirx.Or) if is_condition else (tirx.Min, tirx.Max)
    low, high = (
        tirx.Select(condition.low, a, tirx.Select(condition.high, combine(a, b), b))
        for a, b, combine in zip(yes, no, either, strict=True)
    )
    return low, high
