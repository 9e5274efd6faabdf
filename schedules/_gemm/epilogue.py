"""From a tile of float32 sums to the output, through the user's element-wise work."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm.problem import Gemm
from tirsched.schedules._hardware import WARP
from tirsched.schedules._product.description import buffers_of
from tirsched.schedules._product.operands import Run, dense_along, run_along
from tirsched.schedules._tiles import code, halves, launch, memory, outlet, tma
from tirsched.schedules._tiles.copy import Window
from tirsched.schedules._tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules._tiles.order import Tile, Tiling
from tirsched.schedules._tiles.shared import SharedTile
from tirsched.tir_kernels._arguments import HALF_DTYPES

_Loaded = dict[tuple[int, int, int], list[Expr]]  # (input, half, block's column) to two values
_Totals = list[dict[Var, Expr]]  # a block's four sums, under the names that the result has for them
_SUMS_BESIDE_TWO_STRIPS = 128  # registers; with more, a residual's loads spill


class Strip(NamedTuple):
    """Finished output in registers, as the outlet takes it."""

    band: int
    first: int
    blocks: list[list[Expr]]

    @property
    def width(self) -> int:
        return len(self.blocks) * BLOCK


def strip_places(sums: Fragment) -> list[tuple[int, int, int]]:
    """Each strip's band, first column and width."""
    return [(b, *strip) for b in range(len(sums.bands)) for strip in outlet.strips(sums.columns)]


def _corner(sums: Fragment, tile: Tile, strip: Strip) -> tuple[Expr, Expr]:
    return (
        code.variable("strip_row", tile.row + sums.band_row(strip.band)),
        code.variable("strip_column", tile.column + sums.first_column + strip.first),
    )


def _with_roundings_named(result: Expr, total: Var) -> tuple[Expr, dict[str, Var]]:
    """With a variable wherever `result` goes on working with `total` rounded to 16 bits."""
    rounded: dict[str, Var] = {}

    def name(cast: tirx.Cast) -> Expr:
        dtype = ex.dtype_of(cast)
        if cast.same_as(result) or not cast.value.same_as(total) or dtype not in HALF_DTYPES:
            return cast
        return rounded.setdefault(dtype, Var("rounded", dtype))

    return ex.rewrite(result, tirx.Cast, name), rounded


def plainly_read(gemm: Gemm) -> list[Buffer]:
    terms = [gemm.product.result, *(gemm.scales or ()), *(gemm.int4.terms if gemm.int4 else ())]
    return [*buffers_of(terms), *([] if gemm.counts is None else [gemm.counts])]


