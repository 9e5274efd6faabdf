"""Indexing for kernels over sequences. Positions are int32 until they address a tensor."""

from collections.abc import Callable
from typing import TypeAlias

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

Index: TypeAlias = Expr | int
Keep: TypeAlias = Callable[[Expr], Expr]  # may hold a value in a register


def _typed(dtype: str, value: Index) -> Expr:
    if isinstance(value, int | tirx.IntImm):
        return tirx.const(int(value), dtype)
    return value.astype(dtype)


def i32(value: Index) -> Expr:
    return _typed("int32", value)


def i64(value: Index) -> Expr:
    return _typed("int64", value)


def f32(value: Index) -> Expr:
    return _typed("float32", value)


def at(tensor: Buffer, *index: Index) -> ir.TensorLoad:
    return tirx.BufferLoad(tensor, [i64(one) for one in index])


def clamp(value: Expr, low: Index, high: Index) -> Expr:
    return tirx.min(tirx.max(value, i32(low)), i32(high))


def as_divisor(size: Expr) -> Expr:
    """`size`, or a huge number for 0.

    `max(size, 1)` is no guard: TVM drops it where a branch implies it, and then hoists the
    division out of that branch.
    """
    return (i64(size) - 1 & i64(2**62 - 1)) + 1


def span(offsets: Buffer | None, b: Expr, size: Expr, keep: Keep) -> tuple[Expr, Expr]:
    """The first and the count of sequence `b`'s tokens, among `size`."""
    if offsets is None:
        return i32(0), i32(size)
    first = keep(clamp(at(offsets, b), 0, size))
    return first, keep(keep(clamp(at(offsets, b + 1), first, size)) - first)
