"""Score and mask expressions as text, which labels and caches hold, and as TensorIR.

The text is JSON: a number, an argument's name, or `[operation, operand...]`. A load is
`["load", number of the tensor, index...]`. Values are float32, int64 or bool, and mix as in
PyTorch.
"""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels._indexing import at

INDICES = ("b", "h", "i", "j")  # the sequence, the head, the query and the key
FUNCTIONS = ["ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log1p", "log2", "rsqrt"]
FUNCTIONS += ["sigmoid", "sin", "sqrt", "tanh"]
Load = Callable[[int, list[Expr]], Expr]


def _kind(value: Expr) -> str:
    return kind_of(str(value.ty.dtype))


def kind_of(dtype: str) -> str:
    return "float32" if "float" in dtype else "bool" if "bool" in dtype else "int64"


def _as(kind: str, value: Expr) -> Expr:
    if kind == "bool" and _kind(value) != kind:
        return tirx.NE(value, tirx.const(0, _kind(value)))
    return value.astype(kind)


def _promoted(function: Callable[..., Expr], least: str = "int64") -> Callable[..., Expr]:
    def call(*values: Expr) -> Expr:
        kind = max(least, *map(_kind, values), key=["bool", "int64", "float32"].index)
        return function(*(_as(kind, value) for value in values))

    return call


def _bitwise(logical: Callable[..., Expr], by_bits: Callable[..., Expr]) -> Callable[..., Expr]:
    return _promoted(lambda *v: (logical if _kind(v[0]) == "bool" else by_bits)(*v), "bool")


def _power(base: Expr, exponent: Expr) -> Expr:
    """A small whole power is a product, so that an integer's stays an integer."""
    if isinstance(exponent, tirx.IntImm) and 0 < exponent.value <= 4:
        return base * _power(base, exponent - 1) if exponent.value > 1 else base
    return tirx.pow(_as("float32", base), _as("float32", exponent))


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{name: _promoted(getattr(tirx, name), "float32") for name in FUNCTIONS},
    **{name: _promoted(getattr(tirx, name)) for name in ("abs", "min", "max")},
    **{name: _promoted(getattr(tirx, name)) for name in ("truncdiv", "truncmod")},
    **{n: _promoted(getattr(tirx, n.upper())) for n in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{n: _promoted(getattr(operator, n)) for n in ("add", "sub", "mul", "floordiv", "mod")},
    **{name: _promoted(getattr(operator, name)) for name in ("neg", "lshift", "rshift")},
    "truediv": _promoted(tirx.Div, "float32"),
    "pow": _power,
    "and": _bitwise(tirx.And, operator.and_),
    "or": _bitwise(tirx.Or, operator.or_),
    "xor": _bitwise(tirx.NE, operator.xor),
    "invert": _bitwise(tirx.Not, operator.invert),
    "where": lambda c, a, b: _promoted(lambda *v: tirx.Select(_as("bool", c), *v), "bool")(a, b),
    "float32": lambda value: _as("float32", value),
    "int64": lambda value: _as("int64", value),
    "bool": lambda value: _as("bool", value),
}


def expression(tree: Any, arguments: Mapping[str, Expr], load: Load) -> Expr:
    if isinstance(tree, str):
        return arguments[tree]
    if not isinstance(tree, list | tuple):
        return tirx.const(tree, {bool: "bool", int: "int64", float: "float32"}[type(tree)])
    name, *rest = tree
    operands = [expression(one, arguments, load) for one in rest[name == "load" :]]
    value = load(rest[0], operands) if name == "load" else _OPERATIONS[name](*operands)
    return value.astype(_kind(value))


def from_text(
    name: str, text: str, arguments: Mapping[str, Expr], tensors: Sequence[Buffer], guarded: bool
) -> Expr:
    """A negative index counts from the end. If `guarded`, one out of range reads 0."""

    def load(number: int, index: list[Expr]) -> Expr:
        tensor = tensors[number]
        if len(index) != len(tensor.shape) or {*map(_kind, index)} - {"int64"}:
            wanted = f"{len(tensor.shape)} integer indices"
            raise ValueError(f"{name} must read its tensor {number} with {wanted}")
        index = [tirx.Select(i < 0, i + n, i) for i, n in zip(index, tensor.shape, strict=True)]
        inside = [tirx.all(i >= 0, i < n) for i, n in zip(index, tensor.shape, strict=True)]
        if not guarded or not inside:
            return at(tensor, *index)
        return tirx.if_then_else(tirx.all(*inside), at(tensor, *index), tirx.const(0, tensor.dtype))

    try:
        value = expression(json.loads(text), arguments, load)
    except (json.JSONDecodeError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be a function that can be traced: {error}") from None
    if name == "mask_mod" and _kind(value) != "bool":
        raise ValueError(f"mask_mod must return a bool, got {_kind(value)}")
    return value if name == "mask_mod" else _as("float32", value)


def mentions(text: str | None, word: str) -> bool:
    return text is not None and f'"{word}"' in text
