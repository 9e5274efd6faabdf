"""The staged pipeline on Ampere: all threads copy 16-byte pieces, in groups that land in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.launch import Cta
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.shared import SharedTile

PIECE = 8  # 16-bit values in 16 bytes


@dataclass(frozen=True)
class GlobalTile:
    """A matrix in global memory, seen from a tile's corner."""

    element: Callable[[Value, Value], Expr]
    rows: Value | None  # how many exist; `None` where the whole tile is known to
    columns: Value | None
    aligned: bool = True  # `element` is a plain load, and pieces are whole and 16-byte aligned

    def transposed(self) -> "GlobalTile":
        return GlobalTile(lambda i, j: self.element(j, i), self.columns, self.rows, self.aligned)

    def has(self, row: Value, column: Value) -> Expr:
        limits = ((row, self.rows), (column, self.columns))
        return ex.all_of(ex.i32(at) < limit for at, limit in limits if limit is not None)


class Row(NamedTuple):
    """A row in global memory, of aligned pieces."""

    exists: Expr
    element: Callable[[Value], Expr]


class Pieces:
    """Deals a tile's pieces to `threads` threads, neighbours taking neighbouring ones."""

    def __init__(self, tile: SharedTile, thread: Expr, threads: int) -> None:
        across = tile.panel_columns // PIECE
        self.tile, self.pass_rows = tile, threads // across
        self.row, self.column = thread // across, thread % across * PIECE
        # A cursor steps by eight rows, so a shorter pass needs one for each place in that cycle.
        firsts = range(0, 8, self.pass_rows)
        self.cursors = {first: tile.cursor(self.row + first, self.column) for first in firsts}

    def each(self, offset: Value = 0) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This thread's `(row, column, address)`, in the tile that lies `offset` bytes further."""
        for row in range(0, self.tile.rows, self.pass_rows):
            cursor = self.cursors[row % 8].moved(offset)
            whole_pass = row + self.pass_rows <= self.tile.rows
            with code.when(whole_pass or self.row + row < self.tile.rows):
                for column in range(0, self.tile.columns, self.tile.panel_columns):
                    yield (
                        self.row + row,
                        self.column + column,
                        cursor.address(row - row % 8, column),
                    )

    def load(self, source: GlobalTile, offset: Value = 0) -> None:
        """Starts filling the tile. What lies outside `source` becomes zero, and is never read."""
        for row, column, address in self.each(offset):
            if source.aligned:
                size = code.select(source.has(row, column), 16, 0)
                start_piece(address, source.element(row, column), size)
            else:
                values = [_element_or_zero(source, row, column + at) for at in range(PIECE)]
                memory.store_shared(address, list(map(halves.join, values[::2], values[1::2])))

    def gather(
        self, locate: Callable[[Expr], Row], columns: Value | None, offset: Value = 0
    ) -> None:
        """`load` for rows that lie anywhere. All are located first, so that lookups overlap.

        `columns` is known only at run time where the tile is one step along longer rows.
        """
        firsts = range(0, self.tile.rows, self.pass_rows)
        rows = [locate(self.row + first) for first in firsts]
        # Past a row's end lies another head, whose CTA may need it only much later.
        end = ex.static(self.tile.columns if columns is None else columns)
        whole_lines = end is None or end % 64 == 0
        for index, (_, column, address) in enumerate(self.each(offset)):
            row = rows[index // self.tile.panels]
            exists = ex.all_of([row.exists, columns is None or column < columns])
            start_piece(address, row.element(column), code.select(exists, 16, 0), whole_lines)

    def store(self, target: GlobalTile, offset: Value = 0) -> None:
        for row, column, address in self.each(offset):
            words = memory.load_shared(address, 4)
            memory.store_global(target.element(row, column), words, target.has(row, column))


class Pipeline:
    """`slots` slots of `size` bytes, all but one of which are being filled.

    `fetch(item, offset)` starts the copies of an item. Items count the calls as they are written,
    so in a loop only their remainder by the calls of one turn has meaning.
    """

    def __init__(
        self,
        cta: Cta,
        slots: int,
        size: int,
        fetch: Callable[[int, Value], None],
        for_wgmma: bool = False,
    ) -> None:
        self._for_wgmma = for_wgmma
        self._cta, self._slots, self._size, self._fetch = cta, slots, size, fetch
        for item in range(slots - 1):
            fetch(item, item * size)
            commit()
        self._items, self._offset = slots - 1, code.variable("offset", (slots - 1) * size)

    def next(self) -> Expr:
        """Waits for the next item, and refills the slot of the one before. Returns its offset."""
        wait(self._slots - 2)
        publish_to_products(self._for_wgmma)
        self._cta.sync()
        self._fetch(self._items, self._offset)
        commit()
        self._items += 1
        code.assign(self._offset, self.following)
        return self._offset

    @property
    def following(self) -> Expr:
        """The offset that `next` will return."""
        wraps = self._offset == (self._slots - 1) * self._size
        return code.select(wraps, 0, self._offset + self._size)


def start_piece(address: Expr, first: Expr, size: Value, whole_lines: bool = True) -> None:
    """Copies `size` bytes, and fills the rest of 16 with zeros.

    With `whole_lines`, L2 fetches all 128 bytes around them.
    """
    name = "cp.async.cg.shared.global" + ".L2::128B" * whole_lines
    code.ptx(name, ex.u32(address), tirx.address_of(first), 16, ex.u32(size))


def _element_or_zero(source: GlobalTile, row: Expr, column: Expr) -> Expr:
    value = source.element(row, column)
    return tirx.if_then_else(source.has(row, column), value, ex.cast(ex.dtype_of(value), 0))


def commit() -> None:
    code.ptx("cp.async.commit_group")


def wait(pending: int) -> None:
    """Until at most `pending` of this thread's groups are under way. Others' need a barrier too."""
    code.ptx("cp.async.wait_group", pending)
