"""Reads a dataflow block of legalised calls into a graph."""

import ast
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.target import Target

from tirsched._graph.attention_kernel import read_attention
from tirsched._graph.graph import Graph, Node, Tensor
from tirsched._graph.kernel import Kernel, Step, axes_over, read_kernel
from tirsched._graph.positions import constant_of, settle
from tirsched._relax.calls import OPAQUE
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.labels import label_of

_IN_PLACE = ("relax.call_tir_inplace", "relax.call_inplace_packed")
_NUMBERS = ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_MOST_UNIFORM = 2**16  # elements of a constant that are compared, to see whether all are equal


def operator_of(value: relax.Expr) -> str:
    return str(getattr(value.op, "name", "")) if isinstance(value, relax.Call) else ""


def shape_of(value: relax.Expr) -> list[tirx.Expr] | None:
    extents = getattr(getattr(value.ty, "shape", None), "values", None)
    return None if extents is None else list(extents)


class Reader:
    """`tensors` has what each variable holds, and `kept` the bindings that are no nodes."""

    def __init__(
        self, mod: tvm.IRModule, block: relax.DataflowBlock, known: dict[Hashable, Any]
    ) -> None:
        self.mod, self.graph = mod, Graph(known)
        self.tensors: dict[relax.Expr, Tensor] = {}
        self.defined = {binding.var for binding in block.bindings}
        self.kept: dict[relax.Var, relax.Binding] = {}
        self._tuples: dict[relax.Var, list[Tensor]] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._changed = _changed_in_place(mod, block)
        picks = (b.value for b in block.bindings if isinstance(b.value, relax.TupleGetItem))
        self._first_used = {pick.tuple_value for pick in picks if pick.index == 0}
        self._whole = _tuples_used_whole(block)
        for binding in block.bindings:
            if self._must_stay(binding) or not self._read(binding.var, binding):
                self._keep(binding)
            elif not isinstance(binding.var, relax.DataflowVar):
                self.tensors[binding.var].escapes = True
        self.graph.prune(self.graph.nodes)

    def _must_stay(self, binding: relax.Binding) -> bool:
        if not self._changed or getattr(binding.value, "tuple_value", None) in self._tuples:
            return False
        return not self._changed.isdisjoint([binding.var, *_variables(binding.value)])

    def _keep(self, binding: relax.Binding) -> None:
        used = [self._tensor(variable) for variable in _variables(binding.value)]
        for tensor in used:
            tensor.escapes = True
        is_weight = isinstance(binding.value, relax.TupleGetItem) and all(t.is_early for t in used)
        self.kept[binding.var] = binding
        self.tensors[binding.var] = Tensor(given=binding.var, is_early=is_weight)

    def _tensor(self, value: relax.Expr) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self._uniform(value) or Tensor(given=value, is_early=True)
        return self.tensors[value]

    def _uniform(self, value: relax.Expr) -> Tensor | None:
        """A constant whose elements are all equal goes into the code."""
        if not isinstance(value, ir.GenericConst) or not isinstance(
            value.value, tvm.runtime.Tensor
        ):
            return None
        data, dtype = value.value, str(value.ty.dtype)
        if not 0 < np.prod(data.shape) <= _MOST_UNIFORM or dtype not in _NUMBERS:
            return None
        numbers = data.numpy().reshape(-1)
        if numbers.tobytes() != numbers[:1].tobytes() * len(numbers):
            return None
        kernel = self.graph.once(_filled, (*data.shape,), repr(numbers[0].item()), dtype)
        (tensor,) = self._add(kernel, []) if kernel else [Tensor()]
        tensor.given, tensor.is_early = value, True  # for whatever does not inline it
        return tensor

    def _read(self, variable: relax.Var, binding: relax.Binding) -> bool:
        value = binding.value
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in self._tuples:
            self.tensors[variable] = self._tuples[value.tuple_value][value.index]
            return True
        if isinstance(value, relax.Var):
            if not isinstance(variable, relax.DataflowVar) and self._tensor(value).node is None:
                return False
            return _have_one_shape(variable, value) and self._view(variable, value)
        if isinstance(binding, relax.MatchCast) or variable in self._whole:
            return False
        if operator_of(value) == "relax.cumsum":
            return self._count(variable, value)
        return operator_of(value) == "relax.call_tir" and self._call(variable, value)

    def _view(self, variable: relax.Var, source: relax.Expr) -> bool:
        self.tensors[variable] = self._tensor(source)
        return True

    def _count(self, variable: relax.Var, call: relax.Call) -> bool:
        """Models find positions, and the sequences that they belong to, by summing constants."""
        node, shape = self._tensor(call.args[0]).node, shape_of(call)
        term = node and constant_of(node.kernel)
        if term is None or shape is None or "int" not in str(call.ty.dtype):
            return False
        axes = axes_over(shape)
        count = [*axes][int(call.attrs.axis or 0)] + int(not call.attrs.exclusive)
        step = Step.over("count", axes, ex.cast(str(call.ty.dtype), count * term))
        (self.tensors[variable],) = self._add(Kernel("count", (), (), (step,)), [])
        return True

    def _call(self, variable: relax.Var, call: relax.Call) -> bool:
        callee, arguments = call.args[0], call.args[1].fields
        inputs = [one for one in arguments if isinstance(one.ty, relax.TensorType)]
        types = [
            *(a.ty if a in set(inputs) else a for a in arguments),
            *getattr(call.ty, "fields", [call.ty]),
        ]
        if not isinstance(callee, ir.GlobalVar) or len(call.args) > 2:
            return False
        func = self.mod[callee]
        kernel = self.graph.once(
            _kernel, callee.name_hint, func, len(inputs), tvm_ffi.StructuralKey(types)
        )
        if kernel is None:
            return False
        if self.graph.once(_is_reshape, func, kernel):
            return self._view(variable, inputs[0])
        tensors, results = [*map(self._tensor, inputs)], getattr(call.ty, "fields", [call.ty])
        if len(kernel.outputs) > 1:  # a split is a view for each part
            outputs = [self._add(one, tensors)[0] for one in self.graph.once(_apart, kernel) or ()]
        elif len(results) > 1 and variable in self._first_used:  # a workspace comes first
            return False
        else:
            outputs = [Tensor()] * (len(results) - 1) + self._add(kernel, tensors, call)
        if isinstance(call.ty, relax.TensorType):
            (self.tensors[variable],) = outputs
        else:
            self._tuples[variable] = outputs
        return True

    def _add(
        self, kernel: Kernel, inputs: list[Tensor], call: relax.Call | None = None
    ) -> list[Tensor]:
        """What each layer works out anew from the same tensors is worked out once."""
        key = kernel, *inputs
        if key not in self._nodes:
            node = Node(kernel, inputs, [Tensor() for _ in kernel.outputs], call)
            self._nodes[key] = settle(self.graph, node)
        return self._nodes[key].outputs


