"""Split-KV by the sequences' actual lengths, which only the GPU sees.

All tiles' blocks of keys form one line, and each CTA takes an equal share of it for one head
group. A share may hold many short tiles, and a long tile may lie in many shares.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.key_blocks import BlockRange
from tirsched.schedules.attention.partials import AT_ONCE, COLUMNS, Partials, Piece
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch, shuffles
from tirsched.tir_kernels._attention.keys import Sequence
from tirsched.tir_kernels._indexing import as_divisor
from tirsched.tir_kernels._integers import ceil_div

_MERGE_THREADS, _MOST_HELPERS = 128, 8
_FULL_ENOUGH = 7, 8  # the part of the CTAs that is as good as all, if it cuts fewer tiles


class _Line(NamedTuple):
    """As a warp sees it. Each lane has a run of sequences, which begins at `before`."""

    length: Expr
    shares: Expr
    run: Expr
    before: Expr

    def start_of(self, share: Expr) -> Expr:
        whole, rest = code.divide(self.length, self.shares)
        return kept(share * whole + code.divide(share * rest, self.shares)[0])

    def share_at(self, place: Expr) -> Expr:
        ahead = ex.i64(place + 1) * ex.i64(self.shares) - 1
        return kept(ex.i32(tirx.truncdiv(ahead, ex.i64(self.length))))


class _Cut(NamedTuple):
    """The blocks from `low` up to `high` of a tile with `length`, which begins at `first`."""

    tile: Tile
    first: Expr
    low: Expr
    high: Expr
    length: Expr


@dataclass(frozen=True)
class Shares:
    """Each share has two tiles of records: for a tile that it ends, and for one that it begins."""

    scheduler: TileScheduler
    keys: int  # of a block
    least_keys: int  # that are worth a share
    slots: int  # CTAs that should run even if there are fewer tiles
    resident: int  # CTAs that can run at once
    start: Expr  # in the workspace
    # What `bound` has the host work out: the shares, and whether they may cut tiles.
    count: Expr = None
    cuts: Expr = None

    @property
    def partials(self) -> Partials:
        return Partials(self.scheduler, self.start)

    @property
    def ctas(self) -> Expr:
        return self.count * self.scheduler.head_groups

    @property
    def most_ctas(self) -> Expr:
        return self.scheduler.count

    @property
    def end(self) -> Expr:
        return self.start

    @property
    def may_merge(self) -> Expr:
        return ex.simplify(tirx.all(self._wanted > 1, self._most_parts > 1))

    @property
    def wanted_words(self) -> Expr:
        wanted = self.partials.end(self._wanted * self._records_each)
        return code.select(self.may_merge, wanted, self.start)

    @cached_property
    def _tiles(self) -> Expr:
        """Of a head group. Packed sequences may have more."""
        scheduler, attention = self.scheduler, self.scheduler.attention
        filled = ceil_div(attention.tokens * scheduler.packed_heads, scheduler.rows)
        packed = tirx.max(attention.batch, filled)
        return as_divisor(packed if attention.packed else attention.batch * scheduler.row_tiles)

    @property
    def _most_parts(self) -> Expr:
        capacity, window = self.scheduler.attention.capacity, self.scheduler.variant.mask.window
        keys = tirx.min(capacity, 2 * window) if window else capacity
        return tirx.max(keys // self.least_keys, 1)

    @cached_property
    def _wanted(self) -> Expr:
        """If it costs few CTAs, as many as would cut equal sequences alike, or not at all."""
        groups, tiles = self.scheduler.head_groups, self._tiles
        least, most = (max(ctas // groups, 1) for ctas in (self.slots, self.resident))
        shares = as_divisor(tirx.min(tirx.max(tiles, least), most))
        turns = as_divisor(ceil_div(tiles, shares))
        even = tirx.max(shares // tiles, 1) * ceil_div(tiles, turns)
        enough = even * _FULL_ENOUGH[1] >= shares * _FULL_ENOUGH[0]
        return ex.simplify(tirx.min(tirx.Select(enough, even, shares), tiles * self._most_parts))

    @property
    def _rows(self) -> int:
        """The most real ones of a tile."""
        scheduler, attention = self.scheduler, self.scheduler.attention
        queries = ex.static(attention.q_len) or scheduler.rows
        return min(scheduler.rows, queries * scheduler.packed_heads)

    @property
    def _records_each(self) -> int:
        return 2 * self.scheduler.head_groups * self._rows

    def bound(self) -> "Shares":
        """Ready for a launch. With a small workspace, there are fewer shares or no cuts."""
        wanted, tiles = code.on_host("wanted", self._wanted), self._tiles
        free = self.scheduler.attention["workspace"].shape[0] - self.partials.end(0)
        room = free // (self._records_each * self.partials.words)
        roomy = tirx.all(self._most_parts > 1, wanted > 1, room > tirx.min(wanted // 2, tiles))
        cuts = code.on_host("cuts", ex.i64(ex.simplify(roomy))) > 0
        count = tirx.min(wanted, code.select(cuts, room, tiles))
        return replace(self, count=code.on_host("shares", count), cuts=cuts)

    def _extent(self, b: Expr) -> tuple[Sequence, Expr, Expr]:
        """A sequence, its tiles, and the length of each. That only guides the division."""
        scheduler, least = self.scheduler, ceil_div(self.least_keys, self.keys)
        sequence = scheduler.attention.sequence(b, kept)
        blocks = ceil_div(sequence.keys, self.keys)
        if scheduler.variant.mask.starts_late:
            blocks -= scheduler.oldest_key(sequence) // self.keys
        length = kept(code.select(self.cuts, tirx.max(blocks, least), ex.i32(1)))
        tiles = kept(ceil_div(sequence.queries * scheduler.packed_heads, scheduler.rows))
        return sequence, tiles, length

    def _line(self, lane: Expr) -> _Line:
        batch = ex.i32(self.scheduler.attention.batch)
        run, own = kept(ceil_div(batch, WARP)), code.variable("own", 0)
        with code.loop(run, "at") as at:
            b = kept(lane * run + at)
            _, tiles, length = self._extent(kept(tirx.min(b, batch - 1)))
            code.assign(own, own + code.select(b < batch, tiles * length, 0))
        before, upto = shuffles.running_sum(own, lane)
        total, tiles = shuffles.from_lane(upto, WARP - 1), kept(ex.i32(self._tiles))
        parts = code.divide(total // ceil_div(self.least_keys, self.keys), tiles)[0]
        shares = tirx.min(tirx.min(ex.i32(self.count), tirx.max(parts, 1) * tiles), total)
        return _Line(total, kept(shares), run, kept(before))

    @contextmanager
    def _cuts(self, line: _Line, share: Expr, group: Expr, only_first: bool) -> Iterator[_Cut]:
        scheduler, batch = self.scheduler, ex.i32(self.scheduler.attention.batch)
        with code.when(share < line.shares):
            place, end = code.variable("place", line.start_of(share)), line.start_of(share + 1)
            reached = ex.u32(shuffles.ballot(line.before <= place))
            owner = ex.i32(code.computed("bfind.u32", "uint32", reached))
            b, base = code.variable("b", owner * line.run), shuffles.from_lane(line.before, owner)
            with code.repeat_while(tirx.all(place < end, b < batch)):
                sequence, tiles, length = self._extent(b)
                with code.when(place - base >= tiles * length):
                    code.assign(base, base + tiles * length)
                    code.assign(b, b + 1)
                with code.otherwise():
                    index, low = code.divide(place - base, length)
                    high, first = kept(tirx.min(low + end - place, length)), kept(place - low)
                    tile = Tile(sequence, group, scheduler.first_row(sequence, index))
                    code.assign(place, end if only_first else first + high)
                    yield _Cut(tile, first, low, high, length)

    @contextmanager
    def each(self, cta: launch.Cta, only_first: bool = False) -> Iterator[Piece]:
        """Each warp finds the CTA's pieces for itself."""
        share, group = code.divide(cta.index, self.scheduler.head_groups)
        with self._cuts(self._line(cta.lane), share, group, only_first) as cut:
            blocks, begins, ends = (
                BlockRange(self.scheduler, cut.tile, self.keys),
                cut.low < 1,
                cut.high >= cut.length,
            )
            blocks.keep(cut.low, cut.high, ends)
            slot = kept(2 * share + ex.i32(begins))
            is_partial = code.variable("is_partial", tirx.Not(tirx.all(begins, ends)))
            yield Piece(cut.tile, blocks, is_partial, lambda row: self._record(slot, cut.tile, row))

    def _record(self, slot: Expr, tile: Tile, row: Expr) -> Expr:
        within = row - tirx.max(tile.row, 0)
        return (slot * self.scheduler.head_groups + tile.head_group) * self._rows + within

    def emit_merge(self, gpu: Gpu) -> None:
        """Each boundary between two shares has a few CTAs, for the tile that it cuts, if any."""
        scheduler, lanes = self.scheduler, self._rows * self.scheduler.attention.v_dim // COLUMNS
        helpers = min(ceil_div(lanes, 2 * _MERGE_THREADS), _MOST_HELPERS)
        ctas = tirx.max(self.count - 1, 1) * (scheduler.head_groups * helpers)
        with code.on_host_if(self.cuts), launch.kernel(gpu, ctas, _MERGE_THREADS, 0) as cta:
            launch.start_next_kernel(gpu)  # so that it can prefetch while memory is idle
            launch.expose(gpu, scheduler.plainly_read, cta.index | cta.thread)
            rest, helper = code.divide(cta.index, helpers)
            before, group = code.divide(rest, scheduler.head_groups)
            # The lengths are final: this kernel starts only once the one before has its inputs.
            line = self._line(cta.lane)
            with self._cuts(line, before + 1, group, True) as cut, code.when(cut.low > 0):
                first, warps = line.share_at(cut.first), _MERGE_THREADS // WARP
                count = kept(line.share_at(cut.first + cut.length - 1) - first + 1)
                own = ((before - first) * helpers + helper) * warps + cta.warp
                self._merge(cta, cut.tile, first, count, own, (count - 1) * (helpers * warps))
            cta.await_previous_kernel([])  # the next kernel waits only for this one

    def _merge(
        self, cta: launch.Cta, tile: Tile, first: Expr, count: Expr, warp: Expr, warps: Expr
    ) -> None:
        """Of the tile that lies in `count` shares from `first` on."""
        scheduler, attention, sequence = self.scheduler, self.scheduler.attention, tile.sequence
        row_lanes = code.variable("row_lanes", WARP)
        with code.repeat_while(tirx.all(row_lanes > 2, count * row_lanes > AT_ONCE * WARP)):
            code.assign(row_lanes, row_lanes // 2)
        width = kept(row_lanes * COLUMNS)
        across, top = code.divide(attention.v_dim + width - 1, width)[0], tirx.max(tile.row, 0)
        bottom = tirx.min(tile.row + scheduler.rows, sequence.queries * scheduler.packed_heads)
        token = sequence.first_query if attention.packed else sequence.b * sequence.queries
        unit, units = code.variable("unit", warp), kept((bottom - top) * across)
        cta.await_previous_kernel([])
        with code.repeat_while(unit < units):
            down, column = code.divide(unit, across)
            query, head = scheduler.place(tile, row := kept(top + down))

            def record(part: Expr) -> Expr:
                return self._record(2 * (first + part) + ex.i32(part < 1), tile, row)

            number = kept(ex.i64((token + query) * attention.heads + head))
            self.partials.merge(number, column * width, cta.lane, row_lanes, count, record)
            code.assign(unit, unit + warps)
