"""Wide loads and stores between registers and memory."""

from collections.abc import Sequence

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import dtype_of, static, u32

# TensorIR's own select takes no pointers.
_EITHER = """template <class T> __device__ __forceinline__ T* either(bool first, T* a, T* b) {
  return first ? a : b;
}
"""


def either(condition: Expr, a: Expr, b: Expr) -> Expr:
    """One of two addresses."""
    call = T.cuda.func_call("either", condition, a, b, source_code=_EITHER, return_type="handle")
    return ir.Call(call.op, call.args, ret_ty=a.ty)


def _shape(registers: Sequence[Expr]) -> str:
    kind = "f32" if dtype_of(registers[0]) == "float32" else "b32"
    return kind if len(registers) == 1 else f"v{len(registers)}.{kind}"


def load_global(registers: Sequence[Expr], first: Expr, streaming: bool = False) -> None:
    """From an element, or an address. `streaming` keeps what is read once from evicting L1."""
    address = tirx.address_of(first) if isinstance(first, ir.TensorLoad) else first
    hint = ".L1::no_allocate" if streaming else ""
    code.ptx(f"ld.global{hint}.{_shape(registers)}", *registers, address)


def store_global(
    first: ir.TensorLoad, registers: Sequence[Expr], wanted: Expr | bool = True
) -> None:
    """ptxas would sink the work on `registers` into a branch, so `wanted` is a predicate."""
    guard = {} if static(wanted) else {"pred": code.variable("wanted", wanted)}
    code.ptx(f"st.global.{_shape(registers)}", tirx.address_of(first), *registers, **guard)


def load_shared(address: Expr, count: int, dtype: str = "uint32", peer: bool = False) -> list[Expr]:
    registers = code.registers("loaded", count, dtype)
    code.ptx(f"ld.shared{'::cluster' * peer}.{_shape(registers)}", *registers, u32(address))
    return registers


def store_shared(address: Expr, values: Sequence[Expr]) -> None:
    code.ptx(f"st.shared.{_shape(values)}", u32(address), *values)


def prefetch(first: ir.TensorLoad, size: Value) -> None:
    """Starts moving bytes into L2 (Hopper). Unlike a load, it is safe before they are final."""
    code.ptx("cp.async.bulk.prefetch.L2.global", tirx.address_of(first), u32(size))
