"""Sees a sum as a batched matrix product: sorts its axes, and says how to read its operands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.contraction.prepare import prepared
from tirsched.schedules.analysis.contraction.sum import Sum, read_sum
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require

_PIECE_BYTES = 16
OUTPUT_RUN = 4  # elements that the epilogue takes at once
Read = Literal["copy", "vector", "gather"]


class Operand(NamedTuple):
    # "copy": 16 bytes at a time, as they are. "vector": likewise, through registers, as padding
    # and arithmetic need. "gather": by elements.
    read: Read
    along_depth: bool  # rather than along its rows or columns, its elements lie side by side
    lanes: int = 1  # of a vector
    packed: bool = False  # a first kernel writes it out as whole tiles, as im2col does

    @property
    def transposed(self) -> bool:
        return self.read != "gather" and not self.along_depth


class Group(NamedTuple):
    """Axes that are fused into one."""

    places: list[int]  # among the sum's axes, the outermost first
    size: Expr


@dataclass(frozen=True, eq=False)
class Contraction:
    """`c[batch, row, column] += a[batch, row, depth] * b[batch, column, depth]`."""

    func: tirx.PrimFunc  # prepared
    sum_stage: int  # among its blocks
    output_stage: int
    dtype: str
    batch: Group
    rows: Group
    columns: Group
    depth: Group
    a: Operand
    b: Operand
    b_first: bool  # in the product, as it is written
    output_in_runs: bool


def match_contraction(func: tirx.PrimFunc) -> Contraction:
    found = read_sum(func := prepared(func))
    stage, every = found.stage, found.stage.spatial | found.stage.reduce
    units = {axis: ex.i64(0) for axis, extent in every.items() if ex.static(extent) == 1}
    require(0 not in map(ex.static, every.values()), "the sum or its output is empty")
    factors, accesses = ex.substitute(found.factors, units), _output_accesses(found, units)
    order = ex.find(accesses[0].indices, Var) if accesses else stage.spatial
    spatial = [axis for axis in order if axis in stage.spatial.keys() - units.keys()]
    used = [set(ex.used(factor, every)) for factor in factors]
    summed = [axis for axis in stage.reduce if axis not in units]
    require(summed and {*summed} <= used[0] & used[1], "a factor is constant along the sum")
    require({*spatial} <= used[0] | used[1], "the output repeats the sum")
    batch = [axis for axis in spatial if axis in used[0] & used[1]]
    own = [[axis for axis in spatial if axis in some - {*batch}] for some in used]
    require(all(own), "no factor is used for several outputs, as in a depthwise convolution")
    # The output's innermost axis is a column, whichever factor comes first.
    b_first = next(axis for axis in reversed(spatial) if axis not in {*batch}) in used[0]
    (a, b), (rows, columns) = (pair[:: -1 if b_first else 1] for pair in (list(factors), own))
    depth = _depth_order(summed, [a, b], every)

    def group(axes: list[Var]) -> Group:
        places = [next(at for at, one in enumerate(every) if one.same_as(axis)) for axis in axes]
        return Group(
            places, ex.simplify(math.prod((every[axis] for axis in axes), start=ex.i64(1)))
        )

    return Contraction(
        func,
        next(at for at, one in enumerate(found.stages) if one is stage),
        next(at for at, one in enumerate(found.stages) if one is found.output),
        found.dtype,
        group(batch),
        group(rows),
        group(columns),
        group(depth),
        _operand(a, rows, depth, every),
        _operand(b, columns, depth, every),
        b_first,
        bool(accesses) and all(_is_in_runs(one, columns, every, OUTPUT_RUN) for one in accesses),
    )


def _output_accesses(found: Sum, units: Mapping[Var, Expr]) -> list[ir.TensorLoad]:
    """The output's element and the epilogue's loads, in the sum's axes; none after a reshape."""
    stage, output = found.stage, found.output
    read = next(load for load in ex.loads(found.result) if load.source.same_as(stage.buffer))
    pairs = [
        (ex.simplify(at), axis)
        for axis, at in stage.at(list(read.indices)).items()
        if axis not in units
    ]
    renamed = {
        axis: ex.i64(0) for axis, extent in output.spatial.items() if ex.static(extent) == 1
    } | dict(pairs)
    if renamed.keys() != output.spatial.keys():
        return []
    others = [load for load in ex.loads(found.result) if not load.source.same_as(stage.buffer)]
    return list(ex.substitute([tirx.BufferLoad(output.buffer, output.index), *others], renamed))


