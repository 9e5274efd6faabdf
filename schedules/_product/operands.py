"""How a product's operands lie in memory."""

import math
from dataclasses import dataclass

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._product.description import Axes, Product

VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Run:
    """A load that walks memory along an axis, one element for every `repeat` steps."""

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
    run = run_along(operand, axes)
    return (
        run is not None
        and ex.dtype_of(operand) in ("float16", "bfloat16")
        and (run.repeat, run.alignment) == (1, VECTOR_BYTES)
        and (ex.static(list(axes.extents.values())[-1]) or 1) % 8 == 0
    )


@dataclass(frozen=True, eq=False)
class Q4:
    """Weights `(nibble - zero) * scale`, eight to a word with the lowest nibble first."""

    words: ir.TensorLoad
    scales: ir.TensorLoad
    group: int
    zero: int


def q4_weights(product: Product) -> Q4 | None:
    """The weights' parts, if they are in the q4f16_1 layout with whole 16-byte pieces."""
    w = product.w
    if not isinstance(w, tirx.Mul) or product.k % 32:
        return None
    level, scale = (w.b, w.a) if isinstance(w.a, ir.TensorLoad) else (w.a, w.b)
    if not isinstance(level, tirx.Sub) or not isinstance(level.a, tirx.Cast):
        return None
    masked, zero = level.a.value, ex.simplify(level.b)
    if not isinstance(masked, tirx.BitwiseAnd) or not isinstance(masked.a, tirx.RShift):
        return None
    words, scales = run_along(masked.a.a, product.depth), run_along(scale, product.depth)
    if words is None or scales is None or not isinstance(zero, tirx.FloatImm):
        return None
    recognised = (
        (ex.dtype_of(words.load), words.repeat, words.alignment) == ("uint32", 8, VECTOR_BYTES)
        and ex.static(ex.simplify(masked.b)) == 15
        and _steps_by_nibbles(masked.a.b, product.depth)
        and scales.repeat % 32 == 0
        and zero.value in range(16)
    )
    return Q4(words.load, scales.load, scales.repeat, int(zero.value)) if recognised else None


def _steps_by_nibbles(shift: Expr, depth: Axes) -> bool:
    """Whether `shift` is `k % 8 * 4`, however its casts are placed."""
    ((axis, extent),) = depth.extents.items()
    analyzer, word = tvm.sym.Analyzer(), tirx.Var("word", "int64")
    analyzer.bind(word, ir.Range.from_min_extent(ex.i64(0), extent // 8))
    return all(
        ex.static(analyzer.simplify(ex.substitute(shift, {axis: word * 8 + nibble}))) == nibble * 4
        for nibble in range(8)
    )
