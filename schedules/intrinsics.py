"""Tensor intrinsics for `sch.tensorize`. Each is registered when its name is first asked for."""

import re

from tirsched.schedules.tiles.intrinsics import copy as _copy
from tirsched.schedules.tiles.intrinsics.product import TensorCoreTile
from tirsched.schedules.tiles.tensor_cores import OPERAND_TYPES, instruction_depth
from tirsched.tir_kernels._options import HALF_DTYPES, multiple, one_of

__all__ = ["async_copy", "mma", "register", "wgmma"]

_TILE = re.compile(r"tirsched_(wgmma|mma)_m(\d+)n(\d+)k(\d+)_(\w+)_([abs]+|n)\b")
_COPY = re.compile(r"tirsched_async_copy_(\w+)")


def wgmma(
    n: int,
    dtype: str = "float16",
    *,
    depth: int | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    b_first: bool = False,
) -> TensorCoreTile:
    """A warpgroup's product of 64 rows and `n` columns, on sm_90. "float32" means tf32.

    `depth` is that of one instruction, 32 bytes of `dtype`, or 2 or 4 times that.
    """
    multiple("n", n, 16 if dtype == "int8" or transpose_b else 8, limit=256)
    one_of("dtype", dtype, list(OPERAND_TYPES))
    return _tile("wgmma", 64, n, dtype, depth, transpose_a, transpose_b, b_first)


def mma(
    m: int,
    n: int,
    dtype: str = "float16",
    *,
    depth: int | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    b_first: bool = False,
) -> TensorCoreTile:
    """A warp's product by `ldmatrix` and `mma.sync`, on sm_80 and later. Used as `wgmma` is."""
    multiple("m", m, 16, limit=64)
    multiple("n", n, 16, limit=64)
    one_of("dtype", dtype, [*HALF_DTYPES, "float32", "int8"])
    return _tile("mma", m, n, dtype, depth, transpose_a, transpose_b, b_first)


def _tile(kind: str, m: int, n: int, dtype: str, depth: int | None, *order: bool) -> TensorCoreTile:
    least = instruction_depth(dtype)
    one_of("depth", depth, [None, least, 2 * least, 4 * least])
    if any(order[:2]) and dtype not in HALF_DTYPES:
        raise ValueError(f"a transposed operand must be float16 or bfloat16, got {dtype}")
    return TensorCoreTile(kind, m, n, depth or least, dtype, *map(bool, order))


def async_copy(dtype: str = "float16") -> str:
    """16 aligned bytes from global to "shared.dyn" memory.

    It must be in one of a software pipeline's asynchronous stages, as only those wait for it.
    """
    one_of("dtype", dtype, list(OPERAND_TYPES))
    return _copy.async_copy(dtype)


def register(text: str) -> None:
    """Registers what a trace or a file of tuning records names. TVM needs that to load either."""
    for kind, m, n, depth, dtype, flags in set(_TILE.findall(text)):
        order = {"transpose_a": "a" in flags, "transpose_b": "b" in flags, "b_first": "s" in flags}
        sizes = [int(n)] if kind == "wgmma" else [int(m), int(n)]
        tile = globals()[kind](*sizes, dtype, depth=int(depth), **order)
        _ = tile.product, tile.fill, tile.store(), tile.store("global")
    for dtype in set(_COPY.findall(text)):
        async_copy(dtype)
