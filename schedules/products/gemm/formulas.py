"""An epilogue's arithmetic, cut where the sums are first rounded to 16 bits.

Rounded sums take half the registers, so the rest can wait while the next tile is multiplied.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.product.description import Output
from tirsched.schedules.analysis.product.parts import Part
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core import quick
from tirsched.schedules.core.runs import Run, dense_along, run_along
from tirsched.tir_kernels._options import HALF_DTYPES

_FUNCTION_WORK = 6  # instructions of a typical function, such as an exponential and its scaling
_LOAD_WORK = 4  # of an input that is loaded element by element
_STRIP_WORDS = 16  # registers that a lane's part of a strip takes in 16 bits


class Input(NamedTuple):
    """A bias or a residual, say, of which a lane can load its two columns at once."""

    name: Var
    runs: list[Run | None]  # one, or one for each part of the columns; `None` gives zeros
    by_row: bool

    @property
    def run(self) -> Run:
        return next(filter(None, self.runs))


class Formula(NamedTuple):
    values: list[Expr]
    inputs: list[Input]

    @property
    def work(self) -> int:
        nodes = {tvm_ffi.StructuralKey(node) for node in ex.find(self.values, Expr)}
        costs = {ir.Call: _FUNCTION_WORK, ir.TensorLoad: _LOAD_WORK}
        working = (
            one.key for one in nodes if not isinstance(one.key, Var | tirx.FloatImm | tirx.IntImm)
        )
        work = sum(costs.get(type(node), 1) for node in working) - len(self.values)
        return max(work, len(self.inputs))

    @property
    def words(self) -> int:
        """The registers that a strip of its inputs takes."""
        return sum(
            _STRIP_WORDS * one.run.item_bytes // (2 if one.by_row else 4) for one in self.inputs
        )


@dataclass(frozen=True, eq=False)
class Formulas:
    first: Formula  # of the sums; all of the epilogue, if there is no `later`
    rounded: list[Var]  # the values of `first`, as `later` names them
    later: Formula | None

    @property
    def all(self) -> list[Formula]:
        return [self.first, *filter(None, [self.later])]

    @property
    def cost(self) -> tuple[int, int, int]:
        """As `Fusion` holds it. The spare registers have room for one strip of one input."""
        beyond = max(sum(one.words for one in self.all) - _STRIP_WORDS - _STRIP_WORDS // 2, 0)
        return self.first.work, self.later.work if self.later else 0, beyond


def is_direct(output: Output) -> bool:
    """Two float32 columns of each of four lanes fill a sector, so they are stored directly."""
    out = run_along(output.element, output.columns)
    return out is not None and out.alignment >= 8 and str(output.out.dtype) == "float32"


def formulas_of(output: Output, totals: list[Var], parts: list[Part]) -> Formulas:
    def is_rounding(node: Expr) -> bool:
        return ex.dtype_of(node) in HALF_DTYPES and bool(ex.used(node, totals))

    casts = [cast for cast in ex.find(output.result, tirx.Cast) if is_rounding(cast)]
    innermost = (
        cast for cast in casts if not any(map(is_rounding, ex.find(cast.value, tirx.Cast)))
    )
    firsts = [key.key for key in dict.fromkeys(map(tvm_ffi.StructuralKey, innermost))]
    rounded = [Var("rounded", ex.dtype_of(first)) for first in firsts]
    later = ex.replace_equal(output.result, dict(zip(firsts, rounded, strict=True)))
    if len(firsts) > len(totals) or ex.used(later, totals) or later in set(rounded) or not firsts:
        return Formulas(_formula([output.result], output, parts), [], None)
    if isinstance(later, tirx.Cast) and any(map(_is_function, ex.find(later, ir.Call))):
        later = tirx.Cast(ex.dtype_of(later), _unrounded(later.value))
    return Formulas(_formula(firsts, output, parts), rounded, _formula([later], output, parts))


def _is_function(node: Expr) -> bool:
    """Whether `accurate` has made it quick. Those pass a small error on as a small one."""
    name = ex.function_name(node)
    called = node.args[0] if name and node.args else None
    return name == "exp2" or (isinstance(called, ir.StringImm) and called.value in quick.NAMES)


def _unrounded(value: Expr, in_sum: bool = False) -> Expr:
    """An activation's steps stay in float32: that is more accurate, and half the instructions.

    A sum that is rounded and then added to stays so, as `x + 1024 - 1024` may be meant to round.
    """
    inner = value.value if isinstance(value, tirx.Cast) else None
    if isinstance(inner, tirx.Cast) and ex.dtype_of(value) == ex.dtype_of(inner.value) == "float32":
        meant = in_sum and isinstance(inner.value, tirx.Add | tirx.Sub)
        return value if meant or ex.dtype_of(inner) not in HALF_DTYPES else _unrounded(inner.value)
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul):
        return type(value)(
            *(_unrounded(side, not isinstance(value, tirx.Mul)) for side in (value.a, value.b))
        )
    if _is_function(value):
        return ir.Call(value.op, [*map(_unrounded, value.args)], ret_ty=value.ty)
    return value


def _formula(values: list[Expr], output: Output, parts: list[Part]) -> Formula:
    def usable(value: Expr, part: Part | None = None) -> Run | None:
        run = run_along(value, part.columns if part else output.columns)
        paired = run and run.repeat == 1 and 4 <= 2 * run.item_bytes <= min(run.alignment, 8)
        return run if paired and not ex.loads(value.indices) else None

    def runs_of(node: Expr) -> list[Run | None]:
        if isinstance(node, ir.TensorLoad) or not parts:
            return [*filter(None, [usable(node)])]
        each = [part.restricted(node) for part in parts] if ex.branch_parts(node) else []
        runs = [*map(usable, each, parts)]
        zeros = sum(isinstance(one, tirx.FloatImm) and one.value == 0 for one in each)
        plain = sum(map(bool, runs)) + zeros == len(parts) and not ex.used(
            node, output.rows.extents
        )
        return runs if plain and any(runs) else []

    # A load under a branch may lie outside its tensor elsewhere.
    nodes = ex.outermost(
        values,
        (ir.TensorLoad, ir.Call, tirx.Select),
        lambda n: (
            isinstance(n, ir.TensorLoad) or runs_of(n) or ex.function_name(n) == "if_then_else"
        ),
    )
    in_pairs = is_direct(output) or any(
        dense_along(output.element, a) for a in (output.columns, output.rows)
    )
    inputs = {
        key.key: Input(
            Var("input", ex.dtype_of(key.key)), runs, bool(ex.used(key.key, output.rows.extents))
        )
        for key in dict.fromkeys(map(tvm_ffi.StructuralKey, nodes))
        if in_pairs and (runs := runs_of(key.key))
    }
    named = ex.replace_equal(values, {node: one.name for node, one in inputs.items()})
    return Formula(list(named), [*inputs.values()])
