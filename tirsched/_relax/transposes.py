"""Folds a transpose into the product that reads it, so that weights are not copied on each call.

TVM's `FuseTransposeMatmul` raises on `x @ x.T`, on a transpose with two users, and on default axes.
"""

import tvm
from tvm import ir, relax, te, tirx

from tirsched._relax.passes import rewrite_calls
from tirsched.schedules.core.expr import static


def fuse_transposed_weights() -> tvm.transform.Pass:
    return rewrite_calls(_fused, "tirsched.fuse_transposed_weights")


def _fused(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    if call.op != ir.Op.get("relax.matmul") or not isinstance(call.args[1], relax.Var):
        return None
    x, made = call.args[0], builder.lookup_binding(call.args[1])
    if not isinstance(made, relax.Call) or made.op != ir.Op.get("relax.permute_dims"):
        return None
    w = made.args[0]
    shapes = [getattr(tensor.ty.shape, "values", None) for tensor in (x, w, call)]
    if any(shape is None or 0 in map(static, shape) for shape in shapes) or w.ty.ndim < 2:
        return None
    *leading, rows, columns = straight = range(w.ty.ndim)
    axes = [int(axis) % w.ty.ndim for axis in made.attrs.axes or reversed(straight)]
    visible = not isinstance(w, relax.DataflowVar) or isinstance(call.args[1], relax.DataflowVar)
    if axes != [*leading, columns, rows] or not visible:
        return None
    return builder.call_te(
        _product, x, w, call.ty.shape, str(call.ty.dtype), primfunc_name_hint="NT_matmul"
    )


def _product(x: te.Tensor, w: te.Tensor, shape: list[tirx.Expr], dtype: str) -> te.Tensor:
    k = te.reduce_axis((0, x.shape[-1]), "k")

    def element(*at: tirx.Var) -> tirx.Expr:
        rows = at[-2:-1] if x.ndim > 1 else ()
        batch = at[: -1 - len(rows)]

        def factor(tensor: te.Tensor, *last: tirx.Var) -> tirx.Expr:
            sizes = list(tensor.shape)[: -len(last)]
            own = zip(batch[len(batch) - len(sizes) :], sizes, strict=True)
            return tensor(*(0 if static(n) == 1 else b for b, n in own), *last).astype(dtype)

        return te.sum(factor(x, *rows, k) * factor(w, at[-1], k), k)

    return te.compute(shape, element, name="NT_matmul")
