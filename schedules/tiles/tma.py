"""Hopper's copy engine: whole tiles between a tensor and shared memory, clipped at its edges."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import buffer
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.driver import encode_tensor_map
from tirsched.schedules.tiles.launch import Cta, one_lane
from tirsched.schedules.tiles.shared import ITEM, SharedTile

_MAX_RANK = 5
_SWIZZLE_MODE = {16: 0, 32: 1, 64: 2, 128: 3}


class _Dimension(NamedTuple):
    extent: Expr
    stride: Expr  # bytes
    coordinate: Expr


@dataclass(frozen=True)
class Layout:
    """A tensor as a stack of matrices, its dimensions listed from the innermost."""

    tensor: Buffer
    dimensions: list[_Dimension]
    row: Var
    column: Var

    @property
    def rows(self) -> Expr:
        return next(d.extent for d in self.dimensions if d.coordinate.same_as(self.row))

    def coordinates(self, row: Value, column: Value, others: Mapping[Var, Expr]) -> list[Expr]:
        values = {**others, self.row: ex.i64(row), self.column: ex.i64(column)}
        return [ex.i32(ex.substitute(d.coordinate, values)) for d in self.dimensions]


def layout_of(load: Expr, rows: Axes, columns: Axes, aligned: bool = False) -> Layout | None:
    """How `load` indexes its tensor, if TMA can do that. `aligned` vouches for the strides."""
    if not isinstance(load, ir.TensorLoad) or ex.item_bytes(load.source.dtype) != ITEM:
        return None
    row, column = Var("row", "int64"), Var("column", "int64")
    shape = [ex.i64(extent) for extent in load.source.shape]
    strides = [
        ex.simplify(math.prod(shape[d + 1 :], start=ex.i64(ITEM))) for d in range(len(shape))
    ]
    dimensions = [
        _Dimension(*parts)
        for parts in zip(shape, strides, load.indices, strict=True)
        if ex.static(parts[0]) != 1 or ex.used(parts[2], rows.extents)
    ]
    for axes, merged in ((rows, row), (columns, column)):
        if not axes.extents and merged is row and shape:  # a single row has no loop
            line = ex.simplify(shape[-1] * ITEM)
            dimensions.insert(len(dimensions) - 1, _Dimension(ex.i64(1), line, row))
        elif not _merge(dimensions, axes, merged):
            return None
    innermost, *outer = dimensions = dimensions[::-1]
    addressable = (
        len(dimensions) <= _MAX_RANK
        and innermost.coordinate.same_as(column)
        and load.source.data_alignment % 16 == 0
        and (aligned or all(ex.static(ex.simplify(d.stride % 16)) == 0 for d in outer))
        and not ex.loads([d.coordinate for d in outer])
    )
    return Layout(load.source, dimensions, row, column) if addressable else None


def strided_layout(
    tensor: Buffer, start: Expr, stride: Expr, rows: Expr, columns: Expr
) -> Layout | None:
    """For matrices anywhere in `tensor`: one starts at element `start`, a multiple of 8.

    The outermost dimension steps by 16 bytes, so that its coordinate can point at any of them.
    """
    row, column, step = Var("row", "int64"), Var("column", "int64"), 16 // ITEM
    places = ex.simplify(math.prod(map(ex.i64, tensor.shape)) // step)
    dimensions = [
        _Dimension(columns, ex.i64(ITEM), column),
        _Dimension(rows, stride * ITEM, row),
        _Dimension(places, ex.i64(step * ITEM), ex.simplify(start // step)),
    ]
    return Layout(tensor, dimensions, row, column) if (ex.static(places) or 0) < 2**31 else None


def layout_in_items(load: ir.TensorLoad, rows: Axes) -> Layout | None:
    """For a tensor of any type whose last axis runs along the columns, two bytes to a column."""
    *outer, length = load.source.shape
    items = length * ex.item_bytes(load.source.dtype) // ITEM
    view, item = buffer("items", [*outer, items], "uint16"), Var("item", "int64")
    layout = layout_of(view[(*list(load.indices)[:-1], item)], rows, Axes({item: view.shape[-1]}))
    return layout and dataclasses.replace(layout, tensor=load.source)


def _merge(dimensions: list[_Dimension], axes: Axes, merged: Var) -> bool:
    """Makes one dimension of those that `axes` index, if they are adjacent and in order."""
    places = [at for at, d in enumerate(dimensions) if ex.used(d.coordinate, axes.extents)]
    if not places or len(places) != len(axes.extents):
        return False
    span = slice(places[0], places[0] + len(places))
    for depth, (d, (axis, extent)) in enumerate(
        zip(dimensions[span], axes.extents.items(), strict=True)
    ):
        if not d.coordinate.same_as(axis) or (depth and not ex.same(d.extent, extent)):
            return False
    dimensions[span] = [_Dimension(axes.size, dimensions[span][-1].stride, merged)]
    return True


class TensorMap:
    """Moves boxes of `rows` rows, one swizzled panel wide. One lane of a warp does each call."""

    def __init__(
        self,
        cta: Cta,
        layout: Layout | None,
        rows: Value,
        panel_columns: int,
        exists: Expr | bool = True,
    ) -> None:
        """An empty tensor can have no map, so `exists` says on the host whether to make it."""
        assert layout is not None, "the model admitted a tensor that TMA cannot address"
        self.layout = layout
        storage = T.tvm_stack_alloca("tensormap", 1)
        handle, dimensions = Var("tensor_map", storage.ty), layout.dimensions
        box = [
            {layout.row: rows, layout.column: panel_columns}.get(d.coordinate, 1)
            for d in dimensions
        ]
        shape, strides = [d.extent for d in dimensions], [d.stride for d in dimensions[1:]]
        swizzle = _SWIZZLE_MODE[panel_columns * ITEM]
        with code.recording() as encoding, code.on_host_if(exists):
            encode_tensor_map(handle, layout.tensor, swizzle, shape, strides, box)
        cta.host += [tirx.Bind(handle, storage), *encoding]
        self.address = tirx.address_of(handle)
        self.copy = f"cp.async.bulk.tensor.{len(dimensions)}d"

    def prefetch_descriptor(self) -> None:
        code.ptx("prefetch.tensormap", self.address)

    def load(
        self,
        tile: SharedTile,
        row: Value,
        column: Value,
        others: Mapping[Var, Expr],
        barrier: Expr,
        peers: Value | None = None,
    ) -> None:
        """`peers` is a mask of the cluster's CTAs that all receive the tile."""
        name = f"{self.copy}.shared::cluster.global.mbarrier::complete_tx::bytes"
        multicast = [] if peers is None else [ex.cast("uint16", peers)]
        for panel in range(tile.panels):
            at = self.layout.coordinates(row, column + panel * tile.panel_columns, others)
            target = ex.u32(tile.base + panel * tile.panel_bytes)
            suffix = ".multicast::cluster" * len(multicast)
            code.ptx(name + suffix, target, self.address, *at, ex.u32(barrier), *multicast)

    def prefetch(
        self, tile: SharedTile, row: Value, column: Value, others: Mapping[Var, Expr]
    ) -> None:
        """Moves what `load` would into L2. Unlike a load, it is safe before the data is final."""
        name = f"cp.async.bulk.prefetch.tensor.{len(self.layout.dimensions)}d.L2.global"
        for panel in range(tile.panels):
            at = self.layout.coordinates(row, column + panel * tile.panel_columns, others)
            code.ptx(name, self.address, *at)

    def store(
        self, tile: SharedTile, row: Value, column: Value, others: Mapping[Var, Expr]
    ) -> None:
        at = self.layout.coordinates(row, column, others)
        code.ptx(f"{self.copy}.global.shared::cta.bulk_group", self.address, *at, ex.u32(tile.base))


