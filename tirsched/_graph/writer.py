"""Writes a graph back as Relax bindings."""

from collections.abc import Sequence

import tvm_ffi
from tvm import relax, tirx

from tirsched._graph.graph import Node, Tensor, in_order
from tirsched._graph.kernel import Kernel, Step, axes_over
from tirsched._graph.reader import Reader, shape_of
from tirsched.schedules.core import blocks


class Writer:
    """Bindings that are no nodes keep their order. A node runs just before it is first needed."""

    def __init__(self, builder: relax.BlockBuilder, reader: Reader) -> None:
        self.builder, self.reader = builder, reader
        self._made: dict[Tensor, relax.Expr] = {}
        self._bound = set[relax.Var]()
        self._results = set[relax.Expr]()
        self._handed_out = set[Tensor]()

    def write(self, block: relax.DataflowBlock) -> None:
        for binding in reversed(block.bindings):
            if not isinstance(binding.var, relax.DataflowVar) or binding.var in self._results:
                self._results.update([binding.var, *_fields(binding.value)])
        for binding in block.bindings:
            if binding.var in self.reader.kept or not isinstance(binding.var, relax.DataflowVar):
                self._bind(binding.var)
            elif (tensor := self.reader.tensors.get(binding.var)) and tensor.escapes:
                self._in_shape(tensor, None)  # later, it would keep its inputs alive until then

    def _bind(self, variable: relax.Var) -> None:
        if variable in self._bound or variable not in self.reader.defined:
            return
        self._bound.add(variable)
        if (binding := self.reader.kept.get(variable)) is None:
            tensor = self.reader.tensors[variable]
            value = self._in_shape(tensor, shape_of(variable))
            # The caller may change a result, so it shares memory with no input and no other result.
            if variable in self._results:
                is_taken = tensor.is_early or tensor.given in self._results
                if is_taken or tensor in self._handed_out:
                    value = self._copy(value)
                self._handed_out.add(tensor)
            binding = relax.VarBinding(variable, value)
        else:
            for used in relax.analysis.free_vars(binding.value):
                self._bind(used)
        self.builder.emit_normalized(binding)

    def _in_shape(self, tensor: Tensor, shape: Sequence[tirx.Expr] | None) -> relax.Expr:
        if tensor.given is None and tensor.node is not None and tensor not in self._made:
            for node in in_order([tensor.node], self._is_due):
                self._run(node)
        if isinstance(tensor.given, relax.Var):
            self._bind(tensor.given)
        value = self._made.get(tensor, tensor.given)
        if shape is None or tvm_ffi.structural_equal(shape_of(value), list(shape)):
            return value
        return self.builder.emit(relax.op.reshape(value, list(shape)))

    def _is_due(self, node: Node) -> bool:
        return node.outputs[0].given is None and node.outputs[0] not in self._made

    def _run(self, node: Node) -> None:
        if (old := node.original) is None:
            pairs = zip(node.inputs, node.kernel.inputs, strict=True)
            call = self._call(
                node.kernel, [self._in_shape(tensor, seen.shape) for tensor, seen in pairs]
            )
        else:
            tensors = iter(node.inputs)
            arguments = [
                self._in_shape(next(tensors), shape_of(one))
                if isinstance(one.ty, relax.TensorType)
                else one
                for one in old.args[1].fields
            ]
            call = relax.Call(old.op, [old.args[0], relax.Tuple(arguments)], old.attrs, old.ty_args)
        result = self.builder.emit(call)
        if isinstance(result.ty, relax.TensorType):
            self._made[node.outputs[0]] = result
            return
        for at, tensor in enumerate(node.outputs, len(result.ty.fields) - len(node.outputs)):
            self._made[tensor] = self.builder.emit(relax.TupleGetItem(result, at))

    def _call(self, kernel: Kernel, inputs: list[relax.Expr]) -> relax.Call:
        callee = self.builder.add_func(kernel.func, kernel.name or "full")
        types = [relax.TensorType([*s.buffer.shape], str(s.buffer.dtype)) for s in kernel.outputs]
        return relax.call_tir(
            callee, [*inputs, *kernel.sizes], types if len(types) > 1 else types[0]
        )

    def _copy(self, value: relax.Expr) -> relax.Expr:
        axes = axes_over(shape_of(value) or [])
        source = blocks.buffer("x", [*axes.values()], str(value.ty.dtype))
        kernel = Kernel("copy", (source,), (), (Step.over("copy", axes, source[(*axes,)]),))
        # Were it a dataflow variable, TVM would make a view of it.
        return self.builder.emit_output(self._call(kernel, [value]))


def _fields(value: relax.Expr) -> list[relax.Expr]:
    if isinstance(value, relax.Tuple):
        return [leaf for field in value.fields for leaf in _fields(field)]
    return [value]
