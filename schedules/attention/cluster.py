"""Split-KV within a cluster, for few keys: it needs no second kernel, and no workspace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.key_blocks import BlockRange
from tirsched.schedules.attention.partials import COLUMNS, Partials, Piece
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.softmax import Softmax
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch, memory
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.tir_kernels._attention.workspace import STATE_WORDS
from tirsched.tir_kernels._integers import ceil_div

SIZES = (2, 4, 8)
MOST_KEYS = 6144  # beyond these, one cluster's SMs cannot keep up with memory
MOST_ROWS = 8 * MOST_KEYS  # of all heads and sequences; more are better divided by their lengths


def shared_bytes(rows: int, v_dim: int) -> int:
    return rows * (v_dim + STATE_WORDS) * 4


@dataclass(frozen=True)
class _SharedPartials(Partials):
    """Each CTA has a record for each of the tile's rows, at the start of its shared memory."""

    size: int
    base: Expr = None
    at_once = 1

    def finish(
        self,
        cta: launch.Cta,
        piece: Piece,
        epilogue: Epilogue,
        sums: Fragment,
        softmax: Softmax,
        totals: list[Expr],
    ) -> None:
        placed = _SharedPartials(self.scheduler, self.start, self.size, cta.shared_base)
        placed._keep(piece, sums, softmax, totals)
        cta.sync_cluster()
        placed._merge_rows(cta, piece)
        cta.sync_cluster()  # a CTA's shared memory must outlast its peers' reads

    def _merge_rows(self, cta: launch.Cta, piece: Piece) -> None:
        """The cluster's warps take turns at the rows' columns. A lane loads one CTA's record."""
        scheduler, attention, tile = self.scheduler, self.scheduler.attention, piece.tile
        row_lanes, warps = WARP // self.size, cta.threads // WARP
        across, top = ceil_div(attention.v_dim, row_lanes * COLUMNS), tirx.max(tile.row, 0)
        sequence = tile.sequence
        bottom = tirx.min(tile.row + scheduler.rows, sequence.queries * scheduler.packed_heads)
        token = sequence.first_query if attention.packed else sequence.b * sequence.queries
        unit = code.variable("unit", cta.rank * warps + cta.warp)
        with code.repeat_while(unit < kept((bottom - top) * across)):
            down, column = code.divide(unit, across)
            query, head = scheduler.place(tile, row := kept(top + down))
            number = kept(ex.i64((token + query) * attention.heads + head))
            first, count = column * (row_lanes * COLUMNS), ex.i32(self.size)
            self.merge(number, first, cta.lane, row_lanes, count, lambda _: piece.record(row))
            code.assign(unit, unit + self.size * warps)

    def _put(self, word: Expr, values: list[Expr], wanted: Expr | bool) -> None:
        with code.when(wanted):
            memory.store_shared(self.base + ex.i32(word) * 4, values)

    def _get(self, registers: list[Expr], word: Expr, part: Expr) -> None:
        place = launch.in_peer(self.base + ex.i32(word) * 4, part)
        loaded = memory.load_shared(place, len(registers), "float32", peer=True)
        for register, value in zip(registers, loaded, strict=True):
            code.assign(register, value)


@dataclass(frozen=True)
class Cluster:
    scheduler: TileScheduler
    keys: int  # of a block
    size: int
    end: Expr  # of what is used of the workspace
    may_merge = tirx.const(False, "bool")

    @property
    def partials(self) -> Partials:
        return _SharedPartials(self.scheduler, ex.i64(0), self.size)

    @property
    def ctas(self) -> Expr:
        return self.scheduler.count * self.size

    most_ctas = ctas

    @property
    def wanted_words(self) -> Expr:
        return self.end

    def bound(self) -> "Cluster":
        return self

    @contextmanager
    def each(self, cta: launch.Cta, only_first: bool = False) -> Iterator[Piece]:
        tile = self.scheduler.tile(kept(cta.index // self.size))
        with code.when(self.scheduler.exists(tile)):
            blocks = BlockRange(self.scheduler, tile, self.keys)
            blocks.keep_part(cta.rank, ex.i32(self.size), 0)
            yield Piece(tile, blocks, tirx.const(True, "bool"), lambda row: row - tile.row)

    def emit_merge(self, gpu: Gpu) -> None:
        """The kernel has done that itself."""
