"""Emits TensorIR statements from ordinary Python, so that parts can be functions and classes.

Python loops unroll; `loop` and `when` stay in the kernel. Indices are int32 until they address
a tensor. They are never unsigned, because TVM simplifies unsigned arithmetic as if it were signed.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, Stmt, Var
from tvm_ffi import ObjectConvertible

from tirsched.schedules.core.blocks import sequence
from tirsched.schedules.core.expr import cast, dtype_of, i32, rewrite, static

Value: TypeAlias = Expr | int
# TVM multiplies a constant count by the body's size in 32 bits, and unrolls if that overflows.
_LONGEST_CONSTANT_LOOP = 2**16
_SHORTEST_UNROLLED = 8  # fewer statements cost TVM less than a loop does
_TAKEN = "taken"
_current: ContextVar[list[Stmt]] = ContextVar("statements")


@contextmanager
def recording() -> Iterator[list[Stmt]]:
    """Collects what is emitted inside."""
    statements: list[Stmt] = []
    token = _current.set(statements)
    try:
        yield statements
    finally:
        _current.reset(token)


def emit(item: Stmt | Expr) -> None:
    _current.get().append(item if isinstance(item, Stmt) else tirx.Evaluate(item))


@contextmanager
def nested(wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
    with recording() as body:
        yield
    emit(wrap(sequence(body)))


def when(condition: Expr | bool) -> AbstractContextManager[None]:
    known = static(condition)
    if known is None:
        # TVM would simplify the whole condition again for each register that is used under it.
        condition = variable("holds", condition)
        return nested(lambda body: tirx.IfThenElse(condition, body, None))
    return nested(lambda body: body if known else tirx.Evaluate(0))


def otherwise() -> AbstractContextManager[None]:
    """The `else` of the `when` just closed, whose condition must not be a constant."""
    branch = _current.get().pop()
    return nested(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))


@contextmanager
def loop(count: Value, name: str, unroll: bool = True) -> Iterator[Expr]:
    """`unroll=False` also stops the CUDA compiler from unrolling."""
    counter = Var(name, "int32")
    if (static(i32(count)) or 0) > _LONGEST_CONSTANT_LOOP:
        count = variable("turns", i32(count))
    notes = {} if unroll else {"disable_unroll": True}
    kind = tirx.ForKind.SERIAL
    with nested(lambda body: tirx.For(counter, i32(0), i32(count), kind, body, None, notes)):
        yield counter


@contextmanager
def unrolled(count: int, name: str) -> Iterator[Expr]:
    """The CUDA compiler unrolls it, so it may index registers through `nth`.

    A Python loop ends as the same machine code, but TVM then takes `count` times as long over it.
    """
    counter, notes = Var(name, "int32"), {"pragma_unroll_explicit": 0}
    kind = tirx.ForKind.UNROLLED
    with nested(lambda body: tirx.For(counter, i32(0), i32(count), kind, body, None, notes)):
        yield counter


def each(count: int) -> Iterator[Expr]:
    """`unrolled`, as the subject of a `for`."""
    with unrolled(count, "step") as counter:
        yield counter


def nth(run: Sequence[ir.TensorLoad], index: Value) -> ir.TensorLoad:
    """`run[index]`, for neighbours from one call of `registers`."""
    *outer, first = run[0].indices
    return tirx.BufferLoad(run[0].source, [*outer, first + index])


def copy_registers(targets: Sequence[ir.TensorLoad], sources: Sequence[ir.TensorLoad]) -> None:
    with unrolled(len(targets), "register") as at:
        assign(nth(targets, at), nth(sources, at))


def on_host_if(condition: Expr | bool) -> AbstractContextManager[None]:
    """A loop of one turn or none: TVM places no barrier under an `if`, even one on the host."""
    if static(condition) is not None:
        return when(condition)
    # In a variable, or TVM would study the condition again for each register of the kernel.
    turns = i32(host_variable("turns", tirx.Select(condition, 1, 0)))
    return nested(lambda body: tirx.For(Var(_TAKEN, "int32"), 0, turns, tirx.ForKind.SERIAL, body))


def with_host_branches(host: Stmt) -> Stmt:
    """Once barriers are placed, `on_host_if` can be an `if`, which TVM's passes take sooner."""

    def branch(loop: tirx.For) -> Stmt:
        taken = loop.loop_var.name == _TAKEN
        return tirx.IfThenElse(loop.extent > 0, loop.body, None) if taken else loop

    return rewrite(host, tirx.For, branch)


