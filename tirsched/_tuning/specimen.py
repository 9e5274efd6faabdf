"""What a trial's library computes. It travels as text, to a worker or to a server."""

import json
from typing import NamedTuple

import tvm
from tvm import ir, tirx

from tirsched._workload import parse_workload
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Case


class Specimen(NamedTuple):
    source: str  # a workload, or a saved function of fixed sizes
    target: str  # as JSON
    problem: str
    incumbent: str  # the configuration that would run without tuning

    @staticmethod
    def of(text: str) -> "Specimen":
        return Specimen(*json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps(self)

    @property
    def is_workload(self) -> bool:
        return not self.source.startswith("{")

    def func(self) -> tirx.PrimFunc:
        if self.is_workload:
            return parse_workload(self.source).func()
        return tvm.ir.load_json(self.source)


def outputs_of(func: tirx.PrimFunc) -> list[tirx.Buffer]:
    written = {store.buffer for store in ex.find(func.body, tirx.BufferStore)}
    return [tensor for tensor in func.params if tensor in written]


def at_typical_sizes(func: tirx.PrimFunc, case: Case[object]) -> tirx.PrimFunc | None:
    """`func` with the sizes that `case` is for, if it can run on random inputs."""
    extents, outputs = case.typical_sizes(), outputs_of(func)
    is_indirect = any(ex.loads([*load.indices]) for load in ex.find(func.body, ir.TensorLoad))
    if not extents or is_indirect or not all(hasattr(one, "shape") for one in func.params):
        return None
    if not ex.same(outputs, func.params[-len(outputs) :]):
        return None
    values: dict[tirx.Var, tirx.Expr] = {}
    for extent, wanted in extents:
        if unknown := ex.scalars(ex.substitute(extent, values)):
            values |= {size: ex.cast(ex.dtype_of(size), 1) for size in unknown}
            least = ex.static(ex.simplify(ex.substitute(extent, values))) or 1
            values[unknown[-1]] = ex.cast(ex.dtype_of(unknown[-1]), max(wanted // least, 1))
    shapes = [[ex.simplify(ex.substitute(n, values)) for n in one.shape] for one in func.params]
    if not all(ex.static(size) for shape in shapes for size in shape):
        return None
    fixed = {
        tensor: tirx.decl_buffer(shape, tensor.dtype, name=tensor.name)
        for tensor, shape in zip(func.params, shapes, strict=True)
        if ex.scalars([*tensor.shape])
    }
    return func.specialize(fixed).with_attr("global_symbol", "main")
