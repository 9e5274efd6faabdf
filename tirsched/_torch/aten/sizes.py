"""PyTorch's symbolic sizes, which are SymPy expressions, as TVM's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import tvm
from tvm import tirx
from tvm.tirx import Expr

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


def _real(value: Expr) -> Expr:
    return value.astype("float64")


def _each(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *values: functools.reduce(combine, values)


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, tirx.IntImm) and exponent > 0:
        return functools.reduce(operator.mul, [base] * int(exponent))
    return tirx.power(_real(base), _real(exponent))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": _each(operator.add),
    "Mul": _each(operator.mul),
    "Min": _each(tirx.min),
    "Max": _each(tirx.max),
    "And": tirx.all,
    "Or": tirx.any,
    "Not": tirx.Not,
    "Equality": tirx.EQ,
    "Unequality": tirx.NE,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _real(a) / _real(b)),
    "ToFloat": _real,
    "OpaqueUnaryFn_sqrt": lambda x: tirx.sqrt(_real(x)),
    "TruncToInt": lambda x: x.astype("int64"),
    "FloorToInt": lambda x: tirx.floor(x).astype("int64"),
    "CeilToInt": lambda x: tirx.ceil(x).astype("int64"),
}


class Sizes:
    def __init__(self) -> None:
        self._values: dict[sympy.Symbol, Expr] = {}
        self.variables: list[tirx.Var] = []

    def knows(self, size: Any) -> bool:
        return sympy.sympify(size).free_symbols <= self._values.keys()

    def fresh(self, name: str) -> tirx.Var:
        self.variables.append(tirx.Var(name, "int64"))
        return self.variables[-1]

    def declare(self, size: Any) -> Expr:
        """`of`, for an extent of a tensor from which its symbol may have to be read."""
        if self.knows(size):
            return self.of(size)
        formula = sympy.sympify(size)
        (symbol,) = formula.free_symbols - self._values.keys()
        offset, factor = formula.subs(symbol, 0), formula.coeff(symbol)  # all that export allows
        extent = self.fresh(str(symbol) + "_derived" * (formula != symbol))
        self._values[symbol] = tvm.sym.Analyzer().simplify(
            (extent - self.of(offset)) // self.of(factor)
        )
        self._values[formula] = extent
        return extent

    def define(self, size: Any, value: Expr) -> None:
        """For a size that PyTorch leaves open, as it depends on data."""
        if not self.knows(size):
            self._values[sympy.sympify(size)] = value

    def of(self, size: Any) -> Expr:
        formula = sympy.sympify(size)
        if formula in self._values:
            return self._values[formula]
        if formula in (sympy.true, sympy.false):
            return tirx.const(bool(formula), "bool")
        if formula.is_Integer:
            return tirx.const(int(formula), "int64")
        if formula.is_Number:
            return tirx.const(float(formula), "float64")
        if type(formula).__name__ not in _FUNCTIONS:
            raise ValueError(f"the size {formula} cannot be worked out")
        whole = _FUNCTIONS[type(formula).__name__](*map(self.of, formula.args))
        return tvm.sym.Analyzer().simplify(whole)
