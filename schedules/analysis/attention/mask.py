"""Which keys a query sees, sorted by how a kernel can find the tiles that it may skip."""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import COMPARISONS, HEAD, KEY, QUERY, Ranges
from tirsched.schedules.analysis.attention.score import step_of
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.intervals import Interval, interval
from tirsched.tir_kernels._options import MAX_SIZE

_WITHIN_A_TILE = (HEAD, QUERY, KEY)


@dataclass(frozen=True, eq=False)
class Mask:
    """A key is seen if it is from `first` up to `end`, and both conditions hold."""

    first: Expr  # int32, and at least 0
    end: Expr  # at most the sequence's keys
    by_index: Expr | None = None  # interval analysis judges a tile by it
    by_data: Expr | None = None  # it reads tensors, so a first kernel must look at each tile
    # These two only guide the order of the tiles, and the time model.
    causal: bool = False
    window: int = 0

    @property
    def parts(self) -> list[Expr]:
        return [p for p in (self.first, self.end, self.by_index, self.by_data) if p is not None]

    @property
    def starts_late(self) -> bool:
        return ex.static(self.first) != 0

    def narrowed(
        self, conditions: Iterable[Expr], ranges: Ranges, summarised: bool = True
    ) -> "Mask":
        """With `conditions` too. Unless `summarised`, there is no first kernel."""
        firsts: list[Expr] = []
        ends: list[Expr] = []
        by_index: list[Expr] = []
        by_data: list[Expr] = []
        for condition in ex.conjuncts(ranges.tidy(ex.all_of(conditions))):
            if ex.used(ex.loads(condition), _WITHIN_A_TILE):
                (by_data if summarised else by_index).append(condition)
            elif limit := _limit(condition):
                (firsts if limit[0] > 0 else ends).append(limit[1])
            else:
                by_index.append(condition)
        first, end = self.first, self.end
        for one in firsts:
            first = ex.i32(tirx.max(ex.i64(first), tirx.min(one, MAX_SIZE)))
        for one in ends:
            end = ex.i32(tirx.min(ex.i64(end), tirx.max(one, 0)))
        moving = [one for one in ends if ex.used(one, [QUERY])]
        widths = (ex.static(ex.simplify(b - a)) for a in firsts for b in moving)
        return Mask(
            first,
            end,
            ex.all_of(by_index) if by_index else None,
            ex.all_of(by_data) if by_data else None,
            causal=self.causal or bool(moving),
            window=self.window or max(min(filter(None, widths), default=0), 0),
        )


def _limit(condition: Expr) -> tuple[int, Expr] | None:
    """`(1, first)` or `(-1, end)`, if `condition` only says on which side of a limit the key is."""
    if not isinstance(condition, COMPARISONS[:4]) or ex.dtype_of(condition.a) not in (
        "int32",
        "int64",
    ):
        return None
    a, b = ex.widened(condition.a), ex.widened(condition.b)
    room = a - b if isinstance(condition, tirx.GT | tirx.GE) else b - a
    room -= int(isinstance(condition, tirx.GT | tirx.LT))  # the condition is now `room >= 0`
    step = step_of(room)
    if step not in (1, -1):
        return None
    at_zero = ex.substitute(room, {KEY: ex.i64(0)})
    limit = ex.simplify(-at_zero if step > 0 else at_zero + 1)
    anywhere = {variable: Interval(variable, variable) for variable in (HEAD, QUERY)}
    return (step, limit) if interval(limit, anywhere) else None