def _filled(shape: tuple[int, ...], text: str, dtype: str) -> Kernel:
    """As text, the two zeros differ."""
    number = float(text) if "float" in dtype else ast.literal_eval(text)
    return Kernel("", (), (), (Step.over("full", axes_over(shape), tirx.const(number, dtype)),))


def _kernel(name: str, func: Any, inputs: int, given: tvm_ffi.StructuralKey) -> Kernel:
    require(
        isinstance(func, tirx.PrimFunc) and len(func.params) == len(given.key), "it is no kernel"
    )
    sizes: dict[tirx.Var, tirx.Expr] = {}
    for parameter, argument in zip(func.params, given.key, strict=True):
        if isinstance(argument, relax.TensorType):
            extents = getattr(argument.shape, "values", None)
            require(extents is not None and hasattr(parameter, "shape"), "a shape is unknown")
            require(argument.vdevice is None, "it may be on another device")
            pairs = [*zip(parameter.shape, extents or (), strict=True)]
        else:
            require(isinstance(argument.ty, ir.PrimType), "an argument is no number")
            pairs = [(parameter, argument)]
        sizes = {
            v: ex.cast(ex.dtype_of(v), size) for v, size in pairs if isinstance(v, tirx.Var)
        } | sizes
    if label_of(func) == "attention":
        return read_attention(func, sizes)
    is_opaque = func.attrs.get("op_pattern") == OPAQUE
    require(
        not (func.attrs.get("tirx.is_scheduled") or label_of(func) or is_opaque), "it is left alone"
    )
    own, present = func.attrs.get("target"), Target.current(allow_none=True)
    is_here = own is None or (present is not None and own.kind.name == present.kind.name)
    require(is_here and not func.attrs.get("tirx.is_host_func"), "it has its own place")
    kernel = read_kernel(name.rstrip("0123456789"), func, inputs, sizes)
    splits = all(one.is_view for one in _apart(kernel))
    require(len(kernel.outputs) == 1 or splits, "it has several outputs")
    return kernel


