"""Split-KV's partial results: float32 records in the workspace, which are merged in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import BATCH, HEAD, QUERY
from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.key_blocks import BlockRange
from tirsched.schedules.attention.results import Row, scattered_columns
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.attention.softmax import Softmax
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value, kept
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.tir_kernels._attention.workspace import STATE_WORDS
from tirsched.tir_kernels._integers import round_up

COLUMNS = 4  # that a lane merges
AT_ONCE = 5  # records whose loads a lane has in flight


class Piece(NamedTuple):
    """Some blocks of a tile's keys."""

    tile: Tile
    blocks: BlockRange
    is_partial: Expr  # whether other CTAs have the rest
    record: Callable[[Expr], Expr]  # from a row of the sequence to the number of its record


@dataclass(frozen=True)
class Partials:
    """A record holds a row's sums, and then its reference and its total."""

    scheduler: TileScheduler
    start: Expr  # in the workspace
    at_once = AT_ONCE

    @property
    def words(self) -> int:
        return self.scheduler.attention.v_dim + STATE_WORDS

    def end(self, records: Value) -> Expr:
        return round_up(self.start, 4) + ex.i64(records) * self.words

    def finish(
        self,
        cta: launch.Cta,
        piece: Piece,
        epilogue: Epilogue,
        sums: Fragment,
        softmax: Softmax,
        totals: list[Expr],
    ) -> None:
        with code.when(piece.is_partial):
            self._keep(piece, sums, softmax, totals)
        with code.when(~piece.is_partial):
            epilogue.store(piece.tile, sums, softmax, totals)

    def _keep(self, piece: Piece, sums: Fragment, softmax: Softmax, totals: list[Expr]) -> None:
        dim = self.scheduler.attention.v_dim
        for line, *state in zip(sums.lines, softmax.references, totals, strict=True):
            row = kept(piece.tile.row + line.row)
            with code.when(self.scheduler.has(piece.tile, row)):
                record = kept(self.end(piece.record(row)))
                for at, step in list(enumerate(sums.column_steps))[::2]:
                    column = sums.lane_column + step
                    pair = line.values[at : at + 2]
                    self._put(record + ex.i64(column), pair, dim % 32 == 0 or column < dim)
                self._put(record + dim, state, sums.lane_column < 1)

    def _put(self, word: Expr, values: list[Expr], wanted: Expr | bool) -> None:
        memory.store_global(self.scheduler.attention["workspace"][word], values, wanted)

    def _get(self, registers: list[Expr], word: Expr, part: Expr) -> None:
        memory.load_global(registers, self.scheduler.attention["workspace"][word])

    def merge(
        self,
        row: Expr,
        first: Expr,
        lane: Expr,
        row_lanes: Value,
        count: Expr,
        record: Callable[[Expr], Expr],
    ) -> None:
        """A warp merges `count` records of the output's `row`, in some columns from `first` on.

        `row_lanes` lanes lie side by side, and the others take other records.
        """
        attention, score = self.scheduler.attention, self.scheduler.variant.score
        dim, softmax = attention.v_dim, Softmax.start(score, 1)
        (reference,), (total,) = softmax.references, softmax.totals
        sums = code.registers("sums", COLUMNS, "float32", 0.0)
        own, beside = code.divide(lane, row_lanes)
        column, stride = kept(first + beside * COLUMNS), code.divide(WARP, row_lanes)[0]

        def add(their_reference: Expr, their_total: Expr, *their_sums: Expr) -> None:
            factor = softmax.move(0, kept(tirx.max(reference, their_reference)))
            weight = kept(softmax.factor(their_reference, reference))
            code.assign(total, total + their_total * weight)
            for mine, theirs in zip(sums, their_sums, strict=True):
                code.assign(mine, mine * factor + theirs * weight)

        part = code.variable("part", own)
        with code.repeat_while(part < count):
            parts = []
            for _ in range(self.at_once):
                nothing = Softmax.start(score, 1)
                state = [*nothing.references, *nothing.totals]
                values = code.registers("values", COLUMNS, "float32", 0.0)
                with code.when(part < count):
                    start = kept(self.end(record(part)))
                    self._get(state, start + dim, part)
                    self._get(values, start + ex.i64(tirx.min(column, dim - COLUMNS)), part)
                parts.append([*state, *values])
                code.assign(part, part + stride)
            for loaded in parts:
                add(*loaded)
        distance = code.variable("distance", ex.i32(row_lanes))
        with code.repeat_while(distance < WARP):
            add(*(shuffles.exchange(value, distance) for value in (reference, total, *sums)))
            code.assign(distance, distance * 2)
        with code.when(tirx.all(own < 1, column < dim)):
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
