"""The blocks of keys that a tile must visit, from the last to the first."""

from collections.abc import Callable
from functools import partial, reduce

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import KEY
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.intervals import Interval
from tirsched.schedules.tiles import shuffles
from tirsched.tir_kernels._integers import ceil_div

EMPTY, PARTIAL, FULL = 0.0, 1.0, 2.0  # a block's class: how many of its scores the mask leaves
Judge = Callable[[Expr], Expr]  # from a block to its class


class BlockRange:
    """The blocks from `first` up to `end` hold every key that some row sees."""

    def __init__(self, scheduler: TileScheduler, tile: Tile, keys: int) -> None:
        self.scheduler, self.tile, self.keys = scheduler, tile, keys
        self._span, mask = scheduler.span(tile), scheduler.variant.mask
        first, end = (
            scheduler.extremes(one, tile.sequence, self._span) for one in (mask.first, mask.end)
        )
        self.first = kept(first.low // keys)
        self.end = kept(ceil_div(kept(tirx.max(end.high, 0)), keys))
        self._seen_by_all = kept(first.high), kept(end.low)

    def keep_part(self, part: Expr, parts: Expr, fixed: int) -> None:
        """One of `parts` even parts, or the `part`-th run of `fixed` keys."""
        if fixed:
            start, blocks = 0, fixed // self.keys
        else:
            total = tirx.max(self.end - self.first, 0)
            start, blocks = self.first, code.divide(total + parts - 1, parts)[0]
        start = kept(start + part * blocks)
        self.first, self.end = (
            kept(tirx.max(self.first, start)),
            kept(tirx.min(self.end, start + blocks)),
        )

    def keep(self, low: Expr, high: Expr, onward: Expr) -> None:
        """Those from `low` up to `high`, counted from the first; with all the rest, if `onward`."""
        self.end = kept(code.select(onward, self.end, tirx.min(self.end, self.first + high)))
        self.first = kept(self.first + low)

    def is_edge(self, block: Expr) -> Expr:
        first, end = self._seen_by_all
        return tirx.any(block * self.keys < first, (block + 1) * self.keys > end)

    def class_by_index(self, condition: Expr, block: Expr) -> Expr:
        first = block * self.keys
        spans = self._span | {KEY: Interval(ex.i64(first), ex.i64(first + (self.keys - 1)))}
        always, somewhere = self.scheduler.extremes(condition, self.tile.sequence, spans)
        return code.select(somewhere, code.select(always, FULL, PARTIAL), EMPTY)


class BlockIterator:
    """All lanes of a warp advance it together. It skips the blocks that the mask removes."""

    def __init__(self, block_range: BlockRange, classes: Judge | None, lane: Expr) -> None:
        self.block_range, self.lane = block_range, lane
        self._judges = [classes] if classes else []
        if (condition := block_range.scheduler.variant.mask.by_index) is not None:
            self._judges.append(partial(block_range.class_by_index, condition))
        self.block, self._partial = (
            code.variable("block", block_range.end),
            code.variable("partial", 0),
        )
        self.advance()

    @property
    def running(self) -> Expr:
        return self.block >= self.block_range.first

    @property
    def needs_masking(self) -> Expr:
        edge = self.block_range.is_edge(self.block)
        return tirx.any(edge, self._partial > 0) if self._judges else edge

    def advance(self) -> None:
        code.assign(self.block, self.block - 1)
        if not self._judges:
            return
        found = code.variable("found", -1)
        with code.repeat_while(tirx.all(found < 0, self.running)):
            block = kept(self.block - (WARP - 1) + self.lane)
            kind = code.variable("kind", EMPTY, "float32")
            with code.when(block >= self.block_range.first):
                code.assign(kind, reduce(tirx.min, [judge(block) for judge in self._judges]))
            code.assign(
                found, code.computed("bfind.u32", "uint32", ex.u32(shuffles.ballot(kind > 0)))
            )
            code.assign(self.block, self.block - (WARP - 1) + found)
            partly = shuffles.ballot(ex.all_of([kind > 0, kind <= PARTIAL]))
            code.assign(self._partial, partly >> (found & WARP - 1) & 1)
