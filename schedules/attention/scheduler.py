"""The tile scheduler: it cuts the queries into tiles, and orders them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.analysis.attention.places import HEAD, QUERY, of_sequence, placed
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value, kept
from tirsched.schedules.core.intervals import Interval, interval
from tirsched.schedules.tiles import cp_async
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.scheduler import owner_of
from tirsched.tir_kernels._attention.keys import Sequence
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._indexing import as_divisor
from tirsched.tir_kernels._integers import ceil_div, round_up

_SECTION_BYTES = 24 << 20  # of keys and values that are in use at once, and should stay in L2
_EVEN_SECTION = 32  # streams; short ones' row tiles then run together, and fetch their keys once


@dataclass(frozen=True)
class Tile:
    sequence: Sequence
    head_group: Expr  # the head, or the key head where a group shares tiles
    row: Expr  # may be negative


@dataclass(frozen=True)
class TileScheduler:
    attention: Operands
    variant: Variant
    rows: int
    packed_heads: (
        int  # heads that share a tile: its rows run over them first, then over the queries
    )

    @property
    def plainly_read(self) -> list[Buffer]:
        """Every list of lengths, offsets or pages, and what else is read by elements."""
        tensors = self.attention.tensors
        lists = [
            one for name, one in tensors.items() if str(one.dtype) == "int32" or name == "workspace"
        ]
        return list(dict.fromkeys([*lists, *self.variant.tensors]))

    @property
    def head_groups(self) -> int:
        return self.attention.heads // self.packed_heads

    @property
    def row_tiles(self) -> Expr:
        """Of a sequence; of all together if they are packed, where each may leave one ragged."""
        attention = self.attention
        if attention.packed:
            return attention.tokens * self.packed_heads // self.rows + attention.batch
        return ceil_div(attention.q_len * self.packed_heads, self.rows)

    @property
    def streams(self) -> Expr:
        """How many pairs of a sequence and a head group there are. Each reads its own keys."""
        return ex.i64(self.head_groups) * (1 if self.attention.packed else self.attention.batch)

    @property
    def count(self) -> Expr:
        return ex.simplify(self.streams * self.row_tiles)

    def first_row(self, sequence: Sequence, index: Value) -> Expr:
        """A causal sequence's ragged tile is its first, which has the fewest keys to waste."""
        rows = sequence.queries * self.packed_heads
        spare = round_up(rows, self.rows) - round_up(rows, BAND) if self.variant.mask.causal else 0
        return kept(ex.simplify(ex.i32(index * self.rows - spare)))

    def tile(self, index: Expr) -> Tile:
        """Sections of a few heads follow one another; in each, the longest tiles come first."""
        attention, streams, row_tiles = self.attention, ex.i32(self.streams), ex.i32(self.row_tiles)
        key_bytes = as_divisor(attention.capacity * (2 * (attention.dim + attention.v_dim)))
        fitting = tirx.max(ex.i64(_SECTION_BYTES) // key_bytes, 1) * (
            attention.group // self.packed_heads
        )
        # Large sections serve only to start the longest tiles first.
        if not self.variant.mask.causal and ex.static(ex.simplify(row_tiles)) != 1:
            fitting = tirx.min(fitting, _EVEN_SECTION)
        fitting = _dividing(fitting, self.streams)
        sections = code.divide(streams + ex.i32(fitting) - 1, fitting)[0]
        size = code.divide(streams + sections - 1, sections)[0]
        section, within = code.divide(index, size * row_tiles)
        rank, stream = code.divide(within, tirx.min(streams - section * size, size))
        b, head_group = code.divide(section * size + stream, self.head_groups)
        row_tile = row_tiles - 1 - rank
        if attention.packed:
            b, row_tile = self._packed_place(kept(row_tile))
        sequence = attention.sequence(b, kept)
        return Tile(sequence, head_group, self.first_row(sequence, row_tile))

    def numbered(self, index: Expr) -> tuple[Sequence, Expr]:
        """The sequence of a head group's `index`-th row tile, and the tile's number within it."""
        packed = self.attention.packed
        b, row_tile = self._packed_place(index) if packed else code.divide(index, self.row_tiles)
        return self.attention.sequence(b, kept), row_tile

    def _packed_place(self, row_tile: Expr) -> tuple[Expr, Expr]:
        """Sequence `b` numbers its tiles from `first row // rows + b`, which only grows."""
        attention = self.attention
        return owner_of(
            row_tile,
            attention.batch,
            lambda b: attention.sequence(b).first_query * self.packed_heads // self.rows + b,
        )

    def exists(self, tile: Tile) -> Expr | bool:
        """Packed sequences get a few tiles more than they need."""
        return not self.attention.packed or self.has(
            tile, tirx.max(tile.row, tirx.min(tile.row + self.rows - 1, 0))
        )

    def has(self, tile: Tile, row: Expr) -> Expr:
        return tirx.all(row >= 0, row < tile.sequence.queries * self.packed_heads)

    def key_head(self, tile: Tile) -> Expr:
        return tile.head_group // (self.attention.group // self.packed_heads)

    def place(self, tile: Tile, row: Expr) -> tuple[Expr, Expr]:
        """A row's `(query, head)`."""
        return (
            row // self.packed_heads,
            tile.head_group * self.packed_heads + row % self.packed_heads,
        )

    def query_row(self, tile: Tile, offset: Expr) -> cp_async.Row:
        row = kept(tile.row + offset)
        element = partial(self.attention.of_query, "q", tile.sequence, *self.place(tile, row))
        return cp_async.Row(self.has(tile, row), element)

    def nearest(self, tile: Tile, offset: Value) -> tuple[Expr, Expr]:
        """The place of the real row nearest to the tile's `offset`-th."""
        last = tile.sequence.queries * self.packed_heads - 1
        return self.place(tile, kept(tirx.max(tirx.min(tile.row + offset, last), 0)))

    def span(self, tile: Tile) -> dict[tirx.Var, Interval]:
        """The tile's queries and heads."""
        top, bottom = (self.nearest(tile, offset)[0] for offset in (0, self.rows - 1))
        head = tile.head_group * self.packed_heads
        ends = {QUERY: (top, bottom), HEAD: (head, head + (self.packed_heads - 1))}
        return {variable: Interval(*map(ex.i64, pair)) for variable, pair in ends.items()}

    def extremes(
        self, expr: Expr, sequence: Sequence, spans: Mapping[tirx.Var, Interval]
    ) -> Interval:
        """Of a part of the mask."""
        found = interval(
            ex.substitute(self.variant.ranges.for_gpu(expr), of_sequence(sequence)), spans, kept
        )
        assert found is not None, "the analysis admitted a limit that has no interval"
        return found

    def oldest_key(self, sequence: Sequence) -> Expr:
        """The first that any query sees. What lies before it may hold NaN."""
        ends = {QUERY: sequence.queries - 1, HEAD: self.attention.heads - 1}
        spans = {variable: Interval(ex.i64(0), ex.i64(last)) for variable, last in ends.items()}
        return self.extremes(self.variant.mask.first, sequence, spans).low

    def at_row(self, expr: Expr, tile: Tile, offset: Value) -> Expr:
        """One of the variant's expressions, for the real row nearest to the tile's `offset`-th."""
        return placed(self.variant.ranges.for_gpu(expr), tile.sequence, *self.nearest(tile, offset))


def _dividing(fitting: Expr, streams: Expr) -> Expr:
    """A short last section would leave most SMs waiting for its longest tiles."""
    most, count = ex.static(ex.simplify(fitting)), ex.static(ex.simplify(streams))
    if not most or not count:
        return fitting
    size = ceil_div(count, ceil_div(count, most))
    if not 0 < 2 * (count % size) < size:
        return fitting
    return next((ex.i64(n) for n in range(most, most // 2, -1) if count % n == 0), fitting)