def repeat_while(condition: Expr) -> AbstractContextManager[None]:
    return nested(lambda body: tirx.While(condition, body))


def attribute(key: str, value: Value, node: Any = 0) -> AbstractContextManager[None]:
    return nested(lambda body: tirx.AttrStmt(node, key, value, body))


def allocate(name: str, count: int, dtype: str, scope: str, alignment: int = -1) -> Buffer:
    buffer = tirx.decl_buffer(
        (count,), dtype, name, scope=scope, data_alignment=alignment, layout=None
    )
    emit(tirx.AllocBuffer(buffer))
    return buffer


def registers(name: str, count: int, dtype: str = "uint32", fill: Any = None) -> list[Expr]:
    buffer = allocate(name, count, dtype, "local")
    elements = [buffer[index] for index in range(count)]
    if fill is not None and count > _SHORTEST_UNROLLED:
        with unrolled(count, "register") as at:
            assign(nth(elements, at), fill)
    elif fill is not None:
        for element in elements:
            assign(element, fill)
    return elements


def variable(name: str, value: Value, dtype: str | None = None) -> Expr:
    """A register that holds `value` as of now, and that `assign` may change."""
    if isinstance(value, ObjectConvertible):  # `==` is built lazily
        value = value.asobject()
    dtype = dtype or ("int32" if isinstance(value, int) else dtype_of(value))
    return registers(name, 1, dtype, value)[0]


def host_variable(name: str, value: Expr) -> Expr:
    """An int64 on the host's stack. TVM would put a `variable` there in the GPU's memory."""
    buffer = tirx.decl_buffer((1,), "int64", name, layout=None)
    kind, size = ir.StringImm("shape"), i32(1)
    emit(
        tirx.Bind(
            place := Var(name, buffer.data.ty),
            ir.Call("tirx.tvm_stack_alloca", [kind, size], ret_ty=place.ty),
        )
    )
    emit(tirx.DeclBuffer(buffer, data=place))
    assign(buffer[0], value)
    return buffer[0]


def on_host(name: str, value: Expr) -> Expr:
    """A size that the host works out once. TVM would study it again for each register."""
    if static(value) is not None:
        return value
    # The call changes nothing, but keeps TVM from reading the host's variable inside a kernel.
    size = tirx.call_extern("int64", "llabs", host_variable(name, value))
    emit(tirx.Bind(result := Var(name, "int64"), size))
    return result


def kept(value: Expr) -> Expr:
    """`value` in a register, unless it is a constant."""
    return value if static(value) is not None else variable("kept", value)


def assign(register: ir.TensorLoad, value: Value | float) -> None:
    dtype = dtype_of(register)
    value = tirx.const(value, dtype) if isinstance(value, float) else cast(dtype, value)
    emit(tirx.BufferStore(register.source, value, register.indices))


def divide(value: Value, divisor: Value) -> tuple[Expr, Expr]:
    """Quotient and remainder of non-negative values, without floor division's fix-ups."""
    value, divisor = i32(value), i32(divisor)
    if static(divisor) == 1:
        return value, i32(0)
    quotient = variable("quotient", tirx.truncdiv(value, divisor))
    return quotient, variable("remainder", value - quotient * divisor)


def select(condition: Expr | bool, if_true: Any, if_false: Any) -> Any:
    known = static(condition)
    if known is None:
        return tirx.Select(condition, if_true, if_false)
    return if_true if known else if_false


@functools.cache
def _instruction(name: str) -> Callable[..., Expr]:
    return T.ptx[name]


def ptx(name: str, *operands: Any, **options: Any) -> None:
    """One instruction, destinations first."""
    emit(_instruction(name)(*operands, **options))


def computed(name: str, dtype: str, *operands: Any) -> Expr:
    """The result of an instruction with one destination."""
    (result,) = registers(name.split(".")[0] + "_result", 1, dtype)
    ptx(name, result, *operands)
    return result
