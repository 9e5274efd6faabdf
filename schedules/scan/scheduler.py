"""What one CTA takes of `chunk_scan`: rows of one chunk, for some heads, which pass as items."""

from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.decays import Decays, Table, table_bytes
from tirsched.schedules.scan.problem import Partition, Problem
from tirsched.schedules.tiles import cp_async, launch
from tirsched.schedules.tiles.scheduler import owner_of
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.tir_kernels._integers import ceil_div, round_up
from tirsched.tir_kernels._scan.meaning import Scan


class Item(NamedTuple):
    head: Expr
    column: Expr


class Stage(NamedTuple):
    """Where an item's inputs lie in shared memory."""

    x: SharedTile
    state: SharedTile
    table: Table

    @staticmethod
    def at(base: Expr, scan: Scan, columns: int) -> "Stage":
        x = SharedTile.at(base, scan.chunk, columns)
        shape = (columns, scan.state)[:: 1 if scan.state_layout == "pn" else -1]
        state = SharedTile.at(x.base + x.size, *shape)
        return Stage(x, state, Table(state.base + state.size, scan.chunk))


def stage_bytes(problem: Problem, columns: int) -> int:
    table = round_up(table_bytes(problem.chunk), ALIGNMENT)
    return tile_bytes(problem.chunk + problem.state, columns) + table


def ctas_per_chunk(problem: Problem, partition: Partition) -> int:
    runs = ceil_div(problem.heads // problem.groups, partition.heads)
    return problem.groups * runs * (problem.chunk // partition.rows)


def ctas(scan: Scan, problem: Problem, partition: Partition) -> Expr:
    batch, chunks, *_ = scan["CB"].shape
    return ex.simplify(batch * chunks * ctas_per_chunk(problem, partition))


class CtaWork:
    def __init__(self, scan: Scan, cta: launch.Cta, partition: Partition) -> None:
        """Neighbouring CTAs take the same heads, whose x and states they then share in L2."""
        self.scan, self.cta, self.partition, members = (
            scan,
            cta,
            partition,
            scan.heads // scan.groups,
        )
        rest, from_last = code.divide(cta.index, scan.chunk // partition.rows)
        self._runs = ceil_div(members, partition.heads)
        rest, run = code.divide(rest, self._runs)
        number, self.group = code.divide(rest, scan.groups)
        if "offsets" in scan:
            b, chunk = owner_of(
                number, scan.batch, lambda b: scan.chunk_place(scan.sequence(b), 0)[1]
            )
        else:
            b, chunk = code.divide(number, scan["CB"].shape[1])
        self.sequence = sequence = scan.sequence(b, code.kept)
        self.place, self.first_token = (
            scan.chunk_place(sequence, chunk),
            code.kept(chunk * scan.chunk),
        )
        self.tokens, self.room = (
            code.kept(end - self.first_token) for end in (sequence.length, sequence.room)
        )
        if "offsets" in scan:  # the chunks before the first sequence belong to none
            self.room = code.kept(code.select(chunk < 0, 0, self.room))
        self.first_row = scan.chunk - (from_last + 1) * partition.rows
        self._first_head = self.group * members + run
        self._pieces_of_head = ceil_div(scan.dim, partition.columns)
        self.items = code.kept(ceil_div(members - run, self._runs) * self._pieces_of_head)

    def item(self, number: Expr) -> Item:
        """A chunk's CTAs take the heads in turn, so that together they read whole rows of x."""
        turn, piece = number // self._pieces_of_head, number % self._pieces_of_head
        return Item(self._first_head + turn * self._runs, piece * self.partition.columns)

    def window(self, name: str, item: Item, row: Value, end: Expr) -> cp_async.GlobalTile:
        """Of x, z or the output, from the chunk's `row` up to `end`."""
        scan, first, (head, column) = self.scan, self.first_token + row, item
        return cp_async.GlobalTile(
            lambda i, j: scan.of_token(name, self.sequence, first + i, head, column + j),
            end - row,
            None if scan.dim % self.partition.columns == 0 else scan.dim - column,
        )

    def c_window(self, row: Value, column: int) -> cp_async.GlobalTile:
        first = self.first_token + row
        return cp_async.GlobalTile(
            lambda i, j: self.scan.of_token("C", self.sequence, first + i, self.group, column + j),
            self.tokens - row,
            None,
        )

    def decays(self, threads: int) -> Decays:
        return Decays(self.scan, self.place, self.tokens, self.cta.thread % threads, threads)

    def fetch(self, item: Item, stage: Stage, threads: int) -> None:
        scan, thread, (head, column) = self.scan, self.cta.thread % threads, item
        needed = tirx.min(self.tokens, self.first_row + self.partition.rows)
        # An empty chunk's state may hold anything.
        dims = code.select(self.tokens > 0, scan.dim - column, 0)
        state = cp_async.GlobalTile(
            lambda i, j: scan.incoming(*self.place, head, column + i, j), dims, None
        )
        cp_async.Pieces(stage.state, thread, threads).load(
            state if scan.state_layout == "pn" else state.transposed()
        )
        with code.loop(
            (self.first_row + self.partition.rows) // 64, "block", unroll=False
        ) as block:
            rows = cp_async.Pieces(stage.x.row_range(0, 64), thread, threads)
            rows.load(self.window("x", item, block * 64, needed), block * 64 * stage.x.swizzle)
