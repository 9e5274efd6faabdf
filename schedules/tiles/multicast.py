"""Fills a tile by TMA. The CTAs of a cluster that all need it each fetch some rows for all."""

from collections.abc import Iterator, Mapping

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles.launch import Cta
from tirsched.schedules.tiles.shared import SharedTile, tile_bytes
from tirsched.schedules.tiles.tma import Layout, TensorMap
from tirsched.tir_kernels._integers import round_up


class MulticastLoad:
    """TMA zeroes a row past the tensor's edge several times slower than it copies one.

    `clipped` leaves such rows as they were, by a second map for the last box. Tiles must then start
    at multiples of their height.
    """

    def __init__(
        self, cta: Cta, layout: Layout | None, tile: SharedTile, ctas: int, clipped: bool
    ) -> None:
        assert layout is not None, "the model admitted a tensor that TMA cannot address"
        self._tile, self._ctas, self._height = tile, ctas, layout.rows
        # Each CTA's part starts on a multiple of 8 rows, so the last may overlap the one before it.
        self._rows = rows = round_up(tile.rows // ctas, 8)
        self._clipped = clipped and rows * ctas == tile.rows
        rest = ex.simplify(layout.rows % rows)
        boxes = [(rows, layout.rows >= rows), (rest, rest > 0)] if self._clipped else [(rows, True)]
        self._maps = {
            whole: TensorMap(cta, layout, box, tile.panel_columns, exists)
            for whole, (box, exists) in zip((True, False), boxes, strict=False)
            if ex.static(exists) != 0
        }

    def prefetch_descriptors(self) -> None:
        for tensor_map in self._maps.values():
            tensor_map.prefetch_descriptor()

    def size(self, row: Value) -> Value:
        """The bytes that arrive of the tile that starts at `row`."""
        rows: Value = self._ctas * self._rows
        if self._clipped:
            rows = tirx.max(tirx.min(ex.i32(self._height) - row, rows), 0)
        return rows * tile_bytes(1, self._tile.columns)

    def start(
        self,
        offset: Value,
        row: Value,
        column: Value,
        others: Mapping[Var, Expr],
        barrier: Expr,
        rank: Value,
        peers: Value,
    ) -> None:
        """Into the tile `offset` bytes further. This CTA is number `rank` in the mask `peers`."""
        skipped, mask = self._skipped(rank), peers if self._ctas > 1 else None
        part = self._tile.moved(offset).row_range(skipped, self._rows)
        for tensor_map in self._map_at(row + skipped):
            tensor_map.load(part, row + skipped, column, others, barrier, mask)

    def prefetch(self, row: Value, column: Value, others: Mapping[Var, Expr], rank: Value) -> None:
        first = row + self._skipped(rank)
        for tensor_map in self._map_at(first):
            tensor_map.prefetch(self._tile, first, column, others)

    def _map_at(self, row: Value) -> Iterator[TensorMap]:
        """Each map, under the condition that the box at `row` is of its height."""
        left = ex.i32(self._height) - row
        for whole, tensor_map in self._maps.items():
            fits = left >= self._rows if whole else tirx.all(left > 0, left < self._rows)
            with code.when(not self._clipped or fits):
                yield tensor_map

    def _skipped(self, rank: Value) -> Value:
        rows = self._rows
        return tirx.min(rank * rows, self._tile.rows - rows) if self._ctas > 1 else 0