class Boxes:
    """Moves tiles whose columns run along a tensor's last axis, given the element at a corner."""

    def __init__(
        self, cta: Cta, tensor: Buffer, row_axis: int, tile: SharedTile, exists: Expr | bool
    ) -> None:
        self._axes, self._row_axis = [Var("axis", "int64") for _ in tensor.shape], row_axis
        rows, columns = (Axes({self._axes[d]: tensor.shape[d]}) for d in (row_axis, -1))
        layout = layout_of(tensor[tuple(self._axes)], rows, columns, aligned=True)
        self._map = TensorMap(cta, layout, tile.rows, tile.panel_columns, exists)

    def load(self, tile: SharedTile, corner: ir.TensorLoad, barrier: Expr) -> None:
        self._map.load(tile, *self._place(corner), barrier)

    def store(self, tile: SharedTile, corner: ir.TensorLoad) -> None:
        self._map.store(tile, *self._place(corner))

    def _place(self, corner: ir.TensorLoad) -> tuple[Expr, Expr, dict[Var, Expr]]:
        indices = list(corner.indices)
        return indices[self._row_axis], indices[-1], dict(zip(self._axes, indices, strict=True))


class StripStores:
    """Stores an epilogue's strips, with a map for each shape that occurs."""

    def __init__(self, cta: Cta, layout: Layout | None) -> None:
        self._cta, self._layout = cta, layout
        self._maps: dict[tuple[int, int], TensorMap] = {}

    @contextmanager
    def prefetched(self, by_this_warp: Expr) -> Iterator[None]:
        """Fetches the maps of the stores inside beforehand, or a kernel's end would wait for it."""
        with code.recording() as body:
            yield
        with code.when(bool(self._maps) and by_this_warp), one_lane():
            for tensor_map in self._maps.values():
                tensor_map.prefetch_descriptor()
        for statement in body:
            code.emit(statement)

    def store(
        self, strip: SharedTile, row: Value, column: Value, others: Mapping[Var, Expr]
    ) -> None:
        if (shape := (strip.rows, strip.columns)) not in self._maps:
            self._maps[shape] = TensorMap(self._cta, self._layout, *shape)
        self._maps[shape].store(strip, row, column, others)
