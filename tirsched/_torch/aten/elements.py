"""Single values, with PyTorch's meaning for casts, NaN and overflow."""

import math
from typing import Any

import torch
import tvm
from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core.expr import dtype_of

Index = tuple[Expr, ...]
_NAN_BITS = {"int32": 0x7FC << 20, "int64": 0x7FF8 << 48}  # above those of infinity


def is_float(dtype: str) -> bool:
    return "float" in dtype


def working_type(dtype: str) -> str:
    """What arithmetic on `dtype` runs in. PyTorch calls it the opmath type."""
    if is_float(dtype):
        return dtype if dtype == "float64" else "float32"
    return dtype if tvm.DataType(dtype).bits >= 32 else "int32"


def constant(value: float, dtype: str) -> Expr:
    """It wraps around or overflows as in PyTorch, where TVM would raise."""
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return tirx.const(exact.to(getattr(torch, dtype)).item(), dtype)


def cast(value: Any, dtype: str) -> Expr:
    if isinstance(value, int | float):
        return constant(value, dtype)
    value = value.asobject() if hasattr(value, "asobject") else value
    source = dtype_of(value)
    if source == dtype:
        return value
    if source != working_type(source) and (is_float(source) or is_float(dtype)):
        return cast(tirx.Cast(working_type(source), value), dtype)
    if dtype == "bool":
        return tirx.Not(equal(value, constant(0, source)))
    if dtype != working_type(dtype) and source != working_type(dtype):
        value = tirx.Cast(working_type(dtype), value)
    return tirx.Cast(dtype, value)


def is_nan(*values: Expr) -> Expr:
    """Whether any is. TVM simplifies comparisons as if there were no NaN, so this is said apart."""
    floats = [v for v in values if is_float(dtype_of(v)) and not isinstance(v, tirx.FloatImm)]
    known = any(isinstance(v, tirx.FloatImm) and math.isnan(v.value) for v in values)
    return tirx.any(tirx.const(known, "bool"), *map(tirx.isnan, floats))


def equal(a: Expr, b: Expr) -> Expr:
    return tirx.all(tirx.Not(is_nan(a, b)), tirx.EQ(a, b))


def less(a: Expr, b: Expr) -> Expr:
    return tirx.all(tirx.Not(is_nan(a, b)), a < b)


def at_most(a: Expr, b: Expr) -> Expr:
    return tirx.all(tirx.Not(is_nan(a, b)), a <= b)


def maximum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(is_nan(a, b), a + b, tirx.max(a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(is_nan(a, b), a + b, tirx.min(a, b))


def rank_key(value: Expr, descending: bool = False, nan_last: bool = True) -> Expr:
    """An integer that sorts as `value` does, NaN included."""
    value = cast(value, working_type(dtype_of(value)))
    if not is_float(dtype_of(value)):
        key = value.astype("int64") if dtype_of(value).startswith("uint") else value
        return ~key if descending else key
    bits = tirx.reinterpret(dtype_of(value).replace("float", "int"), value)
    size = bits & tirx.max_value(dtype_of(bits))
    nan = tirx.const(_NAN_BITS[dtype_of(bits)], dtype_of(bits))
    key = tirx.Select(bits < 0, size, -size) if descending else tirx.Select(bits < 0, -size, size)
    return tirx.Select(is_nan(value), nan if nan_last else -nan, key)


def from_rank_key(key: Expr, dtype: str, descending: bool = False) -> Expr:
    if not is_float(dtype):
        return cast(~key if descending else key, dtype)
    size = tirx.reinterpret(working_type(dtype), tirx.max(key, -key))
    return cast(tirx.Select(key > 0 if descending else key < 0, -size, size), dtype)


def broadcast(tensor: Any, at: Index) -> Expr:
    """The element of a `te.Tensor` that broadcasting puts at `at`."""
    places = zip(at[len(at) - len(tensor.shape) :], tensor.shape, strict=True)
    return tensor(*(i64(0) if is_one(size) else place for place, size in places))


def is_one(extent: Any) -> bool:
    return isinstance(extent, int | tirx.IntImm) and int(extent) == 1


def is_empty(shape: Any) -> bool:
    return any(isinstance(size, int | tirx.IntImm) and int(size) == 0 for size in shape)


def i64(value: Any) -> Expr:
    return cast(value, "int64")


def clamped(index: Expr, size: Expr) -> Expr:
    return tirx.min(tirx.max(index, i64(0)), size - 1)


def with_axis(at: Index, axis: int, *places: Any) -> Index:
    """`at` with `places` instead of its entry for `axis`."""
    return (*at[:axis], *places, *at[axis + 1 :])
