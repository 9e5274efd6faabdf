"""The tile scheduler: how many CTAs there are, and which tiles each takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch, shuffles
from tirsched.tir_kernels._integers import ceil_div


def fewest_workers(tiles: Value, slots: int) -> Expr:
    """As few as need no more waves than `slots` would: the rest only contend for L2 and power."""
    # Never 0, since TVM computes this on the host before it checks that there is any work.
    waves = tirx.max(ceil_div(ex.i64(tiles), slots), 1)
    return ex.simplify(ceil_div(ex.i64(tiles), waves))


def banded(index: Expr, row_tiles: Value, column_tiles: Value, band: int) -> tuple[Expr, Expr]:
    """The `index`-th `(row tile, column tile)`.

    Tiles go down a band of rows before they go across, so that those in flight share operands in
    L2. Every other band runs backwards, starting on the columns that are still there.
    """
    number, within = code.divide(index, band * column_tiles)
    column, row = code.divide(within, tirx.min(ex.i32(row_tiles) - number * band, band))
    return number * band + row, code.select(
        number % 2 == 0, column, ex.i32(column_tiles) - 1 - column
    )


def owner_of(index: Expr, count: Expr, first_of: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
    """Which of `count` packed sequences has tile `index`, and how far that is from its first.

    `first_of` must only grow. The distance is negative before the first sequence's tiles.
    """
    low, high = code.variable("low", 0), code.variable("high", ex.i32(count))
    with code.repeat_while(high - low > 1):
        middle = code.variable("middle", low + (high - low) // 2)
        reached = code.variable("reached", first_of(middle) <= index)
        code.assign(low, code.select(reached, middle, low))
        code.assign(high, code.select(reached, high, middle))
    return low, code.variable("within", index - first_of(low))


@dataclass(frozen=True)
class Tile:
    b: Expr
    row: Expr
    column: Expr
    row_end: Expr  # of its matrix, or its group
    has_terms: Expr | bool = True  # false past the last group, where the output is zero


@dataclass(frozen=True)
class Tiling:
    """A batch of matrices, cut into tiles."""

    batch: Expr
    rows: Expr
    columns: Expr
    tile_rows: int
    tile_columns: int
    band: int
    bands_of_columns: bool = field(default=False, kw_only=True)

    @property
    def column_tiles(self) -> Expr:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def most_tiles(self) -> Expr:
        return ex.simplify(self.batch * ceil_div(self.rows, self.tile_rows) * self.column_tiles)

    @property
    def rows_are_whole(self) -> bool:
        return ex.static(self.rows % self.tile_rows) == 0

    @property
    def columns_are_whole(self) -> bool:
        return ex.static(self.columns % self.tile_columns) == 0

    @contextmanager
    def each(self, first: Expr, stride: Value | None) -> Iterator[Tile]:
        """Tiles `first`, `first + stride` and so on; only the first if there is no stride."""
        row_tiles = ceil_div(self.rows, self.tile_rows)
        with _indices(first, stride, ex.i32(self.most_tiles)) as index:
            alone, tiles = ex.static(self.batch) == 1, row_tiles * self.column_tiles
            b, within = (ex.i32(0), index) if alone else code.divide(index, tiles)
            yield self._tile(b, within, row_tiles, 0, ex.i32(self.rows))

    def _tile(self, b: Expr, index: Expr, row_tiles: Value, first_row: Value, end: Expr) -> Tile:
        if self.bands_of_columns:
            column, row = banded(index, self.column_tiles, row_tiles, self.band)
        else:
            row, column = banded(index, row_tiles, self.column_tiles, self.band)
        row = code.variable("tile_row", first_row + row * self.tile_rows)
        return Tile(b, row, code.variable("tile_column", column * self.tile_columns), end)


@dataclass(frozen=True)
class GroupedTiling(Tiling):
    """`rows` shared out among `batch` groups by a tensor of counts that only the GPU sees."""

    counts: Buffer

    @property
    def most_tiles(self) -> Expr:
        """Each group may leave one tile partly empty, and so may the rows that none claims."""
        return ex.simplify((self.rows // self.tile_rows + self.batch + 1) * self.column_tiles)

    @property
    def rows_are_whole(self) -> bool:
        return False

    def fewest_workers(self, launched: Expr, lane: Expr) -> Expr:
        """The tail rule, applied by each warp once it can see the counts."""
        rows, tile_rows = ex.i32(self.rows), self.tile_rows
        least, most = ceil_div(rows, tile_rows), rows // tile_rows + ex.i32(self.batch)
        row_tiles = code.variable("row_tiles", 0)

        def add(tiles: Expr) -> None:
            code.assign(row_tiles, tirx.min(code.variable("more", row_tiles + tiles), most))

        with code.loop(ceil_div(self.batch, WARP), "turn") as turn:
            group = turn * WARP + lane
            count = tirx.if_then_else(group < ex.i32(self.batch), self.counts[group], 0)
            add(ceil_div(code.variable("taken", tirx.min(tirx.max(count, 0), rows)), tile_rows))
        for distance in (1, 2, 4, 8, 16):
            add(shuffles.exchange(row_tiles, distance))
        tiles = code.variable("tiles", tirx.max(row_tiles, least) * ex.i32(self.column_tiles))
        waves = code.divide(tiles + ex.i32(launched) - 1, launched)[0]
        # From one lane, so that the compiler keeps the tile loop in uniform registers.
        return shuffles.from_lane(code.divide(tiles + waves - 1, waves)[0], 0)

    @contextmanager
    def each(self, first: Expr, stride: Value | None) -> Iterator[Tile]:
        groups, rows, across = ex.i32(self.batch), ex.i32(self.rows), ex.i32(self.column_tiles)
        group = code.variable("group", -1)
        row, end, passed, tiles = (code.variable(n, 0) for n in ("row", "end", "passed", "tiles"))
        with _indices(first, stride, ex.i32(self.most_tiles)) as index:
            # Indices only grow, so the search through the groups resumes where it stopped.
            with code.repeat_while(tirx.all(group <= groups, index >= passed + tiles * across)):
                code.assign(group, group + 1)
                code.assign(passed, passed + tiles * across)
                code.assign(row, end)
                count = tirx.if_then_else(group < groups, self.counts[group], rows)
                taken = code.variable("taken", tirx.min(tirx.max(count, 0), rows - row))
                code.assign(end, row + taken)  # in one expression, TVM would add first and overflow
                code.assign(tiles, ceil_div(end - row, self.tile_rows))
            with code.when(group <= groups):
                tile = self._tile(tirx.min(group, groups - 1), index - passed, tiles, row, end)
                yield Tile(tile.b, tile.row, tile.column, end, group < groups)


@dataclass(frozen=True)
class TileQueue:
    """Hands tiles of unequal length, longest first, to whichever of `workers` CTAs is free.

    The first two rounds are dealt out, there and back, so a short queue needs no `counter`.
    """

    tiles: Expr
    workers: int
    counter: ir.TensorLoad  # a word in global memory

    @property
    def needs_counter(self) -> Expr:
        return ex.simplify(self.tiles > 2 * self.workers)

    def emit_reset(self, gpu: Gpu) -> None:
        with (
            code.on_host_if(self.needs_counter),
            launch.kernel(gpu, 1, WARP, 0) as cta,
        ):
            cta.await_previous_kernel([])
            code.assign(self.counter, 0.0)

    @contextmanager
    def each(self, cta: Expr, ctas: Expr, lane: Expr) -> Iterator[Expr]:
        """For one whole warp of each CTA."""
        index, tiles = code.variable("tile", cta), ex.i32(self.tiles)
        with code.repeat_while(index < tiles):
            yield index
            following = code.variable(
                "following", code.select(index < ctas, 2 * ctas - 1 - index, tiles)
            )
            with code.when(ex.all_of([index >= ctas, tiles > 2 * self.workers, lane < 1])):
                address = tirx.address_of(self.counter)
                taken = code.computed("atom.global.add.s32", "int32", address, 1)
                code.assign(following, taken + 2 * ctas)
            code.assign(index, shuffles.from_lane(following, 0))


@contextmanager
def _indices(first: Expr, stride: Value | None, end: Expr) -> Iterator[Expr]:
    index = code.variable("tile", first)
    if stride is None:
        yield index
        return
    with code.repeat_while(index < end):
        yield index
        code.assign(index, index + ex.i32(stride))
