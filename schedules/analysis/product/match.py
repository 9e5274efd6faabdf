"""PrimFunc to `Product`: inlines every stage around the one sum, and sorts its axes."""

import math
from dataclasses import replace

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.product.description import AFTER_PAUSE, Product, Rows
from tirsched.schedules.analysis.product.factors import factors_of
from tirsched.schedules.analysis.product.prologue import Prologue
from tirsched.schedules.analysis.stages import (
    FLOATS,
    Stage,
    inlined,
    read_stages,
    require_plain_reads,
)
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.expr import buffers_of
from tirsched.tir_kernels._products.gemv import MAX_ROWS

_UNRELATED = "its two sums are not products of one input"


def match_product(func: tirx.PrimFunc) -> Product:
    """Raises `Declined` unless `func` is one sum of products with element-wise stages around it."""
    stages = read_stages(func)
    prologue = Prologue(stages)
    sums = [stage for stage in stages if stage.reduce][len(prologue.stages) :]
    plain = len(sums) in (1, 2) and all(len(stage.reduce) == 1 for stage in sums)
    require(plain, "it is not one sum over one axis")
    outputs = [stage for stage in stages if stage.buffer in set(func.params)]
    require(len(outputs) == 1, "it has not exactly one output")
    (summed, *others), (output,) = sums, outputs
    require(ex.static(*summed.reduce.values()), "the sum's length is symbolic or zero")
    require(0 not in map(ex.static, summed.spatial.values()), "the output is empty")
    require(not summed.private_to, "the sum is private to an outer block")

    total, gate_total = Var("total", "float32"), Var("gate_total", "float32")
    values = prologue.resolved(inlined(stages))
    value = values[output.buffer]
    for other in others:
        value = _with_second_sum(summed, other, output, value, gate_total)
    result, out_index = _epilogue(summed, output, value, total)
    extents = summed.spatial | summed.reduce
    units = {axis: ex.i64(0) for axis, extent in extents.items() if ex.static(extent) == 1}
    extents = {axis: extent for axis, extent in extents.items() if axis not in units}
    depth = Axes({axis: e for axis, e in summed.reduce.items() if axis in extents})
    term = _tidy(_term(summed, values[summed.buffer]), units, extents)
    a, b, outside = factors_of(term, summed.spatial, depth)
    result = ex.substitute(_tidy(result, units, extents), {total: math.prod(outside, start=total)})
    require_plain_reads(func, [a, b, result], output.buffer)
    _require_one_axis_per_index([a, b], extents)
    require(set(buffers_of(a)).isdisjoint(buffers_of(b)), "both factors read the same tensor")

    both_vary = all(ex.used(factor, depth.extents) for factor in (a, b))
    require(both_vary or not depth.extents, "a factor is constant along the sum")
    spatial = {axis: e for axis, e in summed.spatial.items() if axis in extents}
    last = [at for at in out_index if at in spatial][-1:]
    # Whichever is written first, the activations are the plain factor, or lack the last axis.
    a, b = sorted(
        (a, b), key=lambda one: (not isinstance(one, ir.TensorLoad), bool(ex.used(one, last)))
    )
    x, w, batch, rows, columns = _sort_axes(a, b, spatial)
    by_expert = any(ex.loads(load.indices) for load in ex.loads(w))
    across = ex.used([load.indices[-1:] for load in ex.loads([x, w])], batch.extents)
    strided = across and depth.extents
    require(columns.extents or by_expert or not strided, "it sums products down columns")
    w, exists = _clamp_gathers(w, batch)
    if exists is not None:
        result = ex.substitute(result, {total: tirx.Select(exists, total, ex.cast("float32", 0))})
    out_index = tuple(ex.substitute(at, units) for at in out_index)
    axes, gate = (batch, rows, columns, depth), None
    for other in others:
        same_axes = dict.fromkeys(other.spatial, ex.i64(0)) | other.at(list(summed.index))
        same_axes |= dict(zip(other.reduce, summed.reduce, strict=True))
        term = _tidy(ex.substitute(_term(other, values[other.buffer]), same_axes), units, extents)
        weights = [one for one in map(ex.without_widening, (term.a, term.b)) if not ex.same(one, x)]
        alike = len(weights) == 1 and ex.same(*(ex.used(one, extents) for one in (weights[0], w)))
        require(alike and exists is None and not outside, _UNRELATED)
        require_plain_reads(func, weights, output.buffer)
        gate = gate_total, weights[0]
    folds = [fold._replace(term=_tidy(fold.term, {}, extents)) for fold in prologue.along(depth)]
    if folds:
        only_x = not ex.used([w, result, gate], [fold.result for fold in folds])
        require(
            only_x and not rows.extents and not batch.extents, "it is not one sum over one axis"
        )
        require_plain_reads(func, [fold.term for fold in folds], output.buffer)
    told = (func.attrs or {}).get(AFTER_PAUSE)
    theirs = (Rows(func.params[int(at)], int(first), int(count)) for at, first, count in told or ())
    product = Product(*axes, total, result, output.buffer, out_index, x, w, (*func.params,), gate)
    return replace(
        product, folds=(*folds,), follows_pause=told is not None, next_weights=(*theirs,)
    )


