"""Reads a function as a list of stages, each of which defines one whole buffer."""

import dataclasses
import itertools
from dataclasses import dataclass

import tvm
from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.expr import (
    buffers_of,
    cast,
    dtype_of,
    find,
    i64,
    loads,
    rewrite,
    same,
    simplify,
    static,
    substitute,
    widened,
)

FLOATS = ("float16", "bfloat16", "float32")
_MOST_NODES = 20000


@dataclass(frozen=True)
class Stage:
    """`buffer[index] = value` over `spatial`, summed over `reduce` if there is an `init`."""

    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    spatial: dict[Var, Expr]
    reduce: dict[Var, Expr]
    init: Expr | None
    # Axes of an enclosing block that owns the buffer: it has one copy for each of their values.
    private_to: tuple[Var, ...]

    def at(self, index: list[Expr]) -> dict[Var, Expr]:
        """The stage's axes at the element `index` of its buffer."""
        pairs = zip(self.index, index, strict=True)
        return {axis: widened(value) for axis, value in pairs if isinstance(axis, Var)}

    def is_accumulator(self, expr: Expr) -> bool:
        return (
            isinstance(expr, ir.TensorLoad)
            and expr.source.same_as(self.buffer)
            and same([simplify(widened(at)) for at in expr.indices], list(self.index))
        )


def read_stages(func: tirx.PrimFunc) -> list[Stage]:
    require(isinstance(func.body, s_tir.SBlockRealize), "it has no root block")
    reader = _Reader()
    reader.visit(func.body, {}, {})
    stages = _each_written_once(reader.stages)
    for producer, consumer in itertools.combinations(stages, 2):
        _require_finished(producer, consumer)
    return stages


def _each_written_once(stages: list[Stage]) -> list[Stage]:
    """Where a later block overwrites a buffer, the earlier contents get a buffer of their own."""
    for place, stage in enumerate(stages):
        earlier = [at for at in range(place) if stages[at].buffer.same_as(stage.buffer)]
        if not earlier:
            continue
        # Each element must be finished with by the time it is overwritten.
        loops = {axis for axis, e in (stage.spatial | stage.reduce).items() if static(e) != 1}
        pairs = zip(stage.index, stages[earlier[0]].index, strict=True)
        apart = {*(new for new, old in pairs if new.same_as(old)), *stage.private_to}
        for other in stages[earlier[0] : place]:
            require(loops & {*other.spatial, *other.reduce} <= apart, "a buffer is written twice")
        own = [load for load in loads(stage.value) if load.source.same_as(stage.buffer)]
        require(all(map(stage.is_accumulator, own)), "a buffer is written twice")
        old = tirx.decl_buffer(
            stage.buffer.shape, stage.buffer.dtype, stage.buffer.name, layout=None
        )
        for at in range(earlier[0], place + (not stage.reduce)):
            buffer = old if at == earlier[0] else stages[at].buffer
            value = substitute(stages[at].value, {stage.buffer: old})
            stages[at] = dataclasses.replace(stages[at], buffer=buffer, value=value)
    return stages


def _require_finished(producer: Stage, consumer: Stage) -> None:
    """Within a loop that both share, only this turn's elements are there, and no sum along it."""
    loops = consumer.spatial | consumer.reduce
    shared = {axis for axis, extent in loops.items() if static(extent) != 1}
    for load in loads(consumer.value):
        if load.source.same_as(producer.buffer):
            require(shared.isdisjoint(producer.reduce), "a reduction is read before it has ended")
            for axis, at in producer.at(load.indices).items():
                fresh = axis not in shared or simplify(at).same_as(axis)
                require(fresh, "an element is read in another turn of the loop that writes it")


def require_plain_elements(tensor: Buffer) -> None:
    dtype = tvm.DataType(str(tensor.dtype))
    require(dtype.lanes == 1, "a tensor holds vectors")
    require(dtype.bits % 8 == 0, f"a tensor's {dtype} elements are smaller than a byte")


def require_plain_reads(func: tirx.PrimFunc, exprs: list[Expr], out: Buffer) -> None:
    sources = buffers_of(exprs)
    require(set(sources) <= set(func.params) - {out}, "it reads a buffer that is not an input")
    for source in (*sources, out):
        plain = not source.strides and static(source.elem_offset) == 0
        require(plain and source.scope() == "global", "a tensor is strided or offset")
        require_plain_elements(source)
    require(not find(exprs, tirx.Let), "it binds variables inside an expression")


def inlined(stages: list[Stage]) -> dict[Buffer, Expr]:
    """Each stage's value, with every earlier element-wise stage substituted in."""
    values: dict[Buffer, Expr] = {}
    earlier: dict[Buffer, Stage] = {}

    def inline(load: ir.TensorLoad) -> Expr:
        source = earlier.get(load.source)
        if source is None:
            return load
        return substitute(values[source.buffer], source.at(load.indices))

    for position, stage in enumerate(stages):
        later = {other.buffer for other in stages[position + 1 :]}
        require(later.isdisjoint(buffers_of(stage.value)), "a buffer is read before it is written")
        values[stage.buffer] = rewrite(stage.value, ir.TensorLoad, inline)
        # A chain of stages that each use their input twice doubles with every one.
        require(len(find(values[stage.buffer], Expr)) <= _MOST_NODES, "its arithmetic is too long")
        if not stage.reduce:
            earlier[stage.buffer] = stage
    return values


