"""Brings a sum into the form from which schedule primitives reach a tensor intrinsic.

No primitive widens an accumulator, takes a branch out of a factor, or swaps a function for an
accurate one. A function that needs none of that is left as it is.
"""

from collections.abc import Mapping, Sequence

import tvm
from tvm import ir, s_tir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.contraction.sum import Sum, read_sum
from tirsched.schedules.analysis.split_axes import SplitAxes
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.axes import Axes


def prepared(func: tirx.PrimFunc) -> tirx.PrimFunc:
    found = read_sum(func)
    axes = SplitAxes(found.stage.buffer.shape)
    # Grouped channels are two axes: one that both factors have, and one of the weights alone.
    while axes.split_for(
        _tidy(ex.substitute(found.factors, found.stage.at(axes.index)), axes.extents)
    ):
        pass
    if not axes.parts and _is_plain(func, found):
        return func
    return _rebuilt(func, found, axes)


def _is_plain(func: tirx.PrimFunc, found: Sum) -> bool:
    """Each stage is one block under its own loops, and the sum is `c += wide(a) * wide(b)`."""
    realizes = ex.find(func.body, s_tir.SBlockRealize)[:-1]
    nests = list(getattr(func.body.block.body, "seq", [func.body.block.body]))
    if not len(nests) == len(realizes) == len(found.stages) or not ex.same(
        accurate(func.body), func.body
    ):
        return False
    for nest, realize in zip(nests, realizes, strict=True):
        counters = [loop.loop_var for loop in ex.find(nest, tirx.For)][::-1]
        kinds = [axis.iter_type for axis in realize.block.iter_vars]
        in_order = ex.same(list(realize.iter_values), counters) and kinds == sorted(kinds)
        if not in_order or not isinstance(realize.block.body, tirx.BufferStore):
            return False
    stage, update = found.stage, found.stage.value
    if str(stage.buffer.dtype) != found.accumulator or not stage.is_accumulator(update.a):
        return False
    loads = ex.loads(update.b)
    widened = [ex.cast(found.accumulator, load) for load in loads]
    distinct = len(ex.buffers_of(loads)) == len(loads) == 2 and ex.dtype_of(loads[0]) == found.dtype
    return distinct and ex.same(update.b, tirx.Mul(*widened))


def _tidy(root: Sequence[Expr], extents: Mapping[Var, Expr]) -> list[Expr]:
    analyzer = tvm.sym.Analyzer()
    for axis, extent in extents.items():
        analyzer.bind(axis, ir.Range.from_min_extent(ex.i64(0), extent))

    def tidy(load: ir.TensorLoad) -> Expr:
        return tirx.BufferLoad(
            load.source, [analyzer.simplify(ex.widened(at)) for at in load.indices]
        )

    return list(ex.rewrite(root, ir.TensorLoad, tidy))


def _rebuilt(func: tirx.PrimFunc, found: Sum, axes: SplitAxes) -> tirx.PrimFunc:
    stage, output, wide = found.stage, found.output, found.accumulator
    units = {axis: ex.i64(0) for axis in stage.spatial}
    extents = axes.extents | stage.reduce
    factors = _tidy(ex.substitute(found.factors, units | stage.at(axes.index)), extents)
    nests, operands = [], []
    for name, factor in zip("ab", factors, strict=True):
        own = {axis: extents[axis] for axis in ex.used(factor, extents)}
        operands.append(tirx.BufferLoad(blocks.buffer(name, [*own.values()], found.dtype), [*own]))
        nests.append(blocks.defining(operands[-1], accurate(factor), own))
    total = tirx.BufferLoad(blocks.buffer("total", [*axes.extents.values()], wide), [*axes.extents])
    term = tirx.Mul(*(ex.cast(wide, operand) for operand in operands))
    nests.append(blocks.defining(total, total + term, axes.extents, stage.reduce, ex.cast(wide, 0)))

    def from_total(load: ir.TensorLoad) -> Expr:
        if not load.source.same_as(stage.buffer):
            return load
        places: dict[Var, Expr] = {}
        for whole, at in zip(axes.index, load.indices, strict=True):
            places |= Axes({one: axes.extents[one] for one in ex.used(whole, axes.extents)}).at(
                ex.widened(at)
            )
        return ex.cast(ex.dtype_of(load), ex.substitute(total, places))

    result = accurate(ex.rewrite(found.result, ir.TensorLoad, from_total))
    nests.append(
        blocks.defining(tirx.BufferLoad(output.buffer, output.index), result, output.spatial)
    )
    return blocks.with_body(func, blocks.sequence(nests), ex.buffers_of([*operands, total]))
