"""The gated activations between an expert's two products."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

_CLAMP, _SLOPE = 7.0, 1.702  # gpt-oss's


def _clamped(gate: Expr, up: Expr) -> Expr:
    gate = tirx.Select(gate > _CLAMP, _CLAMP, gate)  # unlike `min`, it passes NaN on
    up = tirx.Select(up > _CLAMP, _CLAMP, tirx.Select(up < -_CLAMP, -_CLAMP, up))
    return gate * tirx.sigmoid(gate * _SLOPE) * (up + 1.0)


def _gelu_tanh(gate: Expr, up: Expr) -> Expr:
    inner = gate * (1.0 + gate * gate * 0.044715) * math.sqrt(8 / math.pi)
    return gate * tirx.sigmoid(inner) * up


# From the gate's and the other product's float32 sums.
ACTIVATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "silu": lambda gate, up: gate * tirx.sigmoid(gate) * up,
    "gelu": lambda gate, up: gate * (0.5 + tirx.erf(gate * math.sqrt(0.5)) * 0.5) * up,
    "gelu_tanh": _gelu_tanh,
    "clamped": _clamped,
}
