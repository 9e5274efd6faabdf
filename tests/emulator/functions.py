"""Floating-point functions as a GPU works them out under `--use_fast_math`, which TVM passes."""

import math

import ml_dtypes
import numpy as np

from tirsched.schedules.core.quick import ERFC_TERMS

_TINY = np.float32(2.0**-126)


def _single(x):
    """Rounded to float32, with subnormal numbers flushed to zero."""
    x = np.asarray(x).astype(np.float32)
    return np.where(abs(x) < _TINY, np.copysign(np.float32(0), x), x).astype(np.float64)


def _to_bits(x, bits):
    """Cut toward zero, so that a whole result that went through it is a little short."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.trunc(fraction * 2.0**bits) / 2.0**bits, exponent)


def _ex2(x):
    return _single(np.exp2(_single(x)))


def _lg2(x):
    """Its error is absolute, so it has no digits left near 1."""
    return _single(np.round(np.log2(_single(x)) * 2.0**22) / 2.0**22)


def _exp(x):
    return _ex2(x * np.float32(math.log2(math.e)))


def _turning(function):
    """The angle is first rounded to float32 turns, and the error is absolute."""

    def approximate(x):
        turns = _single(x * np.float32(1 / math.tau))
        return np.round(function(turns % 1 * math.tau) * 2.0**21) / 2.0**21

    return approximate


def divide(a, b):
    """A product with the reciprocal, which is 0 for a divisor over 2^126."""
    return _single(a * _single(_to_bits(1 / np.asarray(b, np.float64), 24)))


def _quick_tanh(x):
    formula = _single(1 - divide(2, _single(1 + _ex2(x * 2 * math.log2(math.e)))))
    return np.where(abs(x) < 0.008, x, formula)


def _quick_erfc(x):
    tail = _ex2(_single(np.polyval(ERFC_TERMS, abs(x))) * abs(x))
    return np.where(x < 0, 2 - tail, tail)


_sin, _cos = _turning(np.sin), _turning(np.cos)
_ACCURATE = {
    "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10**x, "log": np.log, "log2": np.log2,
    "log10": np.log10, "log1p": np.log1p, "expm1": np.expm1, "sin": np.sin, "cos": np.cos,
    "tan": np.tan, "tanh": np.tanh, "pow": np.power, "sqrt": np.sqrt, "fmod": np.fmod,
    "rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf), "fabs": np.abs, "floor": np.floor,
    "ceil": np.ceil, "trunc": np.trunc, "nearbyint": np.rint, "isnan": np.isnan,
    "likely": lambda x: x,
}  # fmt: skip
# TensorIR's functions.
BUILT_IN = _ACCURATE | {
    "exp": _exp,
    "exp2": _ex2,
    "exp10": lambda x: _ex2(x * np.float32(math.log2(10))),
    "log": lambda x: _lg2(x) * math.log(2),
    "log2": _lg2,
    "log10": lambda x: _lg2(x) * math.log10(2),
    "pow": lambda x, y: _ex2(y * _lg2(x)),
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: divide(_sin(x), _cos(x)),
    "tanh": lambda x: _to_bits(np.tanh(x), 17),  # tests/test_math.py holds the GPU to this
    "sigmoid": lambda x: divide(1, 1 + _exp(-x)),
}
# Those that CUDA code calls by name.
BY_NAME = {
    **{f"__nv_{name}f": function for name, function in _ACCURATE.items()},
    **{f"{name}f": function for name, function in BUILT_IN.items()},
    "__fdiv_rn": np.divide,
    "__fsqrt_rn": np.sqrt,
    "bfloat16_bits": lambda x: np.asarray(x).astype(ml_dtypes.bfloat16).view(np.uint16),
    "max_or_nan": np.maximum,
    "min_or_nan": np.minimum,
    "quick_tanh": _quick_tanh,
    "quick_erfc": _quick_erfc,
    "__fdividef": divide,
    "divide_full_range": lambda a, b: a * _to_bits(1 / b, 24),
}
