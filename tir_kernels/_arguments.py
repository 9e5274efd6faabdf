"""Checks and conversions that every kernel's arguments share."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Integral

from tvm import te, tirx

HALF_DTYPES = ("float16", "bfloat16")
MAX_SIZE = 2**30  # leaves kernels room to round an int32 index up to a tile
MAX_ELEMENTS = 2**40  # beyond any GPU's memory, and far from where int64 overflows
IDENTITY = "tirsched.kernel"
PACKINGS = (False, True, "zeros")  # the last also clears the rows that no sequence owns


def size(name: str, value: object, limit: int = MAX_SIZE) -> tirx.IntImm:
    """A static extent. It is int64 because TVM's int32 offsets overflow silently."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
    return tirx.IntImm("int64", int(value))


def length(name: str, value: object, limit: int = MAX_SIZE) -> tirx.Expr:
    """An extent that `None` leaves symbolic."""
    return tirx.Var(name, "int64") if value is None else size(name, value, limit)


def total(name: str, batch: tirx.Expr, each: tirx.Expr) -> tirx.Expr:
    """Packed sequences hold `batch * each` tokens between them."""
    if isinstance(batch, tirx.IntImm) and isinstance(each, tirx.IntImm):
        return size(f"batch * {name}", int(batch) * int(each))
    return length(f"total_{name}", None)


def multiple(name: str, value: object, unit: int, of: str = "", limit: int = MAX_SIZE) -> None:
    if int(size(name, value, limit)) % unit:
        raise ValueError(
            f"{name} must be a multiple of {f'{of} ({unit})' if of else unit}, got {value}"
        )


def tensor(name: str, shape: Sequence[tirx.Expr | int], dtype: str) -> tirx.Buffer:
    require_allocatable(name, shape)
    extents = [e if isinstance(e, tirx.Expr) else tirx.IntImm("int64", int(e)) for e in shape]
    return tirx.decl_buffer(extents, dtype, name, layout=None)


def placeholder(shape: Sequence[tirx.Expr], dtype: str, name: str) -> te.Tensor:
    require_allocatable(name, shape)
    return te.placeholder(shape, dtype, name)


def require_allocatable(name: str, shape: Sequence[tirx.Expr | int]) -> None:
    if math.prod(int(e) for e in shape if isinstance(e, tirx.IntImm | int)) > MAX_ELEMENTS:
        extents = ", ".join(str(getattr(extent, "value", extent)) for extent in shape)
        raise ValueError(f"{name} must have at most {MAX_ELEMENTS} elements, got [{extents}]")


def one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, got {value!r}")


def identified(func: tirx.PrimFunc, kernel: str, arguments: Mapping[str, object]) -> tirx.PrimFunc:
    """Notes how `func` was made, for the rules that do not match by structure."""
    return func.with_attr(IDENTITY, f"{kernel} {json.dumps(arguments, default=lambda v: v.item())}")


def rounded(tensor: te.Tensor, dtype: str) -> te.Tensor:
    """The output stage: a float32 result rounded once."""
    require_allocatable("out", tensor.shape)
    return te.compute(tensor.shape, lambda *index: tensor(*index).astype(dtype), name="out")