class Epilogue:
    def __init__(self, gemm: Gemm, tiling: Tiling, cta: launch.Cta, base: Expr, slots: int) -> None:
        self.gemm, self.tiling, self.cta = gemm, tiling, cta
        product = self.product = gemm.product
        self.transposed = gemm.int4 is not None
        axes = self._as_stored(product.rows, product.columns)
        self.wide = dense_along(gemm.out_load(), axes[1])
        out = run_along(gemm.out_load(), product.columns)
        # Two float32 columns of each of four lanes fill a sector, so they need no outlet.
        paired = out is not None and out.alignment >= 8 and not self.transposed
        self.direct = paired and str(product.out.dtype) == "float32"
        self.layout = None
        if self.wide and cta.gpu.hopper:
            self.layout = tma.layout_of(gemm.out_load(), *axes)
        self.outlet = outlet.Outlet(cta, base, slots, self.layout is not None, self.transposed)
        self.maps = tma.StripMaps(cta, self.layout)
        self.inputs = self._paired_inputs()
        by_row = (run for run in self.inputs if ex.used(run.load, product.rows.extents))
        self.residual = next((r for r in by_row if dense_along(r.load, product.columns)), None)
        self.result, self.rounded = _with_roundings_named(product.result, product.total)

    @property
    def rounds_first(self) -> str | None:
        """The 16-bit type that the sums are rounded to, if all further work starts from that."""
        only_rounded = len(self.rounded) == 1 and not ex.used(self.result, [self.product.total])
        return next(iter(self.rounded)) if only_rounded else None

    def _as_stored(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    def _paired_inputs(self) -> list[Run]:
        """Inputs such as a bias or a residual, of which a lane can load its two columns at once."""
        if not (self.wide or self.direct) or ex.is_conditional(self.product.result):
            return []
        runs = (run_along(load, self.product.columns) for load in ex.loads(self.product.result))
        usable = [
            r for r in runs if r and r.repeat == 1 and 4 <= 2 * r.item_bytes <= min(r.alignment, 8)
        ]
        return [
            r
            for at, r in enumerate(usable)
            if not any(ex.same(r.load, o.load) for o in usable[:at])
        ]

    def prefetch(self, sums: Fragment, tile: Tile) -> None:
        """Brings a residual into L2 while the sums are computed."""
        for run in self.inputs:
            if ex.used(run.load, self.product.rows.extents):
                line = 128 // run.item_bytes
                for band in range(len(sums.bands)):
                    for first in range(0, sums.columns, line * WARP // BAND):
                        row = sums.band_row(band) + sums.lane % BAND
                        column = sums.first_column + first + sums.lane // BAND * line
                        load = self.product.at(run.load, tile.b, *self._clamped(tile, row, column))
                        code.ptx("prefetch.global.L2", tirx.address_of(load))

    def store(self, sums: Fragment, tile: Tile) -> None:
        if not (self.wide or self.direct):
            return self._store_elements(sums, tile)
        for strip in self.strips(sums, tile):
            (self.put if self.wide else self._store_pairs)(sums, tile, strip)

    def strips(self, sums: Fragment, tile: Tile) -> Iterator[Strip]:
        places, loaded = strip_places(sums), list[_Loaded]()
        # The next strip's inputs are on their way while this one is stored, if there is room.
        ahead = len(sums.registers) <= _SUMS_BESIDE_TWO_STRIPS
        for at, (band, first, width) in enumerate(places):
            due = places[len(loaded) : at + 1 + ahead]
            loaded += [self._load_inputs(sums, tile, *place) for place in due]
            blocks = range(first // BLOCK, (first + width) // BLOCK)
            totals = (self._with_roundings(sums.block(band, block)) for block in blocks)
            yield self._results(sums, tile, band, first, totals, loaded[at])

    def finished(self, sums: Fragment, tile: Tile, rounded: Strip, residual: Strip | None) -> Strip:
        """From sums as `rounds_first` names them, and the residual if it has been fetched."""
        ((dtype, name),), (band, first, blocks) = self.rounded.items(), rounded
        loaded = self._load_inputs(sums, tile, band, first, rounded.width, residual)
        totals = (
            [{name: halves.unpack(dtype, word, odd)} for word in words for odd in (0, 1)]
            for words in blocks
        )
        return self._results(sums, tile, band, first, totals, loaded)

    def residual_at(self, sums: Fragment, tile: Tile, strip: Strip) -> Window:
        assert self.residual is not None
        load, (row, column) = self.residual.load, _corner(sums, tile, strip)
        return dataclasses.replace(
            self._window(tile, row, column),
            element=lambda i, j: self.product.at(load, tile.b, row + i, column + j),
        )

    def put(self, sums: Fragment, tile: Tile, strip: Strip) -> None:
        row, column = _corner(sums, tile, strip)
        window = self._window(tile, row, column)
        self.outlet.put(
            strip.blocks,
            window.transposed() if self.transposed else window,
            partial(self._tma_store, tile.b, *self._as_stored(row, column)),
            self.gemm.counts is None or row + BAND <= tile.row_end,
        )

    def _clamped(self, tile: Tile, row: Expr, column: Expr, span: int = 1) -> tuple[Expr, Expr]:
        """Inputs are read at a real element even where the result will be dropped."""
        row, column = tile.row + row, tile.column + column
        if not self.tiling.rows_are_whole:
            row = tirx.min(row, ex.i32(self.tiling.rows) - 1)
        if not self.tiling.columns_are_whole:
            column = tirx.min(column, ex.i32(self.tiling.columns) - span)
        return row, column

    def _load_inputs(
        self,
        sums: Fragment,
        tile: Tile,
        band: int,
        first: int,
        width: int,
        residual: Strip | None = None,
    ) -> _Loaded:
        loaded: _Loaded = {}
        for index, run in enumerate(self.inputs):
            dtype, by_row = ex.dtype_of(run.load), ex.used(run.load, self.product.rows.extents)
            for step in range(first, first + width, BLOCK):
                for half in (0, 1) if by_row else (0,):
                    at = self._clamped(tile, sums.line(band, half).row, sums.lane_column + step, 2)
                    if residual and run is self.residual:
                        words = [residual.blocks[(step - first) // BLOCK][half]]
                    else:
                        words = code.registers("input", run.item_bytes // 2)
                        memory.load_global(words, self.product.at(run.load, tile.b, *at))
                    if run.item_bytes == 2:
                        pair = [halves.unpack(dtype, words[0], odd) for odd in (0, 1)]
                    else:
                        pair = [tirx.reinterpret(dtype, word) for word in words]
                    loaded[index, half, step] = loaded[index, 1, step] = pair
        return loaded

    def _results(
        self,
        sums: Fragment,
        tile: Tile,
        band: int,
        first: int,
        totals: Iterable[_Totals],
        loaded: _Loaded,
    ) -> Strip:
        rows, blocks = [sums.line(band, half).row for half in (0, 1)], []
        for step, block in zip(itertools.count(first, BLOCK), totals):
            values = []
            for place, own in enumerate(block):
                half, odd = divmod(place, 2)
                result = self._with_inputs(
                    [loaded[i, half, step][odd] for i in range(len(self.inputs))]
                )
                at = self._clamped(tile, rows[half], sums.lane_column + (step + odd))
                values.append(ex.substitute(self.product.at(result, tile.b, *at), own))
            blocks.append(values if self.direct else [*map(halves.join, values[::2], values[1::2])])
        return Strip(band, first, blocks)

    def _with_roundings(self, totals: Sequence[Expr]) -> _Totals:
        """They are rounded in pairs: otherwise ptxas serialises every wgmma."""
        values = [{self.product.total: total} for total in totals]
        for dtype, rounded in self.rounded.items():
            for first in (0, 2):
                pair = halves.pack(dtype, *totals[first : first + 2])
                for odd in (0, 1):
                    values[first + odd][rounded] = halves.unpack(dtype, pair, odd)
        return values

    def _with_inputs(self, values: list[Expr]) -> Expr:
        result = self.result
        for run, value in zip(self.inputs, values, strict=True):
            result = ex.replace_load(result, run.load, value)
        return result

    def _window(self, tile: Tile, row: Expr, column: Expr) -> Window:
        return Window(
            lambda i, j: self.product.out_at(tile.b, row + i, column + j),
            tile.row_end - row,
            ex.i32(self.tiling.columns) - column,
        )

    def _tma_store(self, b: Expr, row: Expr, column: Expr, strip: SharedTile) -> None:
        self.maps.store(strip, row, column, self.product.batch.at(b))

    def _store_pairs(self, sums: Fragment, tile: Tile, strip: Strip) -> None:
        window, whole = self._window(tile, tile.row, tile.column), self.tiling.columns_are_whole
        for half in (0, 1):
            row = sums.line(strip.band, half).row
            with code.when(window.has(row, 0)):
                for block, values in enumerate(strip.blocks):
                    column = sums.lane_column + strip.first + block * BLOCK
                    with code.when(whole or window.has(row, column)):
                        memory.store_global(window.element(row, column), values[2 * half :][:2])

    def _store_elements(self, sums: Fragment, tile: Tile) -> None:
        """For an output that is transposed, or of a width that breaks wider stores."""
        window = self._window(tile, tile.row, tile.column)
        for row, column, total in sums.elements():
            with code.when(window.has(row, column)):
                code.emit(self.product.store(tile.b, tile.row + row, tile.column + column, total))
