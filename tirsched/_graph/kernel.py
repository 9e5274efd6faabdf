"""What a call computes, in the form in which calls are fused: reductions, and then outputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.analysis.stages import inlined, read_stages, require_plain_reads
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.expr import moving_index

_TYPICAL_SIZE = 1009  # stands in for a symbolic size, where tensors are compared
_CHEAP_CALLS = ("if_then_else", "isnan", "fabs", "reinterpret")


@dataclass(frozen=True, eq=False)
class Step:
    """`buffer[axes] = value`. In a reduction, `total` is the result so far, from `start` on."""

    buffer: Buffer
    axes: tuple[Var, ...]
    value: Expr
    reduce: dict[Var, Expr] = field(default_factory=dict)
    total: Var | None = None
    start: Expr | None = None

    @staticmethod
    def over(name: str, axes: Mapping[Var, Expr], value: Expr) -> "Step":
        return Step(blocks.buffer(name, [*axes.values()], ex.dtype_of(value)), (*axes,), value)

    @property
    def spatial(self) -> dict[Var, Expr]:
        return dict(zip(self.axes, self.buffer.shape, strict=True))

    @property
    def moving(self) -> list[Var]:
        """The axes that have more than one element."""
        return [axis for axis, size in self.spatial.items() if ex.static(size) != 1]

    def at(self, index: Sequence[Expr]) -> Expr:
        return ex.substitute(self.value, dict(zip(self.axes, map(ex.widened, index), strict=True)))

    def nest(self) -> tirx.Stmt:
        target = tirx.BufferLoad(self.buffer, self.axes)
        value = ex.substitute(self.value, {self.total: target})
        return blocks.defining(target, value, self.spatial, self.reduce, self.start)


def axes_over(shape: Sequence[Expr]) -> dict[Var, Expr]:
    return {blocks.index_var(f"i{at}"): ex.i64(size) for at, size in enumerate(shape)}


def elements(tensor: Buffer) -> int:
    count = ex.i64(math.prod(tensor.shape))
    typical = dict.fromkeys(ex.scalars(count), ex.i64(_TYPICAL_SIZE))
    return ex.static(ex.simplify(ex.substitute(count, typical))) or _TYPICAL_SIZE


def size_in_bytes(tensor: Buffer) -> int:
    return elements(tensor) * ex.item_bytes(tensor.dtype)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its sizes are in the caller's variables. Element-wise work is inlined where it is used."""

    name: str
    inputs: tuple[Buffer, ...]
    reductions: tuple[Step, ...]
    outputs: tuple[Step, ...]
    is_product: bool = False  # or a convolution or pooling: an element serves several sums

    @property
    def steps(self) -> tuple[Step, ...]:
        return *self.reductions, *self.outputs

    @property
    def out(self) -> Step:
        return self.outputs[-1]

    @cached_property
    def loads(self) -> list[ir.TensorLoad]:
        return ex.loads([step.value for step in self.steps])

    @cached_property
    def length(self) -> int:
        return len(ex.find([step.value for step in self.steps], Expr))

    @property
    def is_map(self) -> bool:
        return not self.reductions and len(self.outputs) == 1

    @cached_property
    def gathers(self) -> bool:
        return any(ex.loads(load.indices) for load in self.loads)

    @cached_property
    def is_view(self) -> bool:
        return self.is_map and isinstance(self.out.value, ir.TensorLoad) and not self.gathers

    @cached_property
    def only_moves(self) -> bool:
        """Whether it is a view, a cast, or both."""
        value = self.out.value
        while isinstance(value, tirx.Cast):
            value = value.value
        return self.is_map and isinstance(value, ir.TensorLoad) and not self.gathers

    @cached_property
    def is_costly(self) -> bool:
        """Whether working an element out again takes longer than loading it."""
        values = [step.value for step in self.steps]
        calls = (ex.function_name(call) not in _CHEAP_CALLS for call in ex.find(values, ir.Call))
        return any(calls) or any("float" in ex.dtype_of(q) for q in ex.find(values, tirx.Div))

    @cached_property
    def transposes(self) -> bool:
        """Whether neighbours in the output lie in different rows of an input."""
        last = self.out.moving[-1:]
        return any(ex.used(moving_index(load)[:-1], last) for load in self.loads)

    def loads_of(self, slot: int) -> list[ir.TensorLoad]:
        return [load for load in self.loads if load.source.same_as(self.inputs[slot])]

    def is_elementwise_in(self, slot: int) -> bool:
        """Whether each output reads only the element of that input that lies at its own place."""
        sizes = [
            [size for size in tensor.shape if ex.static(size) != 1]
            for tensor in (self.inputs[slot], self.out.buffer)
        ]
        places = map(moving_index, self.loads_of(slot))
        return ex.same(*sizes) and all(ex.same(place, self.out.moving) for place in places)

    @cached_property
    def variables(self) -> list[Var]:
        """The caller's, of which some may be known only once another call has run."""
        own = {v for step in self.steps for v in (*step.axes, *step.reduce, step.total)}
        parts = [[s.value, s.buffer.shape, [*s.reduce.values()]] for s in self.steps]
        return [v for v in ex.scalars([parts, [t.shape for t in self.inputs]]) if v not in own]

    @cached_property
    def sizes(self) -> list[Var]:
        """The variables that no extent of a parameter gives away."""
        tensors = [*self.inputs, *(step.buffer for step in self.outputs)]
        known = {size for tensor in tensors for size in tensor.shape}
        return [variable for variable in self.variables if variable not in known]

    @cached_property
    def func(self) -> tirx.PrimFunc:
        outputs = [step.buffer for step in self.outputs]
        steps, loads = list(self.steps), self.loads
        if self.reductions and isinstance(self.out.value, ir.TensorLoad):
            last, load = self.reductions[-1], self.out.value
            copies = load.source.same_as(last.buffer) and ex.same(
                last.buffer.shape, outputs[-1].shape
            )
            alone = sum(other.source.same_as(last.buffer) for other in loads) == 1
            if copies and alone and ex.same(moving_index(load), self.out.moving):
                steps[len(self.reductions) - 1] = replace(last, buffer=steps.pop().buffer)
        own = [step.buffer for step in steps if step.buffer not in set(outputs)]
        body = blocks.scope("root", blocks.sequence([step.nest() for step in steps]), own)
        func = tirx.PrimFunc([*self.inputs, *self.sizes, *outputs], body)
        return s_tir.renew_defs(func.with_attr({"s_tir": True, "tirx.noalias": True}))