class _Reader:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.owners: dict[Buffer, tuple[Var, ...]] = {}

    def visit(self, stmt: Stmt, axes: dict[Var, Expr], values: dict[Var, Expr]) -> None:
        """`axes` holds the enclosing loops' extents, and `values` each iterator in their terms."""
        if isinstance(stmt, tirx.SeqStmt):
            for item in stmt.seq:
                self.visit(item, axes, values)
        elif isinstance(stmt, tirx.For):
            self._loop(stmt, axes, values)
        elif isinstance(stmt, s_tir.SBlockRealize):
            self._block(stmt, axes, values)
        else:
            raise Declined(f"it has a {type(stmt).__name__} outside a block's store")

    def _loop(self, loop: tirx.For, axes: dict[Var, Expr], values: dict[Var, Expr]) -> None:
        # MLC-LLM binds its experts to blockIdx.y before any rule sees the function.
        experts = loop.thread_binding is not None and loop.thread_binding.thread_tag == "blockIdx.y"
        require(loop.kind == tirx.ForKind.SERIAL or experts, "it is already scheduled")
        require(static(loop.min) == 0 and loop.step is None, "a loop does not count from 0 by 1")
        require(not set(find(loop.extent, Var)) & set(values), "a loop is not rectangular")
        require(not find(loop.extent, ir.TensorLoad), "a loop's extent is read from a tensor")
        axis = index_var(loop.loop_var.name)
        value = cast(dtype_of(loop.loop_var), axis)
        self.visit(loop.body, axes | {axis: i64(loop.extent)}, values | {loop.loop_var: value})

    def _block(
        self, realize: s_tir.SBlockRealize, axes: dict[Var, Expr], values: dict[Var, Expr]
    ) -> None:
        block = realize.block
        require(static(realize.predicate) == 1, "a block has a predicate")
        require(not block.match_buffers, "a block has views of buffers")
        values, summed = dict(values), []
        for iterator, binding in zip(block.iter_vars, realize.iter_values, strict=True):
            values[iterator.var] = cast(dtype_of(iterator.var), substitute(binding, values))
            if iterator.iter_type == tirx.IterVar.CommReduce:
                require(static(iterator.dom.min) == 0, "a reduction does not count from 0")
                summed.append(simplify(widened(values[iterator.var])))
        self.owners |= dict.fromkeys(block.alloc_buffers, tuple(axes))
        if (store := _as_store(block.body)) is not None:
            self.stages.append(self._stage(store, block.init, axes, values, summed))
        else:
            require(block.init is None and not summed, "a reduction is more than one store")
            self.visit(block.body, axes, values)

    def _stage(
        self,
        store: tirx.BufferStore,
        init: Stmt | None,
        axes: dict[Var, Expr],
        values: dict[Var, Expr],
        summed: list[Expr],
    ) -> Stage:
        require(all(isinstance(axis, Var) for axis in summed), "a reduction axis is split")
        require((init is None) == (not summed), "a reduction has no initial value")
        if init is not None:
            require(isinstance(init, tirx.BufferStore), "a reduction starts with several stores")
            same_place = init.buffer.same_as(store.buffer) and same(init.indices, store.indices)
            require(same_place, "a reduction clears another element than it sums into")
        private_to = self.owners.get(store.buffer, ())
        reduce = {axis: axes[axis] for axis in summed}
        spatial = {axis: extent for axis, extent in axes.items() if axis not in reduce}
        index = tuple(simplify(widened(substitute(at, values))) for at in store.indices)
        _require_whole(
            store.buffer, index, {a: e for a, e in spatial.items() if a not in private_to}
        )
        return Stage(
            store.buffer,
            index,
            substitute(store.value, values),
            spatial,
            reduce,
            None if init is None else init.value,
            private_to,
        )


def _as_store(body: Stmt | None) -> tirx.BufferStore | None:
    """As one store, if it only names values first, or stores to one place under an `if`."""
    if isinstance(body, tirx.SeqStmt):
        *bindings, last = body.seq
        store = _as_store(last) if all(isinstance(one, tirx.Bind) for one in bindings) else None
        for binding in reversed(bindings) if store is not None else ():
            store = substitute(store, {binding.var: binding.value})
        return store
    if isinstance(body, tirx.IfThenElse):
        a, b = _as_store(body.then_case), _as_store(body.else_case)
        if (
            a is None
            or b is None
            or not a.buffer.same_as(b.buffer)
            or not same(a.indices, b.indices)
        ):
            return None
        return tirx.BufferStore(
            a.buffer, tirx.if_then_else(body.condition, a.value, b.value), a.indices
        )
    return body if isinstance(body, tirx.BufferStore) else None


def _require_whole(buffer: Buffer, index: tuple[Expr, ...], axes: dict[Var, Expr]) -> None:
    left = dict(axes)
    for at, size in zip(index, buffer.shape, strict=True):
        extent = i64(1) if static(at) == 0 else left.pop(at, None)
        whole = extent is not None and static(simplify(extent - i64(size))) == 0
        require(whole, "a block does not write its whole buffer")
    require(all(static(e) == 1 for e in left.values()), "a block writes an element repeatedly")
