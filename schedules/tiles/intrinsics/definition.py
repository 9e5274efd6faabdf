"""Builds and registers a `TensorIntrin`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from tvm import ir, s_tir, tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex


class Matched(NamedTuple):
    """The last axes of a user's buffer. A stride of `None` may be anything."""

    name: str
    shape: Sequence[int]
    dtype: str
    scope: str
    strides: Sequence[int | None]
    offset_factor: int = 1

    def declared(self, with_strides: bool) -> Buffer:
        strides = [Var("stride", "int32") if one is None else one for one in self.strides]
        return tirx.decl_buffer(
            self.shape,
            self.dtype,
            self.name,
            strides=strides if with_strides else None,
            scope=self.scope,
            offset_factor=self.offset_factor,
            layout=None,
        )


def define(
    name: str,
    buffers: Sequence[Matched],
    extents: dict[str, int],
    meaning: Callable[..., tirx.BufferStore],
    emit: Callable[..., None],
) -> str:
    """The last buffer is written, and an axis named "k" is summed over.

    `meaning` takes the buffers and then the axes. `emit` takes the buffers.
    """
    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        plain, strided = ([one.declared(strides) for one in buffers] for strides in (False, True))
        # Under one attribute, so that a software pipeline takes all the statements for one stage.
        with code.recording() as statements, code.attribute("tirsched.intrinsic", 1):
            emit(*strided)
        bodies = _nest(extents, functools.partial(meaning, *plain)), blocks.sequence(statements)
        functions = map(_function, (plain, strided), bodies, ["k" in extents] * 2)
        s_tir.TensorIntrin.register(name, *functions)
    return name


def _function(buffers: list[Buffer], body: Stmt, accumulates: bool) -> tirx.PrimFunc:
    *inputs, output = (tirx.BufferRegion(b, [ir.Range(0, n) for n in b.shape]) for b in buffers)
    root = s_tir.SBlock([], [output] * accumulates + inputs, [output], "root", body)
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)


def _nest(extents: dict[str, int], meaning: Callable[..., tirx.BufferStore]) -> Stmt:
    axes, counters = ([Var(name, "int32") for name in extents] for _ in range(2))
    kinds = [tirx.IterVar.CommReduce if name == "k" else tirx.IterVar.DataPar for name in extents]
    iterators = [*map(tirx.IterVar, (ir.Range(0, n) for n in extents.values()), axes, kinds)]
    store = meaning(*axes)
    buffers = {one: one for one in (*ex.buffers_of(store), store.buffer)}
    block = s_tir.SBlock(iterators, [], [], "element", store)
    reads, writes = s_tir.analysis.get_sblock_read_write_region(block, buffers)
    body = s_tir.SBlockRealize(
        counters, True, s_tir.SBlock(iterators, reads, writes, "element", store)
    )
    for counter, extent in reversed(list(zip(counters, extents.values(), strict=True))):
        body = tirx.For(counter, 0, extent, tirx.ForKind.SERIAL, body)
    return body


def in_each_thread(threads: int) -> tuple[Expr, AbstractContextManager[None]]:
    """The thread's number, and the scope in which it holds."""
    thread = Var("thread", "int32")
    axis = tirx.IterVar(None, Var("thread", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    return thread, code.nested(
        lambda body: tirx.For(thread, 0, threads, tirx.ForKind.THREAD_BINDING, body, axis)
    )


def shared_address(buffer: Buffer, access: str) -> Expr:
    """TVM places its barriers by the `access`, "r" or "w", that it sees here."""
    return code.variable(
        "address", ex.i32(T.cuda.cvta_generic_to_shared(buffer.access_ptr(access)))
    )
