"""From a tile of float32 sums to the output, through the user's element-wise work."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.runs import Run, dense_along, run_along
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.tiles import epilogue_store, halves, launch, memory, tma
from tirsched.schedules.tiles.cp_async import GlobalTile
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules.tiles.scheduler import Tile, Tiling
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._options import HALF_DTYPES

_Place = tuple[int, int, int]  # a strip's band, first column and width
_Loaded = list[list[Expr]]  # for each input, the words of a strip: by block, and then by half
_Totals = list[dict[Var, Expr]]  # a block's four sums, under the names that the result has for them
_SUMS_BESIDE_TWO_STRIPS = 128  # with more sums, two strips of a residual would spill registers


class Strip(NamedTuple):
    """Some columns of a band in registers: for each block, its upper line and then its lower."""

    band: int
    first: int
    width: int
    registers: list[Expr]  # pairs of 16-bit values, or float32 ones

    @property
    def blocks(self) -> list[list[Expr]]:
        each = len(self.registers) * BLOCK // self.width
        return [self.registers[at : at + each] for at in range(0, len(self.registers), each)]


def strip_places(sums: Fragment) -> list[_Place]:
    return [
        (b, *strip) for b in range(len(sums.bands)) for strip in epilogue_store.strips(sums.columns)
    ]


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
    terms = [gemm.output.result, *gemm.left.scales, *gemm.right.scales]
    return [*buffers_of(terms), *([] if gemm.counts is None else [gemm.counts])]


class Epilogue:
    def __init__(self, gemm: Gemm, tiling: Tiling, cta: launch.Cta, base: Expr, slots: int) -> None:
        self.gemm, self.tiling, self.cta = gemm, tiling, cta
        output = self.output = gemm.output
        self.transposed = gemm.weights_left
        axes = self._as_stored(output.rows, output.columns)
        self.wide = dense_along(output.element, axes[1])
        out = run_along(output.element, output.columns)
        # Two float32 columns of each of four lanes fill a sector, so they are stored directly.
        paired = out is not None and out.alignment >= 8 and not self.transposed
        self.direct = paired and str(output.out.dtype) == "float32"
        self.layout = None
        if self.wide and cta.gpu.hopper:
            self.layout = tma.layout_of(output.element, *axes)
        self.writer = epilogue_store.EpilogueStore(
            cta, base, slots, self.layout is not None, self.transposed
        )
        self.maps = tma.StripStores(cta, self.layout)
        self.inputs = self._paired_inputs()
        by_row = (run for run in self.inputs if ex.used(run.load, output.rows.extents))
        self.residual = next((r for r in by_row if dense_along(r.load, output.columns)), None)
        self.result, self.rounded = _with_roundings_named(output.result, output.total)

    @property
    def rounds_first(self) -> str | None:
        """The 16-bit type that the sums are rounded to, if all further work starts from that."""
        only_rounded = len(self.rounded) == 1 and not ex.used(self.result, [self.output.total])
        return next(iter(self.rounded)) if only_rounded else None

    def _as_stored(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    def _paired_inputs(self) -> list[Run]:
        """Inputs such as a bias or a residual, of which a lane can load its two columns at once."""
        if not (self.wide or self.direct) or ex.is_conditional(self.output.result):
            return []
        runs = (run_along(load, self.output.columns) for load in ex.loads(self.output.result))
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
            if ex.used(run.load, self.output.rows.extents):
                line = 128 // run.item_bytes
                for band in range(len(sums.bands)):
                    for first in range(0, sums.columns, line * WARP // BAND):
                        row = sums.band_row(band) + sums.lane % BAND
                        column = sums.first_column + first + sums.lane // BAND * line
                        load = self.output.at(run.load, tile.b, *self._clamped(tile, row, column))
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
            loaded += [self._load_inputs(sums, tile, place) for place in due]
            totals = partial(self._with_roundings, sums.column_range(first, width), band)
            yield self._results(sums, tile, (band, first, width), totals, loaded[at])

    def finished(self, sums: Fragment, tile: Tile, rounded: Strip, residual: Strip | None) -> Strip:
        """From sums as `rounds_first` names them, and the residual if it has been fetched."""
        ((dtype, name),), place = self.rounded.items(), rounded[:3]

        def totals(block: Expr) -> _Totals:
            words = [code.nth(rounded.registers, block * 2 + half) for half in (0, 1)]
            return [{name: halves.unpack(dtype, word, odd)} for word in words for odd in (0, 1)]

        return self._results(
            sums, tile, place, totals, self._load_inputs(sums, tile, place, residual)
        )

    def residual_at(self, sums: Fragment, tile: Tile, strip: Strip) -> GlobalTile:
        assert self.residual is not None
        load, (row, column) = self.residual.load, _corner(sums, tile, strip)
        return dataclasses.replace(
            self._window(tile, row, column),
            element=lambda i, j: self.output.at(load, tile.b, row + i, column + j),
        )

    def put(self, sums: Fragment, tile: Tile, strip: Strip) -> None:
        row, column = _corner(sums, tile, strip)
        window = self._window(tile, row, column)
        self.writer.put(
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

    def _lines_of(self, run: Run) -> int:
        """A bias is the same for both of a lane's lines."""
        return 2 if ex.used(run.load, self.output.rows.extents) else 1

    def _load_inputs(
        self, sums: Fragment, tile: Tile, place: _Place, residual: Strip | None = None
    ) -> _Loaded:
        (band, first, width), loaded = place, []
        for run in self.inputs:
            if residual and run is self.residual:
                loaded.append(residual.registers)
                continue
            lines, size = self._lines_of(run), run.item_bytes // 2
            loaded.append(words := code.registers("input", width // BLOCK * lines * size))
            with code.unrolled(width // BLOCK, "block") as block:
                column = sums.lane_column + first + block * BLOCK
                for half in range(lines):
                    at = self._clamped(tile, sums.row(band, half), column, 2)
                    pair = [code.nth(words, (block * lines + half) * size + w) for w in range(size)]
                    memory.load_global(pair, self.output.at(run.load, tile.b, *at))
        return loaded

    def _input(self, run: Run, words: list[Expr], block: Expr, half: int, odd: int) -> Expr:
        lines, dtype = self._lines_of(run), ex.dtype_of(run.load)
        pair = block * lines + half % lines
        if run.item_bytes == 2:
            return halves.unpack(dtype, code.nth(words, pair), odd)
        return tirx.reinterpret(dtype, code.nth(words, pair * 2 + odd))

    def _results(
        self,
        sums: Fragment,
        tile: Tile,
        place: _Place,
        totals: Callable[[Expr], _Totals],
        loaded: _Loaded,
    ) -> Strip:
        (band, first, width), each = place, 4 if self.direct else 2
        results = code.registers(
            "results", width // BLOCK * each, "float32" if self.direct else "uint32"
        )
        with code.unrolled(width // BLOCK, "block") as block:
            values = []
            for index, own in enumerate(totals(block)):
                (half, odd), result = divmod(index, 2), self.result
                for run, words in zip(self.inputs, loaded, strict=True):
                    result = ex.replace_load(
                        result, run.load, self._input(run, words, block, half, odd)
                    )
                column = sums.lane_column + block * BLOCK + (first + odd)
                at = self._clamped(tile, sums.row(band, half), column)
                values.append(ex.substitute(self.output.at(result, tile.b, *at), own))
            values = values if self.direct else [*map(halves.join, values[::2], values[1::2])]
            for index, value in enumerate(values):
                code.assign(code.nth(results, block * each + index), value)
        return Strip(*place, results)

    def _with_roundings(self, sums: Fragment, band: int, block: Expr) -> _Totals:
        """They are rounded in pairs: otherwise ptxas serialises every wgmma."""
        totals = sums.block_at(band, block)
        values = [{self.output.total: total} for total in totals]
        for dtype, rounded in self.rounded.items():
            for first in (0, 2):
                pair = halves.pack(dtype, *totals[first : first + 2])
                for odd in (0, 1):
                    values[first + odd][rounded] = halves.unpack(dtype, pair, odd)
        return values

    def _window(self, tile: Tile, row: Expr, column: Expr) -> GlobalTile:
        return GlobalTile(
            lambda i, j: self.output.at(self.output.element, tile.b, row + i, column + j),
            tile.row_end - row,
            ex.i32(self.tiling.columns) - column,
        )

    def _tma_store(self, b: Expr, row: Expr, column: Expr, strip: SharedTile) -> None:
        self.maps.store(strip, row, column, self.output.batch.at(b))

    def _store_pairs(self, sums: Fragment, tile: Tile, strip: Strip) -> None:
        window, whole = self._window(tile, tile.row, tile.column), self.tiling.columns_are_whole
        for half in (0, 1):
            row = sums.row(strip.band, half)
            with (
                code.when(window.has(row, 0)),
                code.unrolled(strip.width // BLOCK, "block") as block,
            ):
                column = sums.lane_column + strip.first + block * BLOCK
                pair = [code.nth(strip.registers, block * 4 + 2 * half + odd) for odd in (0, 1)]
                with code.when(whole or window.has(row, column)):
                    memory.store_global(window.element(row, column), pair)

    def _store_elements(self, sums: Fragment, tile: Tile) -> None:
        """For an output that is transposed, or of a width that breaks wider stores."""
        window = self._window(tile, tile.row, tile.column)
        for row, column, total in sums.elements():
            with code.when(window.has(row, column)):
                code.emit(self.output.store(tile.b, tile.row + row, tile.column + column, total))
