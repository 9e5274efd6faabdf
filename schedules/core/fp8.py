"""fp8 where TVM has no such type: on the CPU, and on GPUs before sm_89.

TVM then works in float32, but converts wrongly: 0 becomes 2^-7, in CUDA a negative value is 65,536
times too large, and a cast to fp8 rounds nothing. So values are converted here, by their bits.
"""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels import _e4m3
from tirsched.tir_kernels._products.quantize import FP8

NATIVE_ARCH = 89
_Conversion = Callable[[Expr], Expr]


def _from_e5m2(byte: Expr) -> Expr:
    """It is the upper byte of a float16."""
    return ex.cast("float32", tirx.reinterpret("float16", ex.cast("uint16", ex.u32(byte) << 8)))


def _to_e5m2(value: Expr) -> Expr:
    bits = ex.i32(tirx.reinterpret("uint16", ex.cast("float16", value)))
    nearest = bits + 0x7F + (bits >> 8 & 1) >> 8
    return ex.cast("uint8", tirx.Select(tirx.isnan(value), 0x7F, nearest))


_DECODED: dict[str, _Conversion] = {FP8: _e4m3.decoded, "float8_e5m2": _from_e5m2}
_ENCODED: dict[str, _Conversion] = {FP8: _e4m3.encoded, "float8_e5m2": _to_e5m2}


def has_fp8(func: tirx.PrimFunc) -> bool:
    nodes = ex.find(func.body, (ir.TensorLoad, tirx.Cast))
    return any(ex.dtype_of(node) in _DECODED for node in nodes)


def with_exact_fp8(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each fp8 value becomes a cast of a float32 that already is one, which TVM then drops."""
    if not has_fp8(func):
        return func
    stored, as_bytes = set(func.params), dict[Expr, Expr]()

    def exact(element: Expr) -> Expr:
        dtype = ex.dtype_of(element)
        decoded = _DECODED[dtype](tirx.reinterpret("uint8", element))
        as_bytes[value := tirx.Cast(dtype, decoded)] = element
        return value

    def converted(node: Any) -> Any:
        if isinstance(node, ir.Call):  # these two look at an element as it lies in memory
            looks = ex.function_name(node) in ("address_of", "reinterpret")
            return (
                ex.replace(node, tirx.Cast, as_bytes)
                if looks and node.args[0] in as_bytes
                else node
            )
        dtype = ex.dtype_of(node.value if isinstance(node, tirx.BufferStore) else node)
        if dtype not in _DECODED:
            return node
        if isinstance(node, tirx.Cast):
            return exact(_rounded(dtype, node.value))
        if isinstance(node, ir.TensorLoad):  # TVM widens the function's own buffers
            return exact(node) if node.source in stored else node
        if node.buffer not in stored or ex.function_name(node.value) == "reinterpret":
            return node
        value = as_bytes.get(node.value, _rounded(dtype, node.value))
        return tirx.BufferStore(node.buffer, value, node.indices)

    kinds = ir.TensorLoad, tirx.Cast, ir.Call, tirx.BufferStore
    return func.with_body(ex.rewrite(func.body, kinds, converted))


def _rounded(dtype: str, value: Expr) -> Expr:
    return tirx.reinterpret(dtype, _ENCODED[dtype](ex.cast("float32", value)))