def _with_second_sum(summed: Stage, other: Stage, output: Stage, value: Expr, total: Var) -> Expr:
    """`value` with `total` for the sum `other`, which must be read just where `summed` is."""
    sizes = ([stage.buffer.shape, [*stage.reduce.values()]] for stage in (summed, other))
    require(ex.same(*sizes) and not output.reduce and not other.private_to, _UNRELATED)
    reads = [x for x in ex.loads(value) if x.source in {summed.buffer, other.buffer}]
    require(
        all(ex.same(x.indices, reads[0].indices) for x in reads), "the output mixes several sums"
    )
    second = {x: ex.cast(ex.dtype_of(x), total) for x in reads if x.source.same_as(other.buffer)}
    require(second, _UNRELATED)
    require(
        not ex.used([x.indices for x in ex.loads(value)], [other.buffer]),
        "a tensor is indexed by the sum",
    )
    return ex.replace(value, ir.TensorLoad, second)


def _term(summed: Stage, update: Expr) -> tirx.Mul:
    require(ex.dtype_of(update) in FLOATS, "the sum is not float16, bfloat16 or float32")
    start = ex.simplify(summed.init)
    require(isinstance(start, tirx.FloatImm) and start.value == 0, "the sum does not start at 0")
    require(isinstance(update, tirx.Add), "the reduction is not a sum")
    terms = [side for side in (update.a, update.b) if not summed.is_accumulator(side)]
    require(len(terms) == 1, "the reduction is not a sum")
    term = ex.without_widening(terms[0])
    require(isinstance(term, tirx.Mul), "the sum is not of products")
    return term


def _epilogue(
    summed: Stage, output: Stage, value: Expr, total: Var
) -> tuple[Expr, tuple[Expr, ...]]:
    """The output's value and index in terms of the sum's axes."""
    declared = ex.cast(str(summed.buffer.dtype), total)
    if output is summed:
        return declared, summed.index
    reads = [load for load in ex.loads(value) if load.source.same_as(summed.buffer)]
    require(reads, "the output does not use the sum")
    units = {axis: ex.i64(0) for axis, e in output.spatial.items() if ex.static(e) == 1}
    indices = [[ex.simplify(ex.widened(ex.substitute(i, units))) for i in r.indices] for r in reads]
    require(all(ex.same(index, indices[0]) for index in indices), "the output mixes several sums")
    renamed = dict(units)
    for axis, at in summed.at(indices[0]).items():
        if ex.static(summed.spatial[axis]) != 1:
            fresh = at in output.spatial and at not in renamed
            require(
                fresh and ex.same(output.spatial[at], summed.spatial[axis]), "it reshapes the sum"
            )
            renamed[at] = axis
    require(len(renamed) == len(output.spatial), "the output repeats the sum")
    value = ex.rewrite(
        value, ir.TensorLoad, lambda load: declared if load.source.same_as(summed.buffer) else load
    )
    indexed = ex.used([load.indices for load in ex.loads(value)], [total])
    require(not indexed, "a tensor is indexed by the sum")
    return ex.substitute(value, renamed), tuple(ex.substitute(at, renamed) for at in output.index)


