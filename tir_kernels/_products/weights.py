"""Weights that are stored in fewer bits than the activations: their tensors, and their values."""

from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.tirx import Expr

from tirsched.tir_kernels._indexing import f32, i32
from tirsched.tir_kernels._options import multiple
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK, MX_GROUP, Q4_ZERO
from tirsched.tir_kernels._tensors import Parameter

KINDS = {"uint32": "q4", FP8: "fp8", "uint8": "mxfp4"}  # by the type of the values' tensor
Load = Callable[..., Expr]


def parameters(
    kind: str | None, names: tuple[str, str], leading: str, n: str, k: str
) -> Iterator[Parameter]:
    """The values, and then any scales. The arguments are words of a shape."""
    values, scales = names
    if kind is None:
        yield Parameter(values, f"{leading} {n} {k}")
    elif kind == "q4":
        yield Parameter(values, f"{leading} {n} {k}//8", "uint32")
        yield Parameter(scales, f"{leading} {n} {k}//group")
    elif kind == "fp8":
        yield Parameter(values, f"{leading} {n} {k}", FP8)
        blocks = " ".join(f"ceil_div({size},{FP8_BLOCK})" for size in (n, k))
        yield Parameter(scales, f"{leading} {blocks}", "float32")
    else:
        yield Parameter(values, f"{leading} {n} {k}//2", "uint8")
        yield Parameter(scales, f"{leading} {n} {k}//{MX_GROUP}", "uint8")


def check_depth(name: str, size: int, kind: str | None, group: int = 0) -> None:
    units = {None: 1, "q4": group, "fp8": 16, "mxfp4": MX_GROUP}
    multiple(name, size, units[kind], f"a group of {kind}")


def value(
    kind: str, values: Load, scales: Load, dtype: str, group: Expr | int, *index: Expr
) -> Expr:
    """The weight at `(*leading, n, k)`, in `dtype`."""
    *row, k = index
    if kind == "q4":
        shifted = values(*row, k // 8) >> (k % 8 * 4).astype("uint32")
        level = (shifted & tirx.const(15, "uint32")).astype(dtype)
        return (level - tirx.const(Q4_ZERO, dtype)) * scales(*row, k // group)
    if kind == "fp8":
        scale = scales(*row[:-1], row[-1] // FP8_BLOCK, k // FP8_BLOCK)
        return (f32(values(*index)) * scale).astype(dtype)
    nibble = i32(values(*row, k // 2)) >> i32(k % 2 * 4) & 15
    exponent, last = nibble >> 1 & 3, nibble & 1
    halves = tirx.Select(exponent < 1, last, (2 + last << exponent) >> 1)
    level = f32(tirx.Select(nibble < 8, halves, -halves)) * 0.5
    return (level * tirx.reinterpret("float32", i32(scales(*row, k // MX_GROUP)) << 23)).astype(
        dtype
    )
