"""Marks the GEMV that follows the paged cache's attention.

Memory is nearly idle while one token attends. Such a GEMV starts early, and fetches its own weights
and then the next GEMV's, which it takes as more parameters.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import tvm
from tvm import ir, relax, s_tir, tirx
from tvm.relax.analysis import all_global_vars, all_vars
from tvm.target import Target

from tirsched.schedules.analysis.product.description import AFTER_PAUSE, Rows
from tirsched.schedules.analysis.product.match import match_product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.rule import sparing_the_model
from tirsched.schedules.core.targets import gpu_for
from tirsched.schedules.products.gemv.prefetch import weight_rows
from tirsched.schedules.products.rule import Products

_ATTENTION = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"
_CALL_TIR, _RESHAPE = ir.Op.get("relax.call_tir"), ir.Op.get("relax.reshape")
_Weights = list[tuple[relax.Expr, Rows]]


def mark_pauses(target: Target) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        gpu = gpu_for(target)
        return _Marker(mod).result() if gpu and gpu.hopper else mod

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.mark_pauses")


class _Marker:
    def __init__(self, mod: tvm.IRModule) -> None:
        self._mod, self._builder = mod, relax.BlockBuilder(mod.clone())
        self._weight_rows = functools.cache(lambda name: _weight_rows(mod[name]))
        self._replaced = set[ir.GlobalVar]()

    def result(self) -> tvm.IRModule:
        called = set[ir.GlobalVar]()
        for name, func in self._mod.functions_items():
            if isinstance(func, relax.Function):
                self._builder.update_func(name, func := self._rewritten(func))
                called.update(all_global_vars(func))
        mod = self._builder.get()
        for name in self._replaced - called:
            if "global_symbol" not in mod[name].attrs:
                del mod[name]
        return mod

    def _rewritten(self, func: relax.Function) -> relax.Function:
        given = _given(func)
        marked = dict(call for block in func.body.blocks for call in self._marked(block, given))
        if not marked:
            return func
        made = [
            type(block)([marked.get(binding.var, binding) for binding in block.bindings])
            for block in func.body.blocks
        ]
        body = relax.SeqExpr(made, func.body.body)
        changed = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
        return self._builder.normalize(changed)

    def _marked(
        self, block: relax.BindingBlock, given: dict[relax.Var, relax.Expr]
    ) -> Iterator[tuple[relax.Var, relax.VarBinding]]:
        long = [binding for binding in block.bindings if not _is_brief(binding)]
        for before, binding, after in zip(long, long[1:], [*long[2:], None], strict=False):
            if _callee(before) == _ATTENTION and self._weights(binding):
                theirs = [(given.get(w, w), rows) for w, rows in self._weights(after)]
                ready = [pair for pair in theirs if given.keys() >= set(all_vars(pair[0]))]
                yield binding.var, relax.VarBinding(binding.var, self._told(binding.value, ready))

    def _weights(self, binding: relax.Binding | None) -> _Weights:
        """Empty unless it calls a product."""
        if binding is None or getattr(binding.value, "op", None) != _CALL_TIR:
            return []
        name, inputs, *_ = binding.value.args
        arguments = dict(zip(self._mod[name].params, inputs.fields, strict=False))
        return [(arguments[rows.matrix], rows) for rows in self._weight_rows(name)]

    def _told(self, call: relax.Call, theirs: _Weights) -> relax.Call:
        name, inputs, *rest = call.args
        func, count = self._mod[name], len(inputs.fields)
        more = {weight: rows.matrix for weight, rows in theirs}
        parameters = [
            *func.params[:count],
            *map(_parameter_like, more.values()),
            *func.params[count:],
        ]
        runs = [[count + [*more].index(weight), rows.first, rows.count] for weight, rows in theirs]
        told = tirx.PrimFunc(parameters, func.body, func.ret_type, func.attrs)
        told = s_tir.renew_defs(told.with_attr(AFTER_PAUSE, runs).without_attr("global_symbol"))
        callee = self._builder.add_func(told, f"{name.name_hint}_early")
        self._replaced.add(name)
        arguments = [callee, relax.Tuple([*inputs.fields, *more]), *rest]
        return relax.Call(call.op, arguments, call.attrs, call.ty_args)


def _given(func: relax.Function) -> dict[relax.Var, relax.Expr]:
    """Its parameters, their items and views of those, each as an expression that holds anywhere."""
    given = {parameter: parameter for parameter in func.params}
    for binding in (binding for block in func.body.blocks for binding in block.bindings):
        value = binding.value
        if getattr(value, "tuple_value", None) in given:
            given[binding.var] = relax.TupleGetItem(given[value.tuple_value], value.index)
        elif getattr(value, "op", None) == _RESHAPE and value.args[0] in given:
            given[binding.var] = relax.op.reshape(given[value.args[0]], binding.var.ty.shape)
    return given


def _parameter_like(weights: tirx.Buffer) -> tirx.Buffer:
    """It must take whatever tensor the next kernel does."""
    limits = {"data_alignment": weights.data_alignment, "offset_factor": weights.offset_factor}
    start = {"elem_offset": weights.elem_offset, "layout": None}
    return tirx.decl_buffer(weights.shape, weights.dtype, "next_weights", **limits, **start)


def _callee(binding: relax.Binding) -> str:
    """The name of a function of the runtime, if it calls one."""
    return getattr((getattr(binding.value, "args", None) or [None])[0], "global_symbol", "")


def _is_brief(binding: relax.Binding) -> bool:
    """Whether it reads little more than it writes, as a view, a norm or a residual does."""
    if getattr(binding.value, "op", None) != _CALL_TIR:
        return not _callee(binding)
    return sum(map(_elements, binding.value.args[1].fields)) <= 4 * _elements(binding.var)


def _elements(value: relax.Expr) -> int:
    """Of a tensor or a tuple of them. A symbolic size counts as 1."""
    types = getattr(value.ty, "fields", [value.ty])
    shapes = (getattr(getattr(one, "shape", None), "values", ()) for one in types)
    return sum(math.prod(ex.static(size) or 1 for size in shape) for shape in shapes)


def _weight_rows(func: tirx.PrimFunc) -> list[Rows]:
    """Empty unless it is a product that reads its weights row by row."""
    if AFTER_PAUSE not in func.attrs and not func.attrs.get("tirx.is_scheduled"):
        with sparing_the_model(Products(), func), contextlib.suppress(Declined):
            return weight_rows(match_product(func))
    return []