def _reuses(step: Step) -> bool:
    return any(
        len(ex.used(load, step.moving)) < len(step.moving)
        or any(ex.used(at, step.reduce) and ex.used(at, step.axes) for at in load.indices)
        for load in ex.loads(step.value)
        if ex.used(load, step.reduce)
    )


def read_kernel(name: str, func: tirx.PrimFunc, inputs: int, sizes: Mapping[Var, Expr]) -> Kernel:
    """Raises `Declined`. `sizes` gives each of the function's variables in the caller's."""
    stages, tensors = read_stages(func), [p for p in func.params if hasattr(p, "shape")]
    values, results = inlined(stages), tensors[inputs:]
    by_buffer = {stage.buffer: stage for stage in stages}
    require(set(results) == by_buffer.keys() & set(tensors), "it does not write just its outputs")
    require(not any(stage.private_to for stage in stages), "a buffer is private to a block")
    require(set(ex.scalars([t.shape for t in tensors])) <= sizes.keys(), "a size is unknown")
    own = {
        old: blocks.buffer(old.name, _resolved(old.shape, sizes), str(old.dtype))
        for old in (*tensors, *by_buffer)
    }
    steps: dict[Buffer, Step] = {}
    for stage in stages:
        if not stage.reduce and stage.buffer not in set(results):
            continue
        axes, total = axes_over(own[stage.buffer].shape), Var("total", str(stage.buffer.dtype))
        value = values[stage.buffer]
        value = ex.replace(
            value, ir.TensorLoad, {x: total for x in ex.loads(value) if stage.is_accumulator(x)}
        )
        reduced = {x: Var("reduced", ex.dtype_of(x)) for x in ex.loads(value) if x.source in steps}
        require_plain_reads(func, [ex.replace(value, ir.TensorLoad, reduced)], results[0])
        require(ex.is_pure(value), "it calls a function that has effects")
        require(not ex.find(stage.init, Var), "a reduction does not start from a constant")
        units = {axis: ex.i64(0) for axis, size in axes.items() if ex.static(size) == 1}
        places = dict.fromkeys(stage.spatial, ex.i64(0)) | stage.at(ex.substitute([*axes], units))
        value = ex.substitute(value, {**places, **own, **sizes})
        reduce = dict(zip(stage.reduce, _resolved([*stage.reduce.values()], sizes), strict=True))
        steps[stage.buffer] = Step(own[stage.buffer], (*axes,), value, reduce, total, stage.init)
    outputs = [steps[tensor] for tensor in results]
    reductions = [step for step in steps.values() if step.reduce]
    read, is_product = (own[tensor] for tensor in tensors[:inputs]), any(map(_reuses, reductions))
    return Kernel(name, (*read,), (*reductions,), (*_apart(outputs),), is_product)


def _resolved(shape: Sequence[Expr], sizes: Mapping[Var, Expr]) -> list[Expr]:
    extents = [ex.simplify(ex.widened(ex.substitute(size, sizes))) for size in shape]
    require(0 not in map(ex.static, extents), "a tensor is empty")
    return extents


def _apart(outputs: list[Step]) -> Iterator[Step]:
    """An output that is a reduction becomes a copy of one, so that every output can be inlined."""
    for step in outputs:
        axes = axes_over(step.buffer.shape)
        yield Step.over(step.buffer.name, axes, step.buffer[(*axes,)]) if step.reduce else step
