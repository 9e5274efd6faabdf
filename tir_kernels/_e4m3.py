"""e4m3 by its bits. TVM's own casts differ between targets, and some GPUs have none."""

from tvm import tirx
from tvm.tirx import Expr

LARGEST = 448.0
_NAN, _SIGN = 0x7F, 0x80
_DROPPED = 20  # of float32's fraction bits
_REBIASED = (127 - 7) << 3
_LEAST_NORMAL, _STEPS_IN_ONE = 2.0**-6, 512.0  # below the former, values step evenly


def encoded(value: Expr) -> Expr:
    """The nearest byte to a float32, ties to even. What is too large becomes the largest."""
    size = tirx.min(tirx.abs(value), tirx.const(LARGEST, "float32"))
    bits = tirx.reinterpret("int32", size)
    normal = (bits + (2 ** (_DROPPED - 1) - 1) + (bits >> _DROPPED & 1) >> _DROPPED) - _REBIASED
    small = tirx.nearbyint(size * _STEPS_IN_ONE).astype("int32")
    byte = tirx.Select(tirx.isnan(value), _NAN, tirx.Select(size < _LEAST_NORMAL, small, normal))
    return (byte | tirx.reinterpret("int32", value) >> 24 & _SIGN).astype("uint8")


def decoded(byte: Expr) -> Expr:
    """In float32."""
    bits = byte.astype("int32") & _NAN
    normal = tirx.reinterpret("float32", bits + _REBIASED << _DROPPED)
    size = tirx.Select(bits < 8, bits.astype("float32") * (1 / _STEPS_IN_ONE), normal)
    size = tirx.Select(bits < _NAN, size, tirx.const(float("nan"), "float32"))
    return tirx.Select(byte.astype("int32") < _SIGN, size, -size)
