"""Floating-point expressions as real numbers: as sums of terms, and as products of factors."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.stages import FLOATS
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._attention.loops import LOWEST
from tirsched.tir_kernels._options import HALF_DTYPES

Term = tuple[float, Expr]  # a constant, and what it multiplies
HIGHEST_FILL = -9984.0  # BERT's -10,000, as bfloat16 has it
ONE = tirx.const(1, "float32")
# What passes a small error on as a small one, and how to work it out for constants.
_SMOOTH: dict[Any, Callable[..., float]] = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.Div: operator.truediv, tirx.Min: min, tirx.Max: max},
    **{name: getattr(math, name) for name in ("exp", "log", "log2", "pow", "sqrt", "tanh", "fabs")},
    **{"exp2": lambda x: 2**x, "rsqrt": lambda x: 1 / math.sqrt(x)},
}


def constant(value: Expr) -> float | None:
    return float(value.value) if isinstance(value, tirx.FloatImm) else None


def _is_float_cast(node: Expr) -> bool:
    return isinstance(node, tirx.Cast) and {ex.dtype_of(node), ex.dtype_of(node.value)} <= {*FLOATS}


def unrounded(value: Expr) -> Expr:
    """In float32 throughout, with constants folded. What `floor` or a comparison reads is kept."""
    if isinstance(value, tirx.FloatImm | tirx.IntImm):
        return tirx.const(float(value.value), "float32")
    if ex.dtype_of(value) not in FLOATS:
        return ex.cast("float32", value)
    if isinstance(value, tirx.Cast):
        return unrounded(value.value)
    if parts := ex.branch_parts(value):
        return tirx.Select(parts[0], *map(unrounded, parts[1:]))
    kind: Any = ex.function_name(value) or type(value)
    if kind not in _SMOOTH:
        return ex.cast("float32", value)
    is_call = isinstance(value, ir.Call)
    operands = [*map(unrounded, value.args if is_call else (value.a, value.b))]
    if None not in map(constant, operands):
        with suppress(ArithmeticError, ValueError, RuntimeError):
            return tirx.const(_SMOOTH[kind](*map(constant, operands)), "float32")
    return tirx.call_intrin("float32", value.op.name, *operands) if is_call else kind(*operands)


def terms(value: Expr, gain: float = 1.0) -> list[Term]:
    """Of an `unrounded` value, times `gain`."""
    if (number := constant(value)) is not None:
        return [(gain * number, ONE)] if number else []
    if isinstance(value, tirx.Add | tirx.Sub) and _must_be_split(value):
        return terms(value.a, gain) + terms(value.b, gain if isinstance(value, tirx.Add) else -gain)
    if isinstance(value, tirx.Mul | tirx.Div):
        left, right = map(constant, (value.a, value.b))
        if right:
            scaled = gain * right if isinstance(value, tirx.Mul) else gain / right
            if 0 < abs(scaled) <= -LOWEST:
                return terms(value.a, scaled)
        if left and isinstance(value, tirx.Mul) and abs(gain * left) <= -LOWEST:
            return terms(value.b, gain * left)
    return [(gain, value)]


def _must_be_split(value: Expr) -> bool:
    """Whether a sum holds a product, a reduction or a fill.

    Any other stays as written, as its parts may cancel: multiplied out, the two halves of
    `(1 - keep) * lowest` would each swallow the score that they are added to.
    """
    branches = [b for s in ex.find(value, tirx.Select) for b in (s.true_value, s.false_value)]
    has_fill = any((constant(branch) or 0) <= HIGHEST_FILL for branch in branches)
    return has_fill or any(ex.dtype_of(one) in FLOATS for one in ex.scalars(value))


def total(parts: Iterable[Term]) -> Expr:
    """The reverse of `terms`."""
    values = [one if gain == 1 else one * tirx.const(gain, "float32") for gain, one in parts]
    return sum(values[1:], values[0]) if values else tirx.const(0, "float32")


def are_equal(a: Iterable[Term], b: Iterable[Term]) -> bool:
    """In any order, and up to the rounding of their constants."""
    parts = [*a, *((-gain, one) for gain, one in b)]
    for _, one in parts:
        gains = [gain for gain, other in parts if ex.same(one, other)]
        if not abs(sum(gains)) <= 1e-6 * max(map(abs, gains)):
            return False
    return True


def factors(
    value: Expr, operand: Collection[Var] = (), gates: list[Expr] | None = None
) -> list[Expr]:
    """A divisor `x` gives `1 / x`.

    A factor that varies with `operand` keeps its rounding to 16 bits, as tensor cores need that.
    `gates` collects the conditions without which `value` is 0.
    """
    if _is_float_cast(value):
        inner: list[Expr] | None = None if gates is None else []
        parts = factors(value.value, operand, inner)
        wide = [part for part in parts if ex.dtype_of(part) not in HALF_DTYPES]
        if ex.dtype_of(value) in HALF_DTYPES and ex.used(wide, operand):
            return [value]
        if gates is not None:
            gates += inner or []
        return parts
    if isinstance(value, tirx.Mul):
        return factors(value.a, operand, gates) + factors(value.b, operand, gates)
    if isinstance(value, tirx.Div):
        inverses = [
            tirx.Div(tirx.const(1, ex.dtype_of(one)), one) for one in factors(value.b, operand)
        ]
        return factors(value.a, operand, gates) + inverses
    if gates is not None and (gate := _gate(value, operand)):
        gates += ex.conjuncts(gate[0])
        return factors(gate[1], operand, gates)
    return [] if constant(value) == 1 else [value]


def _gate(value: Expr, operand: Collection[Var]) -> tuple[Expr, Expr] | None:
    """A condition, and `value` where it holds. An operand that is itself padded stays whole."""
    if isinstance(value, tirx.Cast) and ex.dtype_of(value.value) == "bool":
        return value.value, ONE
    condition, *sides = ex.branch_parts(value) or [None]
    has_weights = any(ex.dtype_of(one) == "float32" for one in ex.scalars(value))
    if not sides or (ex.used(value, operand) and not has_weights):
        return None
    if constant(unrounded(sides[1])) == 0:
        return condition, sides[0]
    return (ex.negated(condition), sides[1]) if constant(unrounded(sides[0])) == 0 else None


def product(parts: Iterable[Expr]) -> Expr:
    """The reverse of `factors`, `unrounded`."""
    return unrounded(math.prod(map(unrounded, parts), start=ONE))
