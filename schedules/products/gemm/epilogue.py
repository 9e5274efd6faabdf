"""From a tile of float32 sums to the output, through the user's element-wise work."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.runs import dense_along
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.formulas import Formula, Input, is_direct
from tirsched.schedules.tiles import epilogue_store, halves, launch, memory, tma
from tirsched.schedules.tiles.cp_async import GlobalTile
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules.tiles.scheduler import Tile, Tiling
from tirsched.schedules.tiles.shared import SharedTile

_Place = tuple[int, Value, int]  # a strip's band, first column and width
_Loaded = dict[Var, list[Expr]]  # for each input, the words of a strip: by block, and then by half
_Known = Callable[
    [Expr], list[dict[Var, Expr]]
]  # what a formula starts from, in a block's four places
_SUMS_BESIDE_TWO_STRIPS = 128  # with more sums, two strips of a residual would spill registers


class Strip(NamedTuple):
    """Some columns of a band in registers: for each block, its upper line and then its lower."""

    band: int
    first: Value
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


def plainly_read(gemm: Gemm) -> list[Buffer]:
    terms = [gemm.output.result, *gemm.left.scales, *gemm.right.scales]
    return [*buffers_of(terms), *([] if gemm.counts is None else [gemm.counts])]


class Epilogue:
    def __init__(
        self,
        gemm: Gemm,
        tiling: Tiling,
        cta: launch.Cta,
        base: Expr,
        slots: int,
        warp: Expr | None = None,
    ) -> None:
        """`warp` counts those that multiply, if they do so in warpgroups."""
        self.gemm, self.tiling, self.cta = gemm, tiling, cta
        output = self.output = gemm.output
        self.transposed = gemm.weights_left
        axes = self._as_stored(output.rows, output.columns)
        self.wide = dense_along(output.element, axes[1])
        self.direct = is_direct(output) and not self.transposed
        self.layout = None
        if self.wide and cta.gpu.hopper:
            self.layout = tma.layout_of(output.element, *axes)
        self.writer = epilogue_store.EpilogueStore(
            cta, base, slots, self.layout is not None, self.transposed
        )
        if self.transposed and self.layout is not None and warp is not None:
            self.writer = epilogue_store.WarpgroupStore(cta, base, slots, warp)
        self.maps = tma.StripStores(cta, self.layout)
        self.formulas = gemm.formulas
        by_row = (one for one in self.formulas.all[-1].inputs if one.by_row)
        self.residual = next((r for r in by_row if dense_along(r.run.load, output.columns)), None)

    def _as_stored(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    def prefetch(self, sums: Fragment, tile: Tile) -> None:
        """Brings a bias into L1 and a residual into L2, while the sums are computed."""
        inputs = [one for formula in self.formulas.all for one in formula.inputs]
        for bias in (one for one in inputs if not one.by_row):
            column = sums.first_column + tirx.min(sums.lane * BLOCK, sums.columns - 1)
            with code.when(self._has(bias, tile)):
                address = self._address(bias, tile, *self._clamped(tile, ex.i32(0), column))
                code.ptx("prefetch.global.L1", address)
        for run in (one.run for one in inputs if one.by_row):
            line = 128 // run.item_bytes
            for band in range(len(sums.bands)):
                for first in range(0, sums.columns, line * WARP // BAND):
                    row = sums.band_row(band) + sums.lane % BAND
                    column = sums.first_column + first + sums.lane // BAND * line
                    load = self.output.at(run.load, tile.b, *self._clamped(tile, row, column))
                    code.ptx("prefetch.global.L2", tirx.address_of(load))

    def store(self, sums: list[Fragment], tile: Tile) -> None:
        """`sums` has a fragment for each of the product's totals, as it has throughout."""
        if not (self.wide or self.direct):
            return self._store_elements(sums, tile)
        for strips, loaded in self.first_strips(sums, tile, self.formulas.all):
            strip = (
                self.finished(sums[0], tile, strips, loaded) if self.formulas.later else strips[0]
            )
            (self.put if self.wide else self._store_pairs)(sums[0], tile, strip)

    def first_strips(
        self, sums: list[Fragment], tile: Tile, formulas: list[Formula]
    ) -> Iterator[tuple[list[Strip], _Loaded]]:
        """The first formula's values at each place, and the inputs of `formulas` there."""

        def totals(place: _Place, block: Expr) -> list[dict[Var, Expr]]:
            band, first, width = place
            blocks = (one.column_range(first, width).block_at(band, block) for one in sums)
            return [
                dict(zip(self.gemm.totals, four, strict=True)) for four in zip(*blocks, strict=True)
            ]

        places, loaded = strip_places(sums[0]), list[_Loaded]()
        inputs = [one for formula in formulas for one in formula.inputs]
        # The next strip's inputs are on their way while this one is stored, if there is room.
        held = sum(len(one.registers) for one in sums) + self.formulas.cost[2]
        ahead = int(held <= _SUMS_BESIDE_TWO_STRIPS)
        for at, own in enumerate(places):
            due = places[len(loaded) : at + 1 + ahead]
            loaded += [self.load(inputs, sums[0], tile, place) for place in due]
            yield (
                self._results(
                    self.formulas.first, sums[0], tile, own, partial(totals, own), loaded[at]
                ),
                loaded[at],
            )

    def finished(self, sums: Fragment, tile: Tile, rounded: list[Strip], loaded: _Loaded) -> Strip:
        """The later formula's value, from those of the first."""

        def known(block: Expr) -> list[dict[Var, Expr]]:
            return [
                {
                    name: halves.unpack(
                        ex.dtype_of(name), code.nth(strip.registers, block * 2 + half), odd
                    )
                    for name, strip in zip(self.formulas.rounded, rounded, strict=True)
                }
                for half in (0, 1)
                for odd in (0, 1)
            ]

        return self._results(self.formulas.all[-1], sums, tile, rounded[0][:3], known, loaded)[0]

    def residual_at(self, sums: Fragment, tile: Tile, strip: Strip) -> GlobalTile:
        assert self.residual is not None
        load, (row, column) = self.residual.run.load, _corner(sums, tile, strip)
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

    def load(self, inputs: list[Input], sums: Fragment, tile: Tile, place: _Place) -> _Loaded:
        """A bias is the same for both of a lane's lines, and is loaded once."""
        (band, first, width), loaded = place, {}
        for one in inputs:
            lines, size = 1 + one.by_row, one.run.item_bytes // 2
            count, fill = width // BLOCK * lines * size, None if all(one.runs) else 0
            loaded[one.name] = words = code.registers("input", count, fill=fill)
            with (
                code.when(self._has(one, tile)),
                code.unrolled(width // BLOCK, "block") as block,
            ):
                for half in range(lines):
                    at = self._clamped(
                        tile, sums.row(band, half), sums.lane_column + first + block * BLOCK, 2
                    )
                    pair = [code.nth(words, (block * lines + half) * size + w) for w in range(size)]
                    memory.load_global(pair, self._address(one, tile, *at))
        return loaded

    def _has(self, source: Input, tile: Tile) -> Expr:
        absent = (at for at, run in enumerate(source.runs) if run is None)
        return ex.all_of(tirx.Not(self.gemm.in_part(at, tile.column)) for at in absent)

    def _address(self, source: Input, tile: Tile, row: Expr, column: Expr) -> Expr:
        """A branch for each part would take more registers than this choice among addresses."""
        address = None
        for at, run in enumerate(source.runs):
            if run is not None:
                first = self.gemm.parts[at].first if at else 0
                own = tirx.address_of(self.output.at(run.load, tile.b, row, column - first))
                address = (
                    own if address is None else memory.either(tile.column >= first, own, address)
                )
        return address

    def _results(
        self,
        formula: Formula,
        sums: Fragment,
        tile: Tile,
        place: _Place,
        known: _Known,
        loaded: _Loaded,
    ) -> list[Strip]:
        """16-bit values are rounded in pairs: otherwise ptxas serialises every wgmma."""
        (band, first, width), strips = place, []
        for value in map(halves.with_quick_rounding, formula.values):
            in_pairs = ex.dtype_of(value) != "float32"
            each, dtype = (2, "uint32") if in_pairs else (4, "float32")
            strips.append(Strip(*place, code.registers("results", width // BLOCK * each, dtype)))
            with code.unrolled(width // BLOCK, "block") as block:
                values = []
                for index, own in enumerate(known(block)):
                    half, odd = divmod(index, 2)
                    own |= {
                        one.name: _element(one, loaded[one.name], block, half, odd)
                        for one in formula.inputs
                    }
                    column = sums.lane_column + block * BLOCK + (first + odd)
                    at = self._clamped(tile, sums.row(band, half), column)
                    values.append(ex.substitute(self.output.at(value, tile.b, *at), own))
                values = [*map(halves.join, values[::2], values[1::2])] if in_pairs else values
                for index, result in enumerate(values):
                    code.assign(code.nth(strips[-1].registers, block * each + index), result)
        return strips

    def _window(self, tile: Tile, row: Expr, column: Expr) -> GlobalTile:
        return GlobalTile(
            lambda i, j: self.output.at(self.output.element, tile.b, row + i, column + j),
            tile.row_end - row,
            ex.i32(self.tiling.columns) - column,
        )

    def _tma_store(self, b: Expr, row: Expr, column: Expr, strip: SharedTile) -> None:
        with code.when(self.writer.first_row < 1):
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

    def _store_elements(self, sums: list[Fragment], tile: Tile) -> None:
        """For an output that is transposed, or of a width that breaks wider stores."""
        window = self._window(tile, tile.row, tile.column)
        for band, half in itertools.product(range(len(sums[0].bands)), (0, 1)):
            with code.unrolled(sums[0].columns // 4, "value") as at:
                row, column = (
                    sums[0].row(band, half),
                    sums[0].lane_column + at // 2 * BLOCK + at % 2,
                )
                own = (code.nth(one.bands[band], at // 2 * 4 + at % 2 + 2 * half) for one in sums)
                with code.when(window.has(row, column)):
                    store = self.output.store(
                        tile.b, tile.row + row, tile.column + column, self.output.total
                    )
                    code.emit(ex.substitute(store, dict(zip(self.gemm.totals, own, strict=True))))


def _element(source: Input, words: list[Expr], block: Expr, half: int, odd: int) -> Expr:
    pair, dtype = block * 2 + half if source.by_row else block, ex.dtype_of(source.name)
    if source.run.item_bytes == 2:
        return halves.unpack(dtype, code.nth(words, pair), odd)
    return tirx.reinterpret(dtype, code.nth(words, pair * 2 + odd))
