"""Element-wise operators. 16-bit values are worked on in float32, and rounded once."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, tirx
from tvm.tirx import Expr, Select

from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, converts, dtype_name, is_tensor
from tirsched.schedules.core.accuracy import libm
from tirsched.schedules.core.expr import dtype_of

Formula = Callable[..., Expr]


def pointwise(call: Call, formula: Formula, arguments: list[Any], *dtypes: str) -> relax.Expr:
    """`formula` gets each number, and each tensor's element, cast through `dtypes`."""
    tensors = list(dict.fromkeys(filter(is_tensor, arguments)))

    def element(at: el.Index, *inputs: Any) -> Expr:
        elements = {t: el.broadcast(x, at) for t, x in zip(tensors, inputs, strict=True)}

        def operand(value: Any) -> Any:
            if value is None or isinstance(value, str):
                return value
            return functools.reduce(el.cast, dtypes, elements[value] if is_tensor(value) else value)

        return el.cast(formula(*map(operand, arguments)), call.dtype)

    return call.compute(element, *tensors)


def _arithmetic(formula: Formula, call: Call, *arguments: Any) -> relax.Expr:
    return pointwise(call, formula, [*arguments], el.working_type(call.dtype))


def _comparison(formula: Formula, call: Call, *arguments: Any) -> relax.Expr:
    """Operands are rounded to their common type first, as PyTorch's are."""
    given = [_EXAMPLES.get(type(value), value) for value in call.examples]
    common = dtype_name(torch.result_type(given[0], given[-1]))
    return pointwise(call, formula, [*arguments], common, el.working_type(common))


def _logical(formula: Formula, call: Call, *arguments: Any) -> relax.Expr:
    return pointwise(call, formula, [*arguments], "bool")


