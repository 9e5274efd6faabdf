"""Split-KV in even parts: the host decides how many CTAs share each tile's keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.key_blocks import BlockRange
from tirsched.schedules.attention.partials import AT_ONCE, COLUMNS, Partials, Piece
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch
from tirsched.tir_kernels._attention.workspace import LEAST_KEYS, STATE_WORDS
from tirsched.tir_kernels._indexing import as_divisor
from tirsched.tir_kernels._integers import ceil_div, round_up

_THREADS = 128
_FEWEST_LANES = 4  # of a merging warp, side by side


@dataclass(frozen=True)
class Splits:
    """The records lie as [row, split]."""

    scheduler: TileScheduler
    keys: int  # of a block
    slots: int  # CTAs that should run at once; 0 for no splitting
    start: Expr  # in the workspace

    @property
    def partials(self) -> Partials:
        return Partials(self.scheduler, self.start)

    @property
    def ctas(self) -> Expr:
        return self.scheduler.count * self.count

    @property
    def most_ctas(self) -> Expr:
        return self.scheduler.count * self.wanted

    @property
    def may_merge(self) -> Expr:
        return self.wanted > 1

    @property
    def possible(self) -> bool:
        return self.slots > 0

    @property
    def _words_each(self) -> Expr:
        attention = self.scheduler.attention
        return attention.tokens * (attention.heads * (attention.v_dim + STATE_WORDS))

    @property
    def _first(self) -> Expr:
        return round_up(self.start, 4)

    @cached_property
    def wanted(self) -> Expr:
        """The count, where there is room for it."""
        attention, window = self.scheduler.attention, self.scheduler.variant.mask.window
        if not self.possible:
            return ex.i64(1)
        if attention.split:
            return ex.simplify(tirx.max(ceil_div(attention.capacity, attention.split), 1))
        keys = tirx.min(attention.capacity, 2 * window) if window else attention.capacity
        filling = ex.i64(self.slots) // as_divisor(self.scheduler.count)
        return ex.simplify(tirx.max(tirx.min(filling, keys // LEAST_KEYS), 1))

    @property
    def wanted_words(self) -> Expr:
        """Of the whole workspace."""
        return ex.simplify(
            code.select(
                ex.simplify(self.wanted > 1),
                self._first + self._words_each * self.wanted,
                self.start,
            )
        )

    @cached_property
    def count(self) -> Expr:
        """A small workspace lowers a free count, and is refused for a fixed one."""
        attention = self.scheduler.attention
        if not self.possible or attention.split:
            return self.wanted
        room = (attention["workspace"].shape[0] - self._first) // as_divisor(self._words_each)
        return ex.simplify(tirx.max(tirx.min(self.wanted, room), 1))

    @property
    def merged(self) -> Expr:
        """A fixed size is always merged, so that one split rounds as several do."""
        return ex.simplify(
            self.count > (0 if self.possible and self.scheduler.attention.split else 1)
        )

    @property
    def end(self) -> Expr:
        fixed = self.possible and self.scheduler.attention.split
        return self._first + self._words_each * self.count if fixed else self.start

    def bound(self) -> "Splits":
        """Ready for a launch."""
        return self

    @contextmanager
    def each(self, cta: launch.Cta, only_first: bool = False) -> Iterator[Piece]:
        scheduler, attention = self.scheduler, self.scheduler.attention
        index, part = code.divide(cta.index, self.count)
        tile = scheduler.tile(index)
        sequence = tile.sequence

        def record(row: Expr) -> Expr:
            first = sequence.first_query if attention.packed else sequence.b * sequence.queries
            query, head = scheduler.place(tile, row)
            return self._record((first + query) * attention.heads + head, part)

        with code.when(scheduler.exists(tile)):
            blocks = BlockRange(scheduler, tile, self.keys)
            if self.possible:
                blocks.keep_part(part, ex.i32(self.count), attention.split)
            yield Piece(tile, blocks, self.merged, record)

    def _record(self, row: Expr, part: Expr) -> Expr:
        return ex.i64(row) * ex.i64(self.count) + ex.i64(part)

    def emit_merge(self, gpu: Gpu) -> None:
        """A warp takes some columns of a row: as many as let it load all their records at once."""
        attention, lanes = self.scheduler.attention, ex.i64(_FEWEST_LANES)
        if not attention.split:  # whose order of summing must not depend on the count
            for more in (8, 16, WARP):
                lanes = code.select(self.count * more <= AT_ONCE * WARP, ex.i64(more), lanes)
        lanes = code.on_host("row_lanes", ex.simplify(lanes)) if self.possible else lanes
        across = ceil_div(attention.v_dim, width := COLUMNS * lanes)
        rows, warps = attention.tokens * attention.heads, _THREADS // WARP
        with (
            code.on_host_if(self.merged),
            launch.kernel(gpu, ceil_div(rows * across, warps), _THREADS, 0) as cta,
        ):
            launch.start_next_kernel(gpu)  # so that it can prefetch while memory is idle
            offsets = [attention["q_offsets"]] if attention.packed else []
            cta.await_previous_kernel([*offsets, *self.scheduler.variant.tensors])
            warp = ex.i64(cta.index) * warps + ex.i64(cta.warp)
            row, place = code.divide(warp, across)
            row, first = ex.i64(row), place * ex.i32(width)
            with code.when(self._is_attended(row, rows)):
                count, record = kept(ex.i32(self.count)), partial(self._record, row)
                self.partials.merge(row, first, cta.lane, lanes, count, record)

    def _is_attended(self, row: Expr, rows: Expr) -> Expr:
        attention = self.scheduler.attention
        if not attention.packed:
            return row < rows
        offsets, token = attention["q_offsets"], ex.i32(row // attention.heads)
        return tirx.all(row < rows, token >= offsets[0], token < offsets[attention.batch])
