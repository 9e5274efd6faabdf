"""The epilogue: a tile's sums are divided by their rows' totals, rounded and stored."""

from functools import partial

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.places import placed
from tirsched.schedules.attention import tensors
from tirsched.schedules.attention.results import Row, scattered_columns
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.attention.softmax import Softmax
from tirsched.schedules.core import code
from tirsched.schedules.core.code import kept
from tirsched.schedules.tiles import epilogue_store, launch, tma
from tirsched.schedules.tiles.cp_async import GlobalTile
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.shared import SharedTile


class Epilogue:
    """One warp's rows, through its `slots` slots of shared memory at `base`."""

    def __init__(
        self, scheduler: TileScheduler, cta: launch.Cta, base: Expr, slots: int, by_tma: bool
    ) -> None:
        self.scheduler, self.attention = scheduler, scheduler.attention
        self.writer = epilogue_store.EpilogueStore(cta, base, slots, by_tma)
        self.maps = tma.StripStores(cta, tensors.layout(self.attention, "out"))

    def store(self, tile: Tile, sums: Fragment, softmax: Softmax, totals: list[Expr]) -> None:
        scheduler, attention = self.scheduler, self.attention
        rows = [
            Row(scheduler.variant, partial(self._placed, tile, line.row), softmax, at, totals[at])
            for at, line in enumerate(sums.lines)
        ]
        sums.scale_rows([row.scale for row in rows])
        for line, row in zip(sums.lines, rows, strict=True) if "lse" in attention else ():
            number = kept(tile.row + line.row)
            with code.when(tirx.all(scheduler.has(tile, number), sums.lane_column < 1)):
                lse = attention.of_query("lse", tile.sequence, *scheduler.place(tile, number))
                code.assign(lse, attention.stored_lse(row.lse))
        if columns := scattered_columns(attention):
            return self._scatter(tile, sums, rows, columns)
        for at, step, mean in sums.by_columns() if scheduler.variant.result is not None else ():
            code.assign(mean, rows[at].result(mean, sums.lane_column + step))
        self.writer.begin_tile()
        for band in range(len(sums.bands)):
            row = kept(tile.row + sums.band_row(band))
            with code.when(self.scheduler.has(tile, row)):
                self._store_strips(tile, sums, band, row)

    def _placed(self, tile: Tile, offset: Expr, expr: Expr) -> Expr:
        return placed(expr, tile.sequence, *self.scheduler.nearest(tile, offset))

    def _scatter(self, tile: Tile, sums: Fragment, rows: list[Row], columns: int) -> None:
        numbers = [kept(tile.row + line.row) for line in sums.lines]
        for line, step, mean in sums.by_columns():
            column, place = sums.lane_column + step, self.scheduler.place(tile, numbers[line])
            with code.when(tirx.all(self.scheduler.has(tile, numbers[line]), column < columns)):
                out = self.attention.of_query("out", tile.sequence, *place, column)
                code.assign(out, rows[line].result(mean, column))

    def _window(self, tile: Tile, row: Expr, column: Expr) -> GlobalTile:
        def element(i: Expr, d: Expr) -> Expr:
            place = self.scheduler.place(tile, row + i)
            return self.attention.of_query("out", tile.sequence, *place, column + d)

        return GlobalTile(
            element,
            tile.sequence.queries * self.scheduler.packed_heads - row,
            self.attention.v_dim - column,
        )

    def _store_strips(self, tile: Tile, sums: Fragment, band: int, row: Expr) -> None:
        for first, width in epilogue_store.strips(sums.columns):
            column = sums.first_column + first
            self.writer.put(
                sums.rounded(self.attention.dtype, band, first, width),
                self._window(tile, row, column),
                partial(self._tma_store, tile, row, column),
                not self.attention.packed or row + BAND <= tile.sequence.queries,
            )

    def _tma_store(self, tile: Tile, row: Expr, column: Expr, strip: SharedTile) -> None:
        sequence = tile.sequence
        self.maps.store(
            strip, sequence.first_query + row, column, tensors.at(sequence.b, tile.head_group)
        )
