"""The passes over a user's scores: one, or two where a finite fill may have weight."""

import math
from collections.abc import Sequence

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention import algebra
from tirsched.schedules.analysis.attention.algebra import HIGHEST_FILL
from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.analysis.attention.fills import Fill, without_fills
from tirsched.schedules.analysis.attention.mask import Mask
from tirsched.schedules.analysis.attention.places import (
    BATCH,
    HEAD,
    KEY,
    MEAN,
    QUERY,
    SEES_A_KEY,
    Ranges,
)
from tirsched.schedules.analysis.attention.roles import Roles
from tirsched.schedules.analysis.attention.score import read_score
from tirsched.schedules.analysis.attention.softmax import Softmax
from tirsched.schedules.analysis.attention.views import ViewedOperands
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex

_UNREACHED = -1e9  # no score of a key that is meant to be seen is this low


def passes(
    operands: ViewedOperands, softmax: Softmax, roles: Roles, tensors: Sequence[Buffer]
) -> tuple[Variant, Variant | None]:
    """The first pass, and the second if finite fills need one. That adds "lse" to `operands`."""
    ranges = Ranges.in_kernel(operands, tensors)

    def placed(expr: Expr) -> Expr:
        return ranges.tidy(ex.substitute(expr, roles.of_queries))

    sink = None if softmax.sink is None else placed(softmax.sink)
    # 0 / 0 is NaN in the user's function, and 0 here: a test for NaN must still find such a row.
    result = ex.rewrite(
        placed(softmax.result), ir.Call, lambda call: call if sink is not None else _or_empty(call)
    )
    only_rounded = algebra.unrounded(result).same_as(MEAN) and ex.dtype_of(result) == operands.dtype

    def variant(finite: bool, wanted: Expr | None = None) -> tuple[Variant, list[Fill]]:
        score, fills = without_fills([(gain, placed(term)) for gain, term in softmax.score], finite)
        conditions = [*map(placed, softmax.gates), *(fill.seen for fill in fills)]
        mask = Mask(ex.i32(0), ex.i32(operands.capacity)).narrowed(conditions, ranges)
        made = Variant(
            ranges,
            read_score(algebra.total(score), ranges),
            mask,
            sink,
            None if only_rounded else result,
            wanted,
        )
        return made, [
            *fills,
            *(Fill(placed(gate), tirx.const(-math.inf, "float32")) for gate in softmax.gates),
        ]

    first, fills = variant(finite=True)
    finite = [fill.value for fill in fills if not fill.is_infinite]
    lowest = all((algebra.constant(value) or 0) <= _UNREACHED for value in finite)
    if not finite or (lowest and _every_row_sees_a_key(fills, operands, ranges)):
        return first, None
    operands.tensors["lse"] = lse = blocks.buffer(
        "lse", list(operands["out"].shape)[:-1], "float32"
    )
    # Beside a total far above the fill's weight, the filled keys add nothing.
    doubts = (
        tirx.any(value > HIGHEST_FILL, lse[BATCH, QUERY, HEAD] < value / 2) for value in finite
    )
    return first, variant(False, tirx.any(*doubts))[0]


def _or_empty(call: Expr) -> Expr:
    tests_mean = ex.function_name(call) == "isnan" and ex.used(call, [MEAN])
    return tirx.any(call, tirx.Not(SEES_A_KEY)) if tests_mean else call


def _every_row_sees_a_key(fills: list[Fill], operands: ViewedOperands, ranges: Ranges) -> bool:
    """Whether it is sure to see the first key, or the one at its own place."""
    keys, seen = operands.capacity, ex.all_of(fill.seen for fill in fills)
    for key in (ex.i64(0), QUERY, QUERY + keys - operands.q_len):
        exists = [key >= 0, key < keys] if ex.used(key, [QUERY]) else []
        if all(map(ranges.proves, [*exists, *ex.conjuncts(ex.substitute(seen, {KEY: key}))])):
            return True
    return False
