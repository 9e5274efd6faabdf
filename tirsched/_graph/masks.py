"""Models build masks by arithmetic on zeros, ones and fills. The attention rule wants a branch."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched._graph.kernel import Kernel
from tirsched.schedules.analysis.attention.places import COMPARISONS
from tirsched.schedules.core import expr as ex

_OPERATORS: dict[Any, Callable[..., Any]] = {
    **{kind: getattr(operator, kind.__name__.lower()) for kind in COMPARISONS},
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.BitwiseAnd: operator.and_, tirx.BitwiseOr: operator.or_},
    **{tirx.And: operator.and_, tirx.Or: operator.or_, tirx.Not: np.logical_not},
    **{tirx.Min: np.minimum, tirx.Max: np.maximum, tirx.Cast: lambda x: x},
    **{tirx.Select: np.where, "if_then_else": np.where, "isnan": np.isnan},
}
_NODES = (*(kind for kind in _OPERATORS if isinstance(kind, type)), ir.Call)
_Cases = list[tuple[Expr, Any]]  # conditions, of which one holds, and the value under each


def with_masks_as_selects(kernel: Kernel) -> Kernel:
    steps = (replace(s, value=ex.rewrite(s.value, _NODES, _as_select)) for s in kernel.reductions)
    return replace(kernel, reductions=(*steps,))


def _as_select(node: Expr) -> Expr:
    """Where each operand takes at most two values, and so does the result."""
    work = _OPERATORS.get(ex.function_name(node) or type(node))
    if work is None or isinstance(node, tirx.And | tirx.Or):
        return node
    operands = ex.branch_parts(node) or list(getattr(node, "args", ()))
    operands = operands or [
        getattr(node, name) for name in ("a", "b", "value") if hasattr(node, name)
    ]
    each, dtype = [*map(_cases, operands)], ex.dtype_of(node)
    if not all(each):
        return node
    outcomes: dict[bytes, tuple[Any, list[Expr]]] = {}
    for case in itertools.product(*each):
        holds = ex.simplify(ex.all_of(condition for condition, _ in case))
        if ex.static(holds) != 0:
            with np.errstate(all="ignore"):
                value = np.asarray(work(*(number for _, number in case))).astype(dtype)
                value = value + np.zeros((), dtype)  # `0 * -1` is a mask's zero too
            outcomes.setdefault(value.tobytes(), (value, []))[1].append(holds)
    if len(outcomes) > 2:
        return node
    # The outcome of a single case has a conjunction, which the rule can take apart.
    (value, conditions), *rest = sorted(outcomes.values(), key=lambda outcome: len(outcome[1]))
    if not rest:
        return tirx.const(value.item(), dtype)
    holds = tirx.any(*conditions)
    if dtype == "bool":
        return holds if value else ex.negated(holds)
    return tirx.Select(holds, *(tirx.const(one.item(), dtype) for one in (value, rest[0][0])))


def _cases(value: Expr) -> _Cases:
    def number(constant: Expr) -> Any:
        return np.asarray(constant.value).astype(ex.dtype_of(constant))

    constants = tirx.IntImm | tirx.FloatImm
    if isinstance(value, constants):
        return [(tirx.const(True, "bool"), number(value))]
    condition, *sides = ex.branch_parts(value) or [value]
    if ex.dtype_of(value) == "bool":
        return [(value, np.True_), (ex.negated(value), np.False_)]
    if sides and all(isinstance(side, constants) for side in sides):
        return [(condition, number(sides[0])), (ex.negated(condition), number(sides[1]))]
    return []