def _apart(kernel: Kernel) -> list[Kernel]:
    return [replace(kernel, outputs=(step,)) for step in kernel.outputs]


def _is_reshape(func: tirx.PrimFunc, kernel: Kernel) -> bool:
    if not kernel.is_view or len(kernel.inputs) != 1:
        return False
    counts = [math.prod(tensor.shape) for tensor in (kernel.inputs[0], kernel.out.buffer)]
    if not tvm.sym.Analyzer().can_prove_equal(*map(ex.i64, counts)):
        return False
    # TVM does not see through a chain of reshapes that it has fused, unless that is inlined.
    forms = (relax.analysis.has_reshape_pattern(one) for one in (func, kernel.func))
    return kernel.is_elementwise_in(0) or any(forms)


def _have_one_shape(a: relax.Expr, b: relax.Expr) -> bool:
    ours, theirs = shape_of(a), shape_of(b)
    if ours is None or theirs is None or len(ours) != len(theirs) or a.ty.dtype != b.ty.dtype:
        return False
    return all(map(tvm.sym.Analyzer().can_prove_equal, ours, theirs))


def _variables(value: relax.Expr) -> Sequence[relax.Var]:
    return [v for v in relax.analysis.free_vars(value) if not isinstance(v.ty, ir.PrimType)]


def _changed_in_place(mod: tvm.IRModule, block: relax.DataflowBlock) -> set[relax.Var]:
    """What reads or makes these must stay where it is."""
    changed = set[relax.Var]()
    for call in (b.value for b in block.bindings if operator_of(b.value) in _IN_PLACE):
        arguments = call.args[1].fields if operator_of(call) == _IN_PLACE[0] else call.args[1:]
        changed.update(arguments[int(at)] for at in call.attrs.inplace_indices if at >= 0)
    for binding in reversed(block.bindings) if changed else ():
        call = binding.value
        if binding.var in changed and operator_of(call) == "relax.call_tir":
            func = mod[call.args[0]]
            if isinstance(func, tirx.PrimFunc) and relax.analysis.has_reshape_pattern(func):
                changed.update(_variables(call))  # it will be a view of that
    return changed


def _tuples_used_whole(block: relax.DataflowBlock) -> set[relax.Var]:
    """A call's several results are only followed where each is picked out."""
    tuples = {b.var for b in block.bindings if isinstance(b.var.ty, ir.TupleType)}
    whole = {variable for variable in tuples if not isinstance(variable, relax.DataflowVar)}
    for binding in block.bindings if tuples else ():
        if not isinstance(binding.value, relax.TupleGetItem):
            whole.update(tuples.intersection(_variables(binding.value)))
    return whole
