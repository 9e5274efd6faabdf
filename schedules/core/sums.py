"""Gives a function's 16-bit sums and products a float32 accumulator."""

from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._options import HALF_DTYPES


def with_float32_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each is rounded once, where it is read. No schedule primitive can do this."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return func
    sums = [block for block in ex.find(func.body, s_tir.SBlock) if _is_narrow_sum(block)]
    for narrow, block in {block.body.buffer: block for block in sums}.items():
        func = _with_wide(func, narrow, _fills_its_buffer(block))
    return func


def _is_narrow_sum(block: s_tir.SBlock) -> bool:
    reduces = any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars)
    store = block.body
    narrow = isinstance(store, tirx.BufferStore) and str(store.buffer.dtype) in HALF_DTYPES
    return reduces and narrow and _term(store) is not None


def _term(store: tirx.BufferStore) -> Expr | None:
    """What `store` adds to its element, or multiplies it by."""
    value, own = store.value, tirx.BufferLoad(store.buffer, store.indices)
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul) and ex.same(value.a, own):
        return value.b
    return value.a if isinstance(value, tirx.Add | tirx.Mul) and ex.same(value.b, own) else None


def _fills_its_buffer(block: s_tir.SBlock) -> bool:
    extents = {axis.var: axis.dom.extent for axis in block.iter_vars}
    places = zip(block.body.indices, block.body.buffer.shape, strict=True)
    return block.init is not None and all(
        ex.same(ex.i64(extents.pop(at, int(ex.static(at) == 0))), ex.i64(size))
        for at, size in places
    )


def _with_wide(func: tirx.PrimFunc, narrow: Buffer, filled: bool) -> tirx.PrimFunc:
    wide = tirx.decl_buffer(narrow.shape, "float32", narrow.name, scope=narrow.scope(), layout=None)

    def load(node: ir.TensorLoad) -> Expr:
        if not node.source.same_as(narrow):
            return node
        return tirx.Cast(str(narrow.dtype), tirx.BufferLoad(wide, node.indices))

    def store(node: tirx.BufferStore) -> Stmt:
        if not node.buffer.same_as(narrow):
            return node
        term, value = _term(node), _exactly(node.value)
        if term is not None:
            value = type(node.value)(tirx.BufferLoad(wide, node.indices), _exactly(term))
        return tirx.BufferStore(wide, value, node.indices)

    body = ex.rewrite(ex.rewrite(func.body, tirx.BufferStore, store), ir.TensorLoad, load)
    root = ex.substitute(body, {narrow: wide}).block
    if narrow not in set(func.params):
        return blocks.with_body(func, root.body, root.alloc_buffers)
    steps = [*([] if filled else [copied(narrow, wide)]), root.body, copied(wide, narrow)]
    return blocks.with_body(func, blocks.sequence(steps), [*root.alloc_buffers, wide])


def _exactly(term: Expr) -> Expr:
    """A product of two 16-bit values is exact in float32, and may overflow in 16 bits."""
    if isinstance(term, tirx.Mul):
        return ex.cast("float32", term.a) * ex.cast("float32", term.b)
    return term.astype("float32")


def copied(source: Buffer, target: Buffer) -> Stmt:
    """A block that casts all of `source` into `target`."""
    axes = [(blocks.index_var(f"i{at}"), size) for at, size in enumerate(source.shape)]
    index = [axis for axis, _ in axes]
    value = ex.cast(str(target.dtype), tirx.BufferLoad(source, index))
    reads, writes = ([blocks.point(buffer, index)] for buffer in (source, target))
    store = tirx.BufferStore(target, value, index)
    return blocks.nest(f"{source.name}_as_{target.dtype}", axes, store, reads, writes)
