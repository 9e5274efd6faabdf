"""What a converter is given: one call in the graph, and the means to emit its result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi
from torch import fx
from tvm import relax, s_tir, te, tirx
from tvm.relax import op

from tirsched._torch.aten.elements import cast, i64
from tirsched._torch.aten.sizes import Sizes
from tirsched.schedules.core.expr import used

# Each takes the call, and then every argument of the operator's schema, in order.
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(names: str) -> Callable[[Converter], Converter]:
    """`names` are overloads such as `add.Tensor`; a bare `abs` is `abs.default`."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update({n if "." in n else f"{n}.default": converter for n in names.split()})
        return converter

    return register


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def shape_of(tensor: relax.Expr) -> list[tirx.Expr]:
    return list(tensor.ty.shape.values)


def type_of(tensor: relax.Expr) -> str:
    return str(tensor.ty.dtype)


def axis_of(dim: int, tensor: relax.Expr) -> int:
    return int(dim % max(tensor.ty.ndim, 1))


@dataclass(frozen=True)
class Call:
    builder: relax.BlockBuilder
    sizes: Sizes
    node: fx.Node

    @property
    def name(self) -> str:
        return str(getattr(self.node.target, "__name__", "")).partition(".")[0].strip("_")

    @property
    def results(self) -> list[torch.Tensor]:
        """What PyTorch says that the call returns: tensors with no data."""
        value = self.node.meta["val"]
        return list(value) if isinstance(value, list | tuple) else [value]

    @property
    def examples(self) -> list[Any]:
        """The positional arguments, with PyTorch's stand-in for each that is computed."""
        return [a.meta["val"] if isinstance(a, fx.Node) else a for a in self.node.args]

    @functools.cached_property
    def shape(self) -> list[tirx.Expr]:
        return [self.sizes.of(size) for size in self.results[0].shape]

    @property
    def dtype(self) -> str:
        return dtype_name(self.results[0].dtype)

    def emit(self, expr: relax.Expr) -> relax.Expr:
        return self.builder.emit(expr)

    def stages(self, define: Callable[..., te.Tensor], *tensors: relax.Expr) -> relax.Expr:
        """Emits `define(*placeholders)`. Unlike `emit_te`, it may use any symbolic size."""
        inputs = [te.placeholder(shape_of(t), type_of(t), f"x{n}") for n, t in enumerate(tensors)]
        out, sizes = define(*inputs), []
        func = te.create_prim_func([*inputs, out], "int64")
        extents = {extent for tensor in (*inputs, out) for extent in tensor.shape}
        if sizes := [v for v in used(func, self.sizes.variables) if v not in extents]:
            func = te.create_prim_func([*inputs, *sizes, out], "int64")
        callee = self.builder.add_func(
            s_tir.renew_defs(func).without_attr("global_symbol"), self.name
        )
        result = relax.TensorType(list(out.shape), str(out.dtype))
        return self.emit(relax.call_tir(callee, [*tensors, *sizes], result))

    def compute(
        self, element: Callable[..., Any], *tensors: relax.Expr, shape: Sequence[Any] | None = None
    ) -> relax.Expr:
        """A tensor of `element(index, *placeholders)`, by default of the result's shape."""
        extents = self.shape if shape is None else [i64(size) for size in shape]

        def define(*inputs: te.Tensor) -> te.Tensor:
            return te.compute(extents, lambda *at: element(at, *inputs), name=self.name)

        return self.stages(define, *tensors)

    def full(self, value: Any, shape: Sequence[Any] | None = None) -> relax.Expr:
        if is_tensor(value):  # a float that was read from a tensor
            return self.compute(lambda _, x: cast(x(), self.dtype), value, shape=shape)
        return self.compute(lambda _: cast(value, self.dtype), shape=shape)

    def cast(self, tensor: relax.Expr, dtype: str) -> relax.Expr:
        if type_of(tensor) == dtype:
            return tensor
        return self.compute(lambda at, x: cast(x(*at), dtype), tensor, shape=shape_of(tensor))

    def reshape(self, tensor: relax.Expr, shape: Sequence[Any] | None = None) -> relax.Expr:
        wanted = relax.ShapeExpr(self.shape if shape is None else [*map(i64, shape)])
        same = tvm_ffi.structural_equal(wanted, tensor.ty.shape)
        return tensor if same else self.emit(op.reshape(tensor, wanted))
