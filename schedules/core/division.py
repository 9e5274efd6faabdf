"""Undoes the index arithmetic of reshapes over symbolic sizes, which TVM's simplifier leaves."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex

_Polynomial = dict[frozenset[tuple[Var, int]], int]  # variables with their powers, to a coefficient


def divided_exactly(node: tirx.FloorDiv | tirx.FloorMod, extents: Mapping[Var, Expr]) -> Expr:
    """`(a * n + b) // n` is `a`, and its remainder is `b`, if `extents` keep `b` below `n`.

    Variables without an extent are sizes. None is negative.
    """
    dividend, divisor = _polynomial(node.a), _polynomial(node.b)
    if dividend is None or divisor is None or len(divisor) != 1 or min(divisor.values()) < 1:
        return node
    ((unit, size),) = divisor.items()
    quotient: _Polynomial = {}
    remainder: _Polynomial = {}
    for powers, number in dividend.items():
        own, needed = Counter(dict(powers)), Counter(dict(unit))
        if needed <= own and number % size == 0:
            quotient[frozenset((own - needed).items())] = number // size
        else:
            remainder[powers] = number
    rest = _expression(remainder)
    largest = ex.substitute(rest, {variable: extent - 1 for variable, extent in extents.items()})
    room = _polynomial(node.b - 1 - largest)
    if room is None or min([*room.values(), *remainder.values()], default=0) < 0:
        return node
    return _expression(quotient) if isinstance(node, tirx.FloorDiv) else rest


def _polynomial(value: Expr) -> _Polynomial | None:
    if isinstance(value, tirx.Cast) and isinstance(value.value, Var):
        value = value.value
    if isinstance(value, tirx.IntImm):
        return {frozenset(): int(value)}
    if isinstance(value, Var):
        return {frozenset([(value, 1)]): 1}
    if not isinstance(value, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    a, b, result = _polynomial(value.a), _polynomial(value.b), Counter[frozenset[tuple[Var, int]]]()
    if a is None or b is None:
        return None
    if isinstance(value, tirx.Mul):
        for (left, m), (right, n) in itertools.product(a.items(), b.items()):
            result[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += m * n
    else:
        result.update(a)
        (result.update if isinstance(value, tirx.Add) else result.subtract)(b)
    return {powers: number for powers, number in result.items() if number}


def _expression(polynomial: _Polynomial) -> Expr:
    def term(powers: frozenset[tuple[Var, int]], number: int) -> Expr:
        ordered = sorted(powers, key=lambda pair: pair[0].name)
        return math.prod(
            (ex.i64(v) for v, power in ordered for _ in range(power)), start=ex.i64(number)
        )

    return sum(itertools.starmap(term, polynomial.items()), start=ex.i64(0))
