"""Keeps indices simple as kernels are fused, so that the rules still know what they see."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched._graph.kernel import Kernel, Step, axes_over
from tirsched.schedules.analysis.attention.places import COMPARISONS, Ranges
from tirsched.schedules.analysis.split_axes import SplitAxes
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import libm
from tirsched.schedules.core.axes import Axes


def reshaped(index: Sequence[Expr], old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
    """The same element in a tensor of the shape `new`. Only axes that change are divided."""
    if ex.same(list(old), list(new)):
        return list(index)
    result, places, waiting = list[Expr](), [*zip(index, old, strict=True)], list[Expr]()
    for size in new:
        waiting.append(size)
        # Leading axes of both shapes that hold equally many elements stand for one another.
        for count in range(len(places) + 1):
            if (
                ex.static(ex.simplify(math.prod(n for _, n in places[:count]) - math.prod(waiting)))
                == 0
            ):
                result += _divided(places[:count], waiting)
                places, waiting = places[count:], []
                break
    return result + _divided(places, waiting)


def _divided(places: Sequence[tuple[Expr, Expr]], shape: Sequence[Expr]) -> list[Expr]:
    flat = ex.i64(0)
    for at, size in places:
        flat = flat * size + ex.widened(at) if ex.static(size) != 1 else flat
    values = Axes(axes := axes_over(shape)).at(flat)
    return [values[axis] for axis in axes]


def ranges_of(step: Step) -> Ranges:
    return Ranges([step.buffer, *ex.buffers_of(step.value)], step.spatial | step.reduce)


def tidied(step: Step) -> Step:
    """With simple indices, and without the branches that its axes' extents decide."""
    ranges = ranges_of(step)

    def decided(node: Expr) -> Expr:
        if parts := ex.branch_parts(node):
            holds = ex.static(parts[0])
            return node if holds is None else parts[2 - holds]
        if isinstance(node, tirx.And | tirx.Or):
            for known, other in ((node.a, node.b), (node.b, node.a)):
                if ex.static(known) is not None:
                    return other if bool(known.value) == isinstance(node, tirx.And) else known
            return node
        if isinstance(node, ir.Call) or ex.loads(node):
            return node
        if ex.dtype_of(node.a) not in ("int32", "int64"):
            return node
        if isinstance(node, COMPARISONS):
            outcomes = ((True, node), (False, ex.negated(node)))
            return next(
                (tirx.const(holds, "bool") for holds, c in outcomes if ranges.proves(c)), node
            )
        for low, high in ((node.a, node.b), (node.b, node.a)):
            if ranges.proves(low <= high):
                return low if isinstance(node, tirx.Min) else high
        return node

    units = {a: ex.i64(0) for a, n in (step.spatial | step.reduce).items() if ex.static(n) == 1}
    kinds = (*COMPARISONS, tirx.Min, tirx.Max, tirx.And, tirx.Or, tirx.Select, ir.Call)
    value = ex.rewrite(ex.substitute(step.value, units), kinds, decided)
    return replace(step, value=ranges.tidy(ex.rewrite(value, (tirx.Mul, tirx.Div), _unfolded)))


def _unfolded(node: tirx.Mul | tirx.Div) -> Expr:
    """TVM would fold an inlined `0 * x` or `0 / x` even for NaN, and raise on `x / 0`."""

    def hidden(operand: Expr) -> Expr:
        value = operand
        while isinstance(value, tirx.Cast):
            value = value.value
        if not isinstance(value, tirx.FloatImm | tirx.IntImm) or value.value != 0:
            return operand
        zero = libm("fabs", tirx.const(0, "float32"))
        return ex.cast(ex.dtype_of(operand), zero * math.copysign(1, value.value))

    return type(node)(hidden(node.a), hidden(node.b)) if "float" in ex.dtype_of(node) else node


def with_whole_axes(kernel: Kernel) -> Kernel:
    """Undoes reshapes between its steps, by splitting axes until no index divides or joins them."""
    for _ in range(4 * len(kernel.steps) + 4 * len(kernel.inputs)):
        found = next(
            filter(None, (_wanted_shape(kernel, step) for step in kernel.steps[::-1])), None
        )
        if found is None:
            break
        kernel = viewed(kernel, *found)
    return kernel


def _wanted_shape(kernel: Kernel, step: Step) -> tuple[Buffer, list[Expr]] | None:
    reduced, extents = {one.buffer for one in kernel.reductions}, step.spatial | step.reduce
    loads = [x for x in ex.loads(step.value) if kernel.is_product or x.source in reduced]
    axes = SplitAxes(step.buffer.shape)
    if axes.split_for(ex.substitute(loads, dict(zip(step.axes, axes.index, strict=True)))):
        return step.buffer, [*axes.extents.values()]
    for load in loads:
        pairs = zip(load.indices, load.source.shape, strict=True)
        shape = [part for at, size in pairs for part in _joined(at, size, extents)]
        if len(shape) > len(load.indices):
            return load.source, shape
        # The product rule looks for a bias's columns in its last axis.
        if (
            kernel.is_product
            and step is kernel.out
            and load.source not in reduced
            and ex.moving_index(load)
            and ex.static(shape[-1]) == 1
        ):
            return load.source, [size for size in shape if ex.static(size) != 1]
    return None


def _joined(index: Expr, size: Expr, extents: Mapping[Var, Expr]) -> list[Expr]:
    """The extents of the axes that `index` counts through in turn, or else its own."""
    left, inner, parts = ex.used(index, extents), ex.i64(1), list[Expr]()
    if len(left) < 2 or ex.loads(index):
        return [size]
    while left:
        steps = {a: ex.simplify(ex.substitute(index, {a: a + 1}) - index - inner) for a in left}
        axis = next((a for a in left if ex.static(steps[a]) == 0), None)
        if axis is None:
            return [size]
        left = [other for other in left if not other.same_as(axis)]
        parts, inner = [extents[axis], *parts], inner * extents[axis]
    return parts if ex.static(ex.simplify(inner - size)) == 0 else [size]


def viewed(kernel: Kernel, old: Buffer, shape: Sequence[Expr]) -> Kernel:
    """With one of its tensors in another shape."""
    new = blocks.buffer(old.name, shape, str(old.dtype))

    def moved(load: ir.TensorLoad) -> Expr:
        return (
            new[(*reshaped(load.indices, old.shape, shape),)] if load.source.same_as(old) else load
        )

    def changed(step: Step) -> Step:
        if step.buffer.same_as(old):
            axes = (*axes_over(shape),)
            value = step.at(reshaped(axes, shape, old.shape))
            return tidied(replace(step, buffer=new, axes=axes, value=value))
        if old not in set(ex.buffers_of(step.value)):
            return step
        return tidied(replace(step, value=ex.rewrite(step.value, ir.TensorLoad, moved)))

    inputs = (*(new if tensor.same_as(old) else tensor for tensor in kernel.inputs),)
    reductions, outputs = ((*map(changed, steps),) for steps in (kernel.reductions, kernel.outputs))
    return replace(kernel, inputs=inputs, reductions=reductions, outputs=outputs)
