"""Calls of our kernels, as Relax expressions."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.target import Target

from tirsched.schedules.core.targets import gpu_for
from tirsched.tir_kernels._operator import (
    Operator,
    P,
    TensorType,
)
from tirsched.tir_kernels._spec import LABEL, kernel_function

OPAQUE = 8  # an op pattern that FuseOps leaves alone
LEFT = "tirsched.left"  # a scheduled function's attribute: why it was not replaced


def described(name: str, value: relax.Expr) -> TensorType:
    shape = getattr(getattr(value.ty, "shape", None), "values", None)
    if not isinstance(value.ty, relax.TensorType) or shape is None:
        raise ValueError(f"{name} must be a tensor of known shape, got {value.ty}")
    extents = (tvm.sym.Analyzer().simplify(extent) for extent in shape)
    return TensorType(
        tuple(int(e) if isinstance(e, tirx.IntImm) else e for e in extents), str(value.ty.dtype)
    )


def kernels_can_run() -> bool:
    """On the current target. Without one, the module may still go to any."""
    target = Target.current(allow_none=True)
    return target is None or target.kind.name != "cuda" or gpu_for(target) is not None


def private(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A kernel that is known by its label must not be fused with its neighbours."""
    func = func.without_attr("global_symbol")
    return func.with_attr("op_pattern", OPAQUE) if LABEL in func.attrs else func


def in_place_of(stock: tirx.PrimFunc, ours: tirx.PrimFunc) -> tirx.PrimFunc:
    symbol = stock.attrs.get("global_symbol")
    return private(ours).with_attr("global_symbol", symbol) if symbol else private(ours)


def emit(
    builder: relax.BlockBuilder, operator: Operator[...], *arguments: Any, **options: Any
) -> list[relax.Expr]:
    """The outputs, and then the input that the operator changes, if any."""
    given = operator.flattened(operator.signature.bind(*arguments, **options).arguments)
    tensors = {n: builder.normalize(v) for n, v in given.items() if isinstance(v, relax.Expr)}
    request = operator.request(given | {n: described(n, t) for n, t in tensors.items()})
    func = kernel_function(request.kernel, request.checked(lambda length: length > 0))
    callee = builder.add_func(private(func), request.kernel)
    inputs = [tensors[name] for name in request.inputs]
    types = [relax.TensorType(*tensor) for tensor in request.allocated]
    changed = operator.changed
    if changed is None:
        call = relax.call_tir(callee, inputs, types)
    else:
        places = [-1] * len(types) + [list(request.inputs).index(changed)]
        types.append(tensors[changed].ty)
        call = relax.call_tir_inplace(callee, inputs, places, types)
    result = builder.emit(call)
    if len(types) == 1:
        return [result]
    return [builder.emit(result[at]) for at in range(request.workspace is not None, len(types))]


def relax_operator(operator: Operator[P]) -> Callable[P, Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        builder = relax.BlockBuilder.current()
        if builder is None:
            raise ValueError(f"{operator.name} must be called while a Relax function is built")
        results = emit(
            builder,
            operator,
            *map(_unwrapped, arguments),
            **{name: _unwrapped(value) for name, value in options.items()},
        )
        if any(isinstance(value, nn.Tensor) for value in (*arguments, *options.values())):
            results = [nn.Tensor(_expr=result) for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    return operator.published(call)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    return value._expr if isinstance(value, nn.Tensor) else value
