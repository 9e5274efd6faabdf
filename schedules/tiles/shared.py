"""Swizzled shared-memory tiles of 16-bit values, in the layout that TMA and wgmma expect."""

import dataclasses
import math
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import i32, static, u32
from tirsched.schedules.tiles import memory

ITEM = 2
ALIGNMENT = 1024  # the swizzle pattern repeats after eight rows of 128 bytes


def tile_bytes(rows: int, columns: int) -> int:
    return rows * columns * ITEM


@dataclass(frozen=True)
class SharedTile:
    """Panels of columns, each `swizzle` bytes wide and stored row after row.

    A row's 16-byte pieces are permuted by bits of its address, so that the same piece of eight
    rows falls in eight different bank groups.
    """

    base: Expr
    rows: int
    columns: int
    swizzle: int
    panel_bytes: int

    @staticmethod
    def at(base: Expr, rows: int, columns: int) -> "SharedTile":
        swizzle = math.gcd(columns * ITEM, 128)
        return SharedTile(base, rows, columns, swizzle, rows * swizzle)

    @property
    def panel_columns(self) -> int:
        return self.swizzle // ITEM

    @property
    def panels(self) -> int:
        return self.columns // self.panel_columns

    @property
    def size(self) -> int:
        return tile_bytes(self.rows, self.columns)

    def moved(self, offset: Value) -> "SharedTile":
        return dataclasses.replace(self, base=self.base + offset)

    def row_range(self, first: Value, rows: int) -> "SharedTile":
        """`first` must be a multiple of 8."""
        return dataclasses.replace(self.moved(first * self.swizzle), rows=rows)

    def column_range(self, first: int, columns: int) -> "SharedTile":
        """Whole panels."""
        moved = self.moved(first // self.panel_columns * self.panel_bytes)
        return dataclasses.replace(moved, columns=columns)

    def cursor(self, row: Value, column: Value) -> "Cursor":
        row, byte = i32(row), i32(column) * ITEM
        permutation = row * self.swizzle // 128 % (self.swizzle // 16) * 16
        offset = byte // self.swizzle * self.panel_bytes + row * self.swizzle
        return Cursor(self, code.variable("cursor", offset + (byte % self.swizzle ^ permutation)))


def clear_rows(tile: SharedTile, first: Value, end: Value, thread: Expr, threads: int) -> None:
    """Zeroes the rows from `first` up to `end`. The swizzle keeps a row's pieces together."""
    byte = code.variable("byte", first * tile.swizzle + thread * 16)
    with code.repeat_while(byte < end * tile.swizzle):
        for panel in range(tile.panels):
            memory.store_shared(tile.base + byte + panel * tile.panel_bytes, [u32(0)] * 4)
        code.assign(byte, byte + threads * 16)


@dataclass(frozen=True)
class Cursor:
    """A thread's place in a tile, from which constant steps cost at most one XOR."""

    tile: SharedTile
    offset: Expr

    def address(self, rows: Value = 0, columns: Value = 0) -> Expr:
        """`rows` must be a multiple of 8, and `columns` share no bit with the cursor's column."""
        assert not static(rows % 8)
        panel, byte = columns * ITEM // self.tile.swizzle, columns * ITEM % self.tile.swizzle
        offset = self.offset if static(byte) == 0 else self.offset ^ byte
        return self.tile.base + offset + (panel * self.tile.panel_bytes + rows * self.tile.swizzle)

    def moved(self, offset: Value) -> "Cursor":
        return Cursor(self.tile.moved(offset), self.offset)
