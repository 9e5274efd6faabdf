"""Split-KV: CTAs share a tile's keys, and a second kernel merges their float32 results in order."""

from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import BATCH, HEAD, QUERY
from tirsched.schedules.attention.results import Row, scattered_columns
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.attention.softmax import Softmax
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.tir_kernels._attention.workspace import LEAST_KEYS, STATE_WORDS
from tirsched.tir_kernels._indexing import as_divisor
from tirsched.tir_kernels._integers import ceil_div, round_up

_THREADS = 64
_ROW_LANES = 4  # each merges four columns; the warp's other lanes take other splits
_AT_ONCE = 5  # splits whose loads a lane has in flight


@dataclass(frozen=True)
class Splits:
    """Their results lie in the workspace from `start` on, as [row, split, column]."""

    scheduler: TileScheduler
    slots: int  # CTAs that should run at once; 0 for no splitting
    start: Expr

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

    def _record(self, row: Expr, part: Expr, count: Expr) -> Expr:
        words = self.scheduler.attention.v_dim + STATE_WORDS
        return kept(self._first + (ex.i64(row) * ex.i64(count) + ex.i64(part)) * words)

    def store(
        self, tile: Tile, part: Expr, sums: Fragment, softmax: Softmax, totals: list[Expr]
    ) -> None:
        attention, sequence = self.scheduler.attention, tile.sequence
        workspace, dim = attention["workspace"], attention.v_dim
        first = sequence.first_query if attention.packed else sequence.b * sequence.queries
        for line, *state in zip(sums.lines, softmax.references, totals, strict=True):
            row = kept(tile.row + line.row)
            with code.when(self.scheduler.has(tile, row)):
                query, head = self.scheduler.place(tile, row)
                record = self._record((first + query) * attention.heads + head, part, self.count)
                for at, step in list(enumerate(sums.column_steps))[::2]:
                    column = sums.lane_column + step
                    with code.when(column < dim):
                        memory.store_global(
                            workspace[record + ex.i64(column)], line.values[at : at + 2]
                        )
                with code.when(sums.lane_column < 1):
                    memory.store_global(workspace[record + dim], state)

    def emit_merge(self, gpu: Gpu) -> None:
        """A warp takes 16 columns of a row."""
        attention, across = (
            self.scheduler.attention,
            ceil_div(self.scheduler.attention.v_dim, 4 * _ROW_LANES),
        )
        rows, warps = attention.tokens * attention.heads, _THREADS // WARP
        with (
            code.on_host_if(self.merged),
            launch.kernel(gpu, ceil_div(rows * across, warps), _THREADS, 0) as cta,
        ):
            launch.start_next_kernel(gpu)  # so that it can prefetch while memory is idle
            offsets = [attention["q_offsets"]] if attention.packed else []
            cta.await_previous_kernel([*offsets, *self.scheduler.variant.tensors])
            warp = ex.i64(cta.index) * warps + ex.i64(cta.warp)
            row = kept(warp // across)
            column = kept(ex.i32(warp % across) * (4 * _ROW_LANES) + cta.lane % _ROW_LANES * 4)
            with code.when(self._is_attended(row, rows)):
                self._merge(row, column, cta.lane)

    def _is_attended(self, row: Expr, rows: Expr) -> Expr:
        attention = self.scheduler.attention
        if not attention.packed:
            return row < rows
        offsets, token = attention["q_offsets"], ex.i32(row // attention.heads)
        return tirx.all(row < rows, token >= offsets[0], token < offsets[attention.batch])

    def _merge(self, row: Expr, column: Expr, lane: Expr) -> None:
        attention, stride, count = (
            self.scheduler.attention,
            WARP // _ROW_LANES,
            kept(ex.i32(self.count)),
        )
        workspace, dim, softmax = (
            attention["workspace"],
            attention.v_dim,
            Softmax.start(self.scheduler.variant.score, 1),
        )
        (reference,), (total,) = softmax.references, softmax.totals
        sums = code.registers("sums", 4, "float32", 0.0)

        def add(their_reference: Expr, their_total: Expr, *their_sums: Expr) -> None:
            factor = softmax.move(0, kept(tirx.max(reference, their_reference)))
            weight = kept(softmax.factor(their_reference, reference))
            code.assign(total, total + their_total * weight)
            for mine, theirs in zip(sums, their_sums, strict=True):
                code.assign(mine, mine * factor + theirs * weight)

        with code.loop(ceil_div(count, stride * _AT_ONCE), "turn", unroll=False) as turn:
            parts = []
            for at in range(_AT_ONCE):
                part, nothing = (
                    (turn * _AT_ONCE + at) * stride + lane // _ROW_LANES,
                    Softmax.start(self.scheduler.variant.score, 1),
                )
                state = [*nothing.references, *nothing.totals]
                values = code.registers("values", 4, "float32", 0.0)
                with code.when(part < count):
                    record = self._record(row, part, count)
                    memory.load_global(state, workspace[record + dim])
                    memory.load_global(
                        values, workspace[record + ex.i64(tirx.min(column, dim - 4))]
                    )
                parts.append([*state, *values])
            for part in parts:
                add(*part)
        for distance in (4, 8, 16):
            add(*(shuffles.exchange(value, distance) for value in (reference, total, *sums)))

        with code.when(tirx.all(lane < _ROW_LANES, column < dim)):
            self._store(row, column, softmax, sums)

    def _store(self, number: Expr, column: Expr, softmax: Softmax, sums: list[Expr]) -> None:
        attention = self.scheduler.attention
        token, head = number // attention.heads, number % attention.heads
        queries = tirx.max(attention.q_len, 1)  # with packed sequences, only the head is used
        place = {BATCH: token // queries, QUERY: token % queries, HEAD: head}
        row = Row(
            self.scheduler.variant,
            lambda expr: ex.substitute(expr, place),
            softmax,
            0,
            softmax.totals[0],
        )
        results = [row.result(value * row.scale, column + at) for at, value in enumerate(sums)]
        if columns := scattered_columns(attention):
            for at, result in enumerate(results):
                with code.when(column + at < columns):
                    code.assign(attention.of_token("out", token, head, column + at), result)
        else:
            wide = [ex.cast("float32", result) for result in results]
            words = [halves.pack(attention.dtype, *wide[at : at + 2]) for at in (0, 2)]
            memory.store_global(attention.of_token("out", token, head, column), words)
        if "lse" in attention:
            with code.when(column < 1):
                code.assign(attention.of_token("lse", token, head), attention.stored_lse(row.lse))
