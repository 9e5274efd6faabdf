"""Works out an expression for many values at once, to see what it computes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}


def evaluate(expr: Expr, values: Mapping[Var, np.ndarray]) -> np.ndarray | None:
    """`None` if `expr` is more than plain arithmetic on `values`."""
    dtype = ex.dtype_of(expr)
    if not dtype.startswith(("int", "uint", "bool", "float32")):
        return None
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return np.atleast_1d(expr.value).astype(dtype)
    if expr in values:
        return np.atleast_1d(values[expr]).astype(dtype)
    function: Callable[..., Any]
    if isinstance(expr, tirx.Cast):
        function, operands = np.asarray, [expr.value]
    elif ex.function_name(expr) == "reinterpret":
        function, operands = operator.methodcaller("view", dtype), [*expr.args]
    elif ex.function_name(expr) == "exp2":
        function, operands = lambda x: np.exp2(x.astype("float64").clip(max=127)), [*expr.args]
    elif type(expr) in _BINARY:
        function, operands = _BINARY[type(expr)], [expr.a, expr.b]
    else:
        function, operands = np.where, ex.branch_parts(expr)
    known: list[Any] = [evaluate(operand, values) for operand in operands]
    if not known or any(one is None for one in known):
        return None
    return np.asarray(function(*known)).astype(dtype)