@converts("where.self")
def _where(call: Call, condition: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    def element(at: el.Index, *inputs: Any) -> Expr:
        taken, *sides = (el.broadcast(x, at) for x in inputs)
        return Select(el.cast(taken, "bool"), *(el.cast(side, call.dtype) for side in sides))

    return call.compute(element, condition, a, b)


@converts("bitwise_not")
def _bitwise_not(call: Call, x: relax.Expr) -> relax.Expr:
    return (
        _logical(tirx.Not, call, x) if call.dtype == "bool" else _arithmetic(operator.inv, call, x)
    )


def _like(x: Expr, value: float) -> Expr:
    return el.constant(value, dtype_of(x))


def _is_float(x: Expr) -> bool:
    return el.is_float(dtype_of(x))


def _unfolded(x: Expr) -> Expr:
    """TVM would fold `0 * y` and `0 / y` to 0 even for NaN, and raises on `y / 0`."""
    return libm("fabs", x) if isinstance(x, tirx.FloatImm) and x.value == 0 else x


def _on_floats(function: Formula) -> Formula:
    return lambda x: function(x) if _is_float(x) else x


def _nonzero(b: Expr) -> Expr:
    """PyTorch raises on an integer divisor of 0, where a CPU would end the process."""
    return Select(tirx.EQ(b, _like(b, 0)), _like(b, 1), b)


def _fmod(a: Expr, b: Expr) -> Expr:
    return libm("fmod", a, b) if _is_float(a) else tirx.truncmod(a, _nonzero(b))


def _signs_differ(rest: Expr, b: Expr) -> Expr:
    return tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    if not _is_float(a):
        return tirx.floormod(a, _nonzero(b))
    rest = _fmod(a, b)
    return Select(_signs_differ(rest, b), rest + b, rest)


def _divide(a: Expr, b: Expr, mode: str | None = None) -> Expr:
    if not _is_float(a):
        return (tirx.floordiv if mode == "floor" else tirx.truncdiv)(a, _nonzero(b))
    a, b = _unfolded(a), _unfolded(b)
    if mode != "floor":
        return tirx.trunc(a / b) if mode else a / b
    # floor(a / b) is one too high where the quotient rounds up to a whole number.
    rest = _fmod(a, b)
    whole = tirx.nearbyint((a - rest) / b) - _signs_differ(rest, b).astype(dtype_of(a))
    return Select(el.equal(b, _like(b, 0)), a / b, whole)


def _power(base: Expr, exponent: Expr) -> Expr:
    if _is_float(base):
        return tirx.call_intrin(dtype_of(base), "tirx.pow", base, exponent)  # `power` would warn
    one = _like(base, 1)
    # Past 127 only 0, 1 and -1 do not overflow, and for those the last bit decides.
    bits = Select(tirx.any(exponent < 0, exponent > 127), (exponent & one) + 126, exponent)
    result, square = one, base
    for bit in range(int(exponent).bit_length() if _is_small(exponent) else 7):
        result *= Select(tirx.EQ(bits >> bit & one, one), square, one)
        square *= square
    return Select(tirx.all(exponent < 0, tirx.NE(tirx.abs(base), one)), _like(base, 0), result)


def _is_small(exponent: Expr) -> bool:
    return isinstance(exponent, tirx.IntImm) and 0 <= int(exponent) < 128


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else el.maximum(x, low)
    return x if high is None else el.minimum(x, high)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which loses no digits
        inner = x + x * x * x * _like(x, 0.044715)
        return x * tirx.sigmoid(inner * _like(x, math.sqrt(8 / math.pi)))
    return x * _like(x, 0.5) * (tirx.erf(x * _like(x, math.sqrt(0.5))) + _like(x, 1))


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return Select(x > 0, x * scale, libm("expm1", x * input_scale) * (alpha * scale))


def _shift(shift: Formula, beyond: Formula) -> Formula:
    def shifted(a: Expr, b: Expr) -> Expr:
        width = 64 if dtype_of(a).endswith("64") else 32
        return Select(tirx.all(b >= 0, b < width), shift(a, b & _like(b, width - 1)), beyond(a))

    return shifted


def _differs(a: Expr, b: Expr) -> Expr:
    return tirx.Not(el.equal(a, b))


def _mirrored(order: Formula) -> Formula:
    return lambda a, b: order(b, a)


def _is_infinite(x: Expr) -> Expr:
    return _is_float(x) and el.equal(tirx.abs(x), _like(x, math.inf))


def _with_scalars(names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


_EXAMPLES: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
_BUILT_IN = "acos acosh asin asinh atan atan2 atanh cos cosh erf exp exp2 log log10 log1p log2"
_BUILT_IN += " rsqrt sigmoid sin sinh sqrt tan tanh"
_FUNCTIONS: dict[str, Formula] = {
    **{name: getattr(tirx, name) for name in _BUILT_IN.split()},
    **{name: functools.partial(libm, name) for name in ("erfc", "expm1", "hypot", "lgamma")},
    **{name: _on_floats(getattr(tirx, name)) for name in ("ceil", "floor", "trunc")},
}
_ARITHMETIC: dict[str, Formula] = {
    "round": _on_floats(tirx.nearbyint),
    "abs": tirx.abs,
    "neg": operator.neg,
    "reciprocal": lambda x: _like(x, 1) / x,
    "sign": lambda x: Select(x > 0, _like(x, 1), Select(x < 0, _like(x, -1), _like(x, 0))),
    "relu": lambda x: Select(x < 0, _like(x, 0), x),
    "leaky_relu": lambda x, slope: Select(x > 0, x, x * slope),
    "elu": _elu,
    "gelu": _gelu,
    "clamp clamp.Tensor hardtanh": _clamp,
    "maximum": el.maximum,
    "minimum": el.minimum,
    "pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor": _power,
    _with_scalars("add"): lambda a, b, alpha: a + b * alpha,
    _with_scalars("sub"): lambda a, b, alpha: a + b * -alpha,  # TVM folds `a - a`, also for NaN
    _with_scalars("mul"): lambda a, b: _unfolded(a) * _unfolded(b),
    _with_scalars("div") + " true_divide.Tensor div.Tensor_mode div.Scalar_mode": _divide,
    _with_scalars("copysign"): functools.partial(libm, "copysign"),
    _with_scalars("fmod"): _fmod,
    _with_scalars("remainder"): _remainder,
    _with_scalars("bitwise_and"): operator.and_,
    _with_scalars("bitwise_or"): operator.or_,
    _with_scalars("bitwise_xor"): operator.xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar "
    + _with_scalars("__lshift__"): _shift(operator.lshift, lambda a: _like(a, 0)),
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar "
    + _with_scalars("__rshift__"): _shift(operator.rshift, lambda a: -(a < 0).astype(dtype_of(a))),
}
_COMPARISONS: dict[str, Formula] = {
    _with_scalars("eq"): el.equal,
    _with_scalars("ne"): _differs,
    _with_scalars("lt"): el.less,
    _with_scalars("le"): el.at_most,
    _with_scalars("gt"): _mirrored(el.less),
    _with_scalars("ge"): _mirrored(el.at_most),
    "isnan": el.is_nan,
    "isinf": _is_infinite,
}
_LOGICAL: dict[str, Formula] = {
    "logical_not": tirx.Not,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_xor": lambda a, b: tirx.NE(el.cast(a, "int32"), el.cast(b, "int32")),
}
for _kind, _table in (
    (_arithmetic, _FUNCTIONS | _ARITHMETIC),
    (_comparison, _COMPARISONS),
    (_logical, _LOGICAL),
):
    for _names, _formula in _table.items():
        converts(_names)(functools.partial(_kind, _formula))
