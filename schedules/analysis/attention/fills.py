"""Finds the masks in a score: the branches that put a very low fill in its place, or add one."""

import math
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.algebra import HIGHEST_FILL, Term, constant, terms
from tirsched.schedules.analysis.attention.places import PRODUCT
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._attention.loops import LOWEST


class Fill(NamedTuple):
    seen: Expr  # where it does not apply
    value: Expr  # a constant, or a tensor without axes, as Relax passes one

    @property
    def is_infinite(self) -> bool:
        return constant(self.value) == -math.inf


def without_fills(score: list[Term], finite: bool = True) -> tuple[list[Term], list[Fill]]:
    """The score where no fill applies. Unless `finite`, only minus infinity is taken out."""
    rest: list[Term] = []
    fills: list[Fill] = []
    for gain, term in score:
        found = _fill_in(gain, term)
        if found and (finite or found[0].is_infinite):
            inner, more = without_fills(terms(found[1], gain), finite)
            rest, fills = rest + inner, [*fills, found[0], *more]
        else:
            rest.append((gain, term))
    return rest, fills


def _fill_in(gain: float, term: Expr) -> tuple[Fill, Expr] | None:
    if not isinstance(term, tirx.Select) or ex.used(term.condition, [PRODUCT]):
        return None
    for seen, kept, other in (
        (term.condition, term.true_value, term.false_value),
        (ex.negated(term.condition), term.false_value, term.true_value),
    ):
        if (number := constant(other)) is not None:
            if number * gain <= HIGHEST_FILL:
                overflows = number * gain < LOWEST * (1 + 1e-7)
                return Fill(
                    seen,
                    tirx.const(-math.inf if overflows else max(number * gain, LOWEST), "float32"),
                ), kept
        elif _is_scalar(other) and ex.used(kept, [PRODUCT]):
            return Fill(seen, other * gain), kept
    return None


def _is_scalar(value: Expr) -> bool:
    load = ex.without_widening(value)
    return isinstance(load, ir.TensorLoad) and not load.indices
