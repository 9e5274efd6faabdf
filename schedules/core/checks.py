"""What a scheduled function checks on the host before it launches anything."""

import math

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE


def argument_checks(func: tirx.PrimFunc) -> list[Stmt]:
    """TVM checks types, shapes and strides, but neither alignment nor the range of a size."""
    tensors = [p for p in func.params if not isinstance(p.ty, ir.PrimType | ir.PointerType)]
    sizes = dict.fromkeys(ex.find([tensor.shape for tensor in tensors], tirx.Var))
    checks = [
        host_check(ex.i64(size) <= MAX_SIZE, f"{size.name} must be at most {MAX_SIZE}")
        for size in sizes
    ]
    for tensor in tensors:
        if (alignment := _alignment(tensor)) > ex.item_bytes(tensor.dtype):
            # TVM's passes fail on a cast from a pointer, but C's `labs` returns its value.
            address = tirx.call_pure_extern("int64", "labs", tensor.data)
            message = f"{tensor.name} must start at a multiple of {alignment} bytes"
            checks.append(host_check(address % alignment < 1, message))
    return checks


def tile_check(tiles: Expr) -> Stmt:
    """A grid's size and a tile's number are 32 bits wide."""
    message = f"the output is too large: it makes over {MAX_SIZE} tiles"
    return host_check(ex.simplify(tiles <= MAX_SIZE), message)


def _alignment(tensor: Buffer) -> int:
    """Wide loads rely on every row starting as well aligned as the rows' length allows."""
    if not tensor.shape or str(tensor.dtype) in ("int32", "int64"):  # ids are read one by one
        return 1
    row = (ex.static(tensor.shape[-1]) or 1) * ex.item_bytes(tensor.dtype)
    return math.gcd(row, tensor.data_alignment, 16)
