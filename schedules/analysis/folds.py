"""Reductions along a row, as a norm and a softmax have them."""

from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.stages import FLOATS, Stage
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require


class Fold(NamedTuple):
    """`result` combines `start` with the `term` of every column of a row, in float32."""

    result: Var
    term: Expr
    combine: type
    start: Expr


def fold_of(stage: Stage, update: Expr) -> Fold:
    """`update` is the stage's value, inlined. The term is still in the stage's own axes."""
    known = isinstance(update, tirx.Add | tirx.Max | tirx.Min) and ex.dtype_of(update) in FLOATS
    terms = [s for s in (update.a, update.b) if not stage.is_accumulator(s)] if known else []
    plain = len(terms) == 1 and not any(x.source.same_as(stage.buffer) for x in ex.loads(terms))
    start = ex.simplify(stage.init)
    plain = plain and isinstance(start, tirx.FloatImm)
    # Every lane begins with it, which must then change nothing.
    plain = plain and (start.value == 0 or not isinstance(update, tirx.Add))
    require(plain, "a reduction is not a sum, a maximum or a minimum of floats")
    result, first = Var("folded", "float32"), tirx.const(start.value, "float32")
    return Fold(result, ex.cast("float32", terms[0]), type(update), first)
