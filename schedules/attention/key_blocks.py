"""The blocks of keys that a tile must visit, from the last to the first."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.mask import PARTIAL, MaskSummary
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import shuffles
from tirsched.tir_kernels._integers import ceil_div


class BlockRange:
    """The blocks from `first` up to `end` hold every key that some row sees."""

    def __init__(self, scheduler: TileScheduler, tile: Tile, keys: int) -> None:
        attention, self.keys = scheduler.attention, keys
        top, bottom = (
            attention.visible(tile.sequence, scheduler.nearest(tile, offset)[0])
            for offset in (0, scheduler.rows - 1)
        )
        self.first = kept(top[0] // keys)
        self.end = kept(ceil_div(kept(tirx.max(bottom[1], 0)), keys))
        self._seen_by_all = kept(bottom[0]), kept(top[1])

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

    def is_edge(self, block: Expr) -> Expr:
        first, end = self._seen_by_all
        return tirx.any(block * self.keys < first, (block + 1) * self.keys > end)


class BlockIterator:
    """All lanes of a warp advance it together. It skips the blocks that the mask removes."""

    def __init__(
        self, block_range: BlockRange, tile: Tile, summary: MaskSummary | None, lane: Expr
    ) -> None:
        self.block_range, self.lane = block_range, lane
        self._class_of = summary.classes_of(tile) if summary else None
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
        return tirx.any(edge, self._partial > 0) if self._class_of else edge

    def advance(self) -> None:
        code.assign(self.block, self.block - 1)
        if self._class_of is None:
            return
        found = code.variable("found", -1)
        with code.repeat_while(tirx.all(found < 0, self.running)):
            block = kept(self.block - (WARP - 1) + self.lane)
            nothing = tirx.const(0, "float32")
            kind = kept(
                tirx.if_then_else(block >= self.block_range.first, self._class_of(block), nothing)
            )
            code.assign(
                found, code.computed("bfind.u32", "uint32", ex.u32(shuffles.ballot(kind > 0)))
            )
            code.assign(self.block, self.block - (WARP - 1) + found)
            partial = shuffles.ballot(ex.all_of([kind > 0, kind <= PARTIAL]))
            code.assign(self._partial, partial >> (found & WARP - 1) & 1)
