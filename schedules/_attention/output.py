"""A tile's way out: divided by its rows' totals, and rounded."""

from functools import partial

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules._attention import tensors
from tirsched.schedules._attention.softmax import Softmax, inverse, rescale
from tirsched.schedules._attention.work import Tile, Work
from tirsched.schedules._tiles import code, launch, outlet, tma
from tirsched.schedules._tiles.code import kept
from tirsched.schedules._tiles.copy import Window
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.shared import SharedTile


class Output:
    """One warp's rows, through its `slots` outlet slots at `base`."""

    def __init__(self, work: Work, cta: launch.Cta, base: Expr, slots: int, by_tma: bool) -> None:
        self.work, self.attention = work, work.attention
        self.outlet = outlet.Outlet(cta, base, slots, by_tma)
        self.maps = tma.StripMaps(cta, tensors.layout(self.attention, "out"))

    def store(self, tile: Tile, sums: Fragment, softmax: Softmax, totals: list[Expr]) -> None:
        rescale(sums, [inverse(total) for total in totals])
        if "lse" in self.attention:
            for index, line in enumerate(sums.lines):
                row = kept(tile.row + line.row)
                with code.when(tirx.all(self.work.has(tile, row), sums.lane_column < 1)):
                    lse = self.attention.of_query("lse", tile.sequence, *self.work.place(tile, row))
                    code.assign(
                        lse, self.attention.stored_lse(softmax.log_sum(index, totals[index]))
                    )
        self.outlet.begin_tile()
        for band in range(len(sums.bands)):
            row = kept(tile.row + sums.band_row(band))
            with code.when(self.work.has(tile, row)):
                self._store_strips(tile, sums, band, row)

    def _window(self, tile: Tile, row: Expr, column: Expr) -> Window:
        def element(i: Expr, d: Expr) -> Expr:
            place = self.work.place(tile, row + i)
            return self.attention.of_query("out", tile.sequence, *place, column + d)

        return Window(
            element, tile.sequence.queries * self.work.fan - row, self.attention.dim - column
        )

    def _store_strips(self, tile: Tile, sums: Fragment, band: int, row: Expr) -> None:
        for first, width in outlet.strips(sums.columns):
            column = sums.first_column + first
            self.outlet.put(
                sums.rounded(self.attention.dtype, band, first, width),
                self._window(tile, row, column),
                partial(self._tma_store, tile, row, column),
                not self.attention.packed or row + BAND <= tile.sequence.queries,
            )

    def _tma_store(self, tile: Tile, row: Expr, column: Expr, strip: SharedTile) -> None:
        sequence = tile.sequence
        self.maps.store(
            strip, sequence.first_query + row, column, tensors.at(sequence.b, tile.unit)
        )
