"""Puts a hand-threaded product into a function through `sch.tensorize`."""

import threading

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx import Buffer, Stmt

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._product.description import Product, buffers_of

# The intrinsic is a call that is expanded afterwards, as TVM's own tensor-core builtins are.
# `tensorize` would widen all of a spelled-out kernel's arithmetic to 64 bits.
_KERNEL = "tirsched_product"


def tensorize_product(product: Product, kernel: Stmt) -> s_tir.Schedule:
    """Replaces `product`'s plain loops, epilogue included, with `kernel`."""
    # The kernel keeps this sum in registers, but a description may only use its parameters.
    total = blocks.buffer("total", [1], "float32", "local")
    # Indices are compared by proof, which fails if each side has its own copy of a tensor of ids.
    ids = buffers_of([load.indices for load in ex.loads([product.w, product.result])])
    inputs = [tensor for tensor in product.inputs if tensor not in set(ids)]
    tensors, reads = [*inputs, product.out, total], [blocks.whole(tensor) for tensor in inputs]
    writes = [blocks.whole(product.out), blocks.whole(total)]

    def in_block(body: Stmt, name: str = "root") -> Stmt:
        return s_tir.SBlockRealize([], True, s_tir.SBlock([], reads, writes, name, body))

    # `tensorize` simplifies the description that it is given, so the function must be simple too.
    plain = tvm.IRModule({"main": tirx.PrimFunc(tensors, in_block(plain_loops(product, total)))})
    meaning = s_tir.transform.StmtSimplify()(plain)["main"]
    name = f"tirsched.product.{threading.get_ident()}"
    implementation = tirx.PrimFunc(
        tensors, in_block(tirx.Evaluate(tirx.call_extern("int32", _KERNEL)))
    )
    copies = {t: blocks.buffer(t.name, t.shape, str(t.dtype), t.scope()) for t in tensors}
    description = tirx.PrimFunc(list(copies.values()), ex.substitute(meaning.body, copies))
    s_tir.TensorIntrin.register(name, description, implementation, override=True)

    body = in_block(meaning.body.block.body, "product")
    sch = s_tir.Schedule(blocks.with_body(product.func, body, [total]))
    block = sch.get_sblock("product")
    sch.tensorize(block, name)
    expanded = tvm_ffi.structural_map(sch.get(block).body, (tirx.Evaluate, lambda call: kernel))
    return s_tir.Schedule(blocks.with_body(product.func, expanded))


def plain_loops(product: Product, total: Buffer) -> Stmt:
    """Each output element from its own float32 sum."""
    b, i, j, k = map(blocks.index_var, "bijk")
    x, w = (ex.cast("float32", product.at(side, b, i, j, k)) for side in (product.x, product.w))
    update = tirx.BufferStore(total, total[0] + x * w, [0])
    body = blocks.sequence(
        [
            tirx.BufferStore(total, ex.cast("float32", 0), [0]),
            tirx.For(k, ex.i64(0), product.depth.size, tirx.ForKind.SERIAL, update),
            product.store(b, i, j, total[0]),
        ]
    )
    for axis, axes in ((j, product.columns), (i, product.rows), (b, product.batch)):
        body = tirx.For(axis, ex.i64(0), axes.size, tirx.ForKind.SERIAL, body)
    return body