def _tidy(expr: Expr, units: dict[Var, Expr], extents: dict[Var, Expr]) -> Expr:
    """`expr` with unit axes at 0 and every index a simplified int64."""
    analyzer = tvm.sym.Analyzer()
    for axis, extent in extents.items():
        analyzer.bind(axis, ir.Range.from_min_extent(ex.i64(0), extent))

    def tidy(load: ir.TensorLoad) -> Expr:
        return tirx.BufferLoad(
            load.source, [analyzer.simplify(ex.widened(at)) for at in load.indices]
        )

    return ex.rewrite(ex.substitute(expr, units), ir.TensorLoad, tidy)


def _require_one_axis_per_index(factors: list[Expr], extents: dict[Var, Expr]) -> None:
    for load in ex.loads(factors):
        sliding = any(len(ex.used(at, extents)) > 1 for at in load.indices)
        require(not sliding, "an index mixes axes, as in a convolution")


def _sort_axes(a: Expr, b: Expr, spatial: dict[Var, Expr]) -> tuple[Expr, Expr, Axes, Axes, Axes]:
    """`(x, w, batch, rows, columns)`."""
    gathered = {
        axis for load in ex.loads([a, b]) for axis in ex.used(ex.loads(load.indices), spatial)
    }
    only_a, only_b = (
        Axes({v: spatial[v] for v in axes if v not in gathered and not ex.used(other, [v])})
        for axes, other in ((ex.used(a, spatial), b), (ex.used(b, spatial), a))
    )
    own = only_a.extents | only_b.extents
    batch = Axes({axis: extent for axis, extent in spatial.items() if axis not in own})
    if _rank_as_rows(only_b) < _rank_as_rows(only_a):
        a, b, only_a, only_b = b, a, only_b, only_a
    require(not any(ex.loads(load.indices) for load in ex.loads(a)), "the activations are gathered")
    return a, b, batch, only_a, only_b


def _rank_as_rows(axes: Axes) -> int:
    """The activations are the side with a few rows, or else with a symbolic count."""
    size = ex.static(axes.size)
    return MAX_ROWS + 1 if size is None else size if size <= MAX_ROWS else MAX_ROWS + 2


def _clamp_gathers(w: Expr, batch: Axes) -> tuple[Expr, Expr | None]:
    """Keeps ids that were read from a tensor in range, and says when they already were."""
    in_range: list[Expr] = []
    analyzer = tvm.sym.Analyzer()

    def clamp(index: Expr, size: Expr) -> Expr:
        if not ex.loads(index):
            return index
        varies = {v for v in ex.find(index, Var) if isinstance(v.ty, ir.PrimType)}
        sizes = set(ex.find([source.shape for source in buffers_of(w)], Var))
        require(varies <= set(batch.extents) | sizes, "the weights are gathered along the sum")
        inside = tirx.all(index >= 0, index < ex.i64(size))
        if ex.is_conditional(w) or analyzer.can_prove(inside):
            return index
        in_range.append(inside)
        return tirx.min(tirx.max(index, ex.i64(0)), ex.i64(size) - 1)

    def guard(load: ir.TensorLoad) -> Expr:
        pairs = zip(load.indices, load.source.shape, strict=True)
        return tirx.BufferLoad(load.source, [clamp(index, size) for index, size in pairs])

    clamped = ex.rewrite(w, ir.TensorLoad, guard)
    # Where the function selects among weights, it has its own meaning for an id out of range.
    return clamped, ex.all_of(in_range) if in_range and not ex.find(w, tirx.Select) else None
