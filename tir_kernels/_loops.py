"""Plain loops, for kernels whose bounds are data and so have no tensor expression."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.tir_kernels._indexing import at


def each(name: str, count: Expr | int, body: Callable[[Expr], Stmt]) -> Stmt:
    counter = tirx.Var(name, "int32")
    extent = tirx.const(count, "int32") if isinstance(count, int) else count.astype("int32")
    return tirx.For(counter, tirx.const(0, "int32"), extent, tirx.ForKind.SERIAL, body(counter))


def grid(counts: Sequence[Expr | int], body: Callable[..., Stmt]) -> Stmt:
    """A nest of loops, whose counters `body` receives from the outermost."""
    if not counts:
        return body()
    return each("i", counts[0], lambda counter: grid(counts[1:], partial(body, counter)))


def when(condition: Expr, body: Stmt) -> Stmt:
    return tirx.IfThenElse(condition, body, None)


def host_check(condition: Expr, message: str) -> Stmt:
    # The Python wrapper misnames its first two arguments.
    return tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)])


def in_order(*steps: Stmt) -> Stmt:
    return tirx.SeqStmt(list(steps)) if len(steps) > 1 else steps[0]


def assign(target: ir.TensorLoad, value: Expr) -> Stmt:
    return tirx.BufferStore(target.source, value, target.indices)


def clear(tensor: Buffer) -> Stmt:
    zero = tirx.const(0, str(tensor.dtype))
    return grid(list(tensor.shape), lambda *index: assign(at(tensor, *index), zero))


def scratch(name: str, size: int, dtype: str = "float32") -> Buffer:
    return tirx.decl_buffer((size,), dtype, name, scope="local", layout=None)


def function(tensors: Sequence[Buffer], buffers: Sequence[Buffer], body: Stmt) -> tirx.PrimFunc:
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=list(buffers))
    attributes = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    return tirx.PrimFunc(tensors, s_tir.SBlockRealize([], True, root)).with_attr(attributes)
