"""Relax's operators that have several steps, worked out in float32 and rounded once.

TVM's own forms keep every step in the tensor's type: a 16-bit mean overflows in its sum and in its
count, and a softmax loses its small terms.
"""

from collections.abc import Callable

import tvm
from tvm import ir, relax, te, tirx
from tvm.relax import op

from tirsched._relax.norms import group_norm, layer_norm
from tirsched._relax.passes import rewrite_calls
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.sums import copied
from tirsched.tir_kernels._options import HALF_DTYPES

Legalizer = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]

_IN_FLOAT32 = """
    sum prod mean variance std collapse_sum_like collapse_sum_to log_add_exp power
    nn.softmax nn.log_softmax nn.batch_norm
    nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d
    nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d
    nn.nll_loss nn.cross_entropy_with_logits nn.gelu nn.gelu_tanh nn.selu
"""
# These become loops that are no blocks, so only casts around them can widen their sums.
_RUNNING = ("relax.cumsum", "relax.cumprod")
_SCATTERS = ("relax.scatter_elements", "relax.scatter_nd")


def legalize_in_float32() -> dict[str, Legalizer]:
    """For `LegalizeOps`."""
    return {
        **{f"relax.{name}": _in_float32 for name in _IN_FLOAT32.split()},
        **dict.fromkeys(("relax.nn.group_norm", "relax.nn.instance_norm"), _group_norm),
        "relax.nn.layer_norm": _layer_norm,
        "relax.nn.softplus": _softplus,
    }


def _layer_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs = call.attrs
    return builder.call_te(layer_norm, *call.args, axes=[*attrs.axes], epsilon=attrs.epsilon)


def _group_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs, groups = call.attrs, getattr(call.attrs, "num_groups", None)
    options = {"channel_axis": attrs.channel_axis, "axes": [*attrs.axes], "epsilon": attrs.epsilon}
    return builder.call_te(group_norm, *call.args, groups=groups, **options)


def _softplus(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's `log(1 + exp(x))` is 0 from -17 down."""

    def softplus(x: te.Tensor) -> te.Tensor:
        wide = "float64" if str(x.dtype) == "float64" else "float32"
        beta, threshold = (tirx.const(n, wide) for n in (call.attrs.beta, call.attrs.threshold))

        def element(*at: tirx.Var) -> tirx.Expr:
            scaled = x(*at).astype(wide) * beta
            curved = (tirx.log1p(tirx.exp(scaled)) / beta).astype(x.dtype)
            return tirx.Select(scaled > threshold, x(*at), curved)

        return te.compute(x.shape, element, name="softplus")

    return builder.call_te(softplus, call.args[0])


def _is_narrow(value: relax.Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) in HALF_DTYPES


def _in_float32(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's function for float32, with the casts inside it: they would not all fuse."""
    stock = call.op.get_attr("FLegalize")
    if not any(map(_is_narrow, call.args)):
        return stock(builder, call)
    narrow, scratch = dict[relax.Var, relax.Expr](), relax.BlockBuilder()

    def stand_in(arg: relax.Expr) -> relax.Expr:
        if not _is_narrow(arg):
            return arg
        if isinstance(arg, ir.GenericConst) and not arg.ty.ndim:  # it goes into the code
            return relax.const(float(arg.value.numpy()), "float32")
        wide = relax.Var("wide", relax.TensorType(arg.ty.shape, "float32"))
        narrow[wide] = arg
        return wide

    arguments = list(map(stand_in, call.args))
    wide = stock(scratch, scratch.normalize(relax.Call(call.op, arguments, call.attrs)))
    if not isinstance(wide, relax.Call) or wide.op != ir.Op.get("relax.call_tir"):
        return stock(builder, call)
    callee, inputs = wide.args[0], [narrow.get(arg, arg) for arg in wide.args[1].fields]
    results = [*getattr(call.ty, "fields", [call.ty])]
    types = [getattr(kind, "dtype", None) for kind in (*(arg.ty for arg in inputs), *results)]
    func = _retyped(scratch.get()[callee], [str(dtype) for dtype in types], len(inputs))
    return relax.call_tir(builder.add_func(func, callee.name_hint), inputs, results)


def _retyped(func: tirx.PrimFunc, dtypes: list[str], inputs: int) -> tirx.PrimFunc:
    """`func` with 16-bit parameters wherever `dtypes` has such a type."""
    narrow = {
        wide: tirx.decl_buffer(wide.shape, dtype, wide.name, layout=None)
        for wide, dtype in zip(func.params, dtypes, strict=True)
        if dtype in HALF_DTYPES and hasattr(wide, "shape")
    }
    read = {wide: narrow[wide] for wide in list(func.params)[:inputs] if wide in narrow}
    written = [wide for wide in narrow if wide not in read]

    def load(node: ir.TensorLoad) -> tirx.Expr:
        if node.source not in read:
            return node
        return ex.cast("float32", tirx.BufferLoad(read[node.source], node.indices))

    root = ex.substitute(ex.rewrite(func.body, ir.TensorLoad, load), read).block
    body = blocks.sequence([root.body, *(copied(wide, narrow[wide]) for wide in written)])
    signature = tirx.PrimFunc([narrow.get(p, p) for p in func.params], body, attrs=func.attrs)
    return blocks.with_body(signature, body, [*root.alloc_buffers, *written])


def widen_running_sums() -> tvm.transform.Pass:
    def widened(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        name = getattr(call.op, "name", "")
        adds = name in _SCATTERS and call.attrs.reduction != "update"
        adds = adds or (name == "relax.index_put" and call.attrs.accumulate)
        if not (adds or name in _RUNNING) or not _is_narrow(call):
            return None
        inputs = [op.astype(arg, "float32") if _is_narrow(arg) else arg for arg in call.args]
        if adds:
            return op.astype(relax.Call(call.op, inputs, call.attrs), call.ty.dtype)
        running = getattr(op, name.removeprefix("relax."))
        wide = running(inputs[0], call.attrs.axis, "float32", call.attrs.exclusive)
        return op.astype(wide, call.ty.dtype)

    return rewrite_calls(widened, "tirsched.widen_running_sums")