def _offset(load: ir.TensorLoad) -> Expr:
    shape = [*map(ex.i64, load.source.shape)]
    return sum(
        (ex.widened(at) * math.prod(shape[n + 1 :]) for n, at in enumerate(load.indices)), ex.i64(0)
    )


def _stride(load: ir.TensorLoad, axis: Var) -> int | None:
    offset = _offset(load)
    return ex.static(ex.simplify(ex.substitute(offset, {axis: axis + 1}) - offset))


def _least_stride(factor: Expr, axis: Var) -> float:
    strides = (_stride(load, axis) for load in ex.loads(factor) if ex.used(load, [axis]))
    return min((abs(stride) for stride in strides if stride), default=math.inf)


def _depth_order(summed: list[Var], factors: list[Expr], extents: Mapping[Var, Expr]) -> list[Var]:
    """As they lie in one factor: the one that lets more factors be read in pieces."""
    orders = [sorted(summed, key=lambda axis: -_least_stride(factor, axis)) for factor in factors]
    each = _PIECE_BYTES // ex.item_bytes(ex.dtype_of(factors[0]))
    return max(orders, key=lambda order: sum(_is_in_runs(f, order, extents, each) for f in factors))


def _operand(
    factor: Expr, own: list[Var], depth: list[Var], extents: Mapping[Var, Expr]
) -> Operand:
    item = ex.item_bytes(ex.dtype_of(factor))
    each = _PIECE_BYTES // item
    for axes in [depth, own] if item == 2 else [depth]:  # tensor cores transpose only 16 bits
        if _is_in_runs(factor, axes, extents, each):
            is_load = isinstance(factor, ir.TensorLoad) and ex.simplify(
                ex.widened(factor.indices[-1])
            ).same_as(axes[-1])
            in_one_axis = int(extents[axes[-1]]) % each == 0
            # TVM has wider vectors only for moving values, and none of 16 bytes with constants.
            # Across axes it may need a vector of indices, which has at most four.
            is_wide = _is_only_moved(factor) and item > 1 and in_one_axis
            read: Read = "copy" if is_load and in_one_axis else "vector"
            return Operand(read, axes is depth, each if is_wide else 4)
    # Threads side by side take what lies nearest, counting the piece that each one gathers.
    return Operand(
        "gather", _least_stride(factor, depth[-1]) * each < _least_stride(factor, own[-1])
    )


def _is_only_moved(factor: Expr) -> bool:
    sides = ex.branch_parts(factor)[1:]
    return (
        all(map(_is_only_moved, sides))
        if sides
        else isinstance(factor, ir.TensorLoad | tirx.FloatImm)
    )


def _is_in_runs(value: Expr, axes: Sequence[Var], extents: Mapping[Var, Expr], run: int) -> bool:
    """Whether aligned runs of the fused `axes` are such runs of each tensor that varies there."""
    strides, size = {}, 1
    for axis in reversed(axes):
        if size % run == 0 or ex.static(extents[axis]) is None:
            break
        strides[axis], size = size, size * int(extents[axis])
    loads = [load for load in ex.loads(value) if ex.used(load, strides)]
    rest = ex.rewrite(value, ir.TensorLoad, lambda load: Var("loaded", ex.dtype_of(load)))
    if size % run or ex.used(rest, strides):
        return False
    for load in loads:
        start = ex.substitute(_offset(load), dict.fromkeys(strides, ex.i64(0)))
        aligned = (
            ex.static(ex.simplify(start % run)) == 0
            and load.source.data_alignment % _PIECE_BYTES == 0
        )
        fits = (
            ex.item_bytes(load.source.dtype) * run <= _PIECE_BYTES
            and str(load.source.dtype) != "bool"
        )
        if not (aligned and fits) or any(_stride(load, axis) != n for axis, n in strides.items()):
            return False
    return True
