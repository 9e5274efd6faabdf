"""Builders for plain loop nests, the form that schedule primitives work on."""

from collections.abc import Mapping, Sequence

from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.expr import i64

Axis = tuple[Var, Expr | int]


def index_var(name: str) -> Var:
    return Var(name, "int64")


def buffer(name: str, shape: Sequence[Expr | int], dtype: str, scope: str = "global") -> Buffer:
    return tirx.decl_buffer([i64(e) for e in shape], dtype, name, scope=scope, layout=None)


def point(source: Buffer, index: Sequence[Expr]) -> tirx.BufferRegion:
    """The element at `index`, and all of any dimensions that it leaves out."""
    ranges = [ir.Range.from_min_extent(at, i64(1)) for at in index]
    rest = [ir.Range.from_min_extent(i64(0), i64(e)) for e in list(source.shape)[len(index) :]]
    return tirx.BufferRegion(source, ranges + rest)


def whole(source: Buffer) -> tirx.BufferRegion:
    return point(source, [])


def nest(
    name: str,
    spatial: Sequence[Axis],
    body: Stmt,
    reads: Sequence[tirx.BufferRegion],
    writes: Sequence[tirx.BufferRegion],
    reduce: Sequence[Axis] = (),
    init: Stmt | None = None,
) -> Stmt:
    """One block under its loops."""
    axes = [*spatial, *reduce]
    kinds = [tirx.IterVar.DataPar] * len(spatial) + [tirx.IterVar.CommReduce] * len(reduce)
    iterators = [
        tirx.IterVar(ir.Range.from_min_extent(i64(0), i64(extent)), variable, kind)
        for (variable, extent), kind in zip(axes, kinds, strict=True)
    ]
    counters = [index_var(variable.name) for variable, _ in axes]
    block = s_tir.SBlock(iterators, reads, writes, name, body, init)
    result = s_tir.SBlockRealize(counters, True, block)
    for counter, (_, extent) in reversed(list(zip(counters, axes, strict=True))):
        result = tirx.For(counter, i64(0), i64(extent), tirx.ForKind.SERIAL, result)
    return result


def sequence(statements: Sequence[Stmt]) -> Stmt:
    flat = [s for item in statements for s in getattr(item, "seq", [item])]
    if len(flat) > 1:
        return tirx.SeqStmt(flat)
    return flat[0] if flat else tirx.Evaluate(0)


def scope(name: str, body: Stmt, buffers: Sequence[Buffer]) -> Stmt:
    """A block that only owns `buffers`."""
    block = s_tir.SBlock([], [], [], name, body, alloc_buffers=list(buffers))
    return s_tir.SBlockRealize([], True, block)


def with_body(func: tirx.PrimFunc, body: Stmt, buffers: Sequence[Buffer] = ()) -> tirx.PrimFunc:
    """`func`'s signature and attributes around a new body."""
    return tirx.PrimFunc(func.params, scope("root", body, buffers), func.ret_type, func.attrs)


def defining(
    target: ir.TensorLoad,
    value: Expr,
    spatial: Mapping[Var, Expr],
    reduce: Mapping[Var, Expr] = {},
    start: Expr | None = None,
) -> Stmt:
    """A nest that stores `value` to `target`, with iterators of its own."""
    fresh = {axis: index_var(axis.name) for axis in (*spatial, *reduce)}
    target, value = ex.substitute([target, value], fresh)
    own: Buffer = target.source

    def region(source: Buffer) -> tirx.BufferRegion:
        first, *others = (load for load in ex.loads(value) if load.source.same_as(source))
        is_point = all(ex.same(first, other) for other in others) and not ex.loads(first.indices)
        return point(source, first.indices) if is_point else whole(source)

    return nest(
        own.name,
        [(fresh[axis], extent) for axis, extent in spatial.items()],
        tirx.BufferStore(own, value, target.indices),
        [region(source) for source in ex.buffers_of(value) if not source.same_as(own)],
        [point(own, target.indices)],
        [(fresh[axis], extent) for axis, extent in reduce.items()],
        tirx.BufferStore(own, start, target.indices) if reduce else None,
    )
