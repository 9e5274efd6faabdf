"""How a load steps through memory along a loop."""

import math
from dataclasses import dataclass

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes

VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Run:
    """A load that steps through memory along an axis, one element for every `repeat` steps."""

    load: ir.TensorLoad
    repeat: int
    alignment: int  # bytes that divide the start of every line

    @property
    def item_bytes(self) -> int:
        return ex.item_bytes(self.load.source.dtype)

    def bytes_for(self, steps: int) -> int:
        return steps // self.repeat * self.item_bytes


def run_along(load: Expr, axes: Axes) -> Run | None:
    """`load` as a run along the innermost of `axes`, if its last index alone follows that axis."""
    if not isinstance(load, ir.TensorLoad) or not axes.extents or not load.indices:
        return None
    axis, (*leading, last) = list(axes.extents)[-1], load.indices
    repeat = 1
    if isinstance(last, tirx.FloorDiv) and ex.static(last.b):
        last, repeat = last.a, int(last.b)
    if not last.same_as(axis) or ex.used(leading, [axis]):
        return None
    line = (ex.static(load.source.shape[-1]) or 1) * ex.item_bytes(load.source.dtype)
    return Run(load, repeat, math.gcd(line, load.source.data_alignment, VECTOR_BYTES))


def dense_along(operand: Expr, axes: Axes) -> bool:
    """Whether `operand` is a 16-bit tensor that can be read in 16-byte pieces along `axes`."""
    return (
        is_aligned_run(operand, axes, repeat=1)
        and ex.dtype_of(operand) in ("float16", "bfloat16")
        and (ex.static(list(axes.extents.values())[-1]) or 1) % 8 == 0
    )


def is_constant_over(expr: Expr, axes: Axes, size: int) -> bool:
    """Whether `expr` changes along `axes` only at multiples of `size`, as a group's scale does."""
    used = ex.used(expr, axes.extents)
    if not used or len(axes.extents) > 1:
        return not used
    analyzer, (group, within) = tvm.sym.Analyzer(), (tirx.Var(n, "int64") for n in "gw")
    analyzer.bind(within, ir.Range.from_min_extent(ex.i64(0), ex.i64(size)))
    return not ex.used(
        analyzer.simplify(ex.substitute(expr, {used[0]: group * size + within})), [within]
    )


def is_aligned_run(load: Expr, axes: Axes, repeat: int) -> bool:
    """Whether `load` is a run with that `repeat`, whose lines start on 16 bytes."""
    run = run_along(load, axes)
    return run is not None and (run.repeat, run.alignment) == (repeat, VECTOR_BYTES)
