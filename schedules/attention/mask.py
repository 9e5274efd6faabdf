"""A first kernel reads the mask once. It packs it into bits, and finds the empty and full tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch, memory, shuffles
from tirsched.tir_kernels._attention.workspace import WORD
from tirsched.tir_kernels._integers import ceil_div

EMPTY, PARTIAL, FULL = 0.0, 1.0, 2.0
_MOST_WARPS = 8
_SOME_SEEN, _SOME_HIDDEN = 1, 2
_GATHER = 0x01020408  # a word of four 0-or-1 bytes times this has them in bits 24 to 27


@dataclass(frozen=True)
class MaskSummary:
    """In the workspace from `start` on: each mask row's bits, then each tile's class."""

    scheduler: TileScheduler
    keys: int
    start: int

    @property
    def _axes(self) -> str:
        return self.scheduler.attention.axes["mask"]

    @property
    def _blocks(self) -> Expr:
        return ceil_div(self.scheduler.attention.capacity, self.keys)

    @property
    def _head_groups(self) -> int:
        return 1 if self._axes[1] == "1" else self.scheduler.head_groups

    @property
    def _bit_words(self) -> Expr:
        rows = math.prod(list(self.scheduler.attention["mask"].shape)[:3])
        return rows * self._blocks * (self.keys // WORD)

    @property
    def _tiles(self) -> Expr:
        batch = self.scheduler.attention["mask"].shape[0]
        return ex.simplify(batch * self._head_groups * self.scheduler.row_tiles * self._blocks)

    @property
    def end(self) -> Expr:
        return self.start + self._bit_words + self._tiles

    def classes_of(self, tile: Tile) -> Callable[[Expr], Expr]:
        scheduler, b = self.scheduler, tile.sequence.b if self._axes[0] == "b" else 0
        row_tile = ceil_div(tile.row, scheduler.rows)
        stream = ex.i64(b) * self._head_groups + ex.i64(tile.head_group % self._head_groups)
        first = kept(
            self.start + self._bit_words + (stream * scheduler.row_tiles + row_tile) * self._blocks
        )
        return lambda block: scheduler.attention["workspace"][first + ex.i64(block)]

    def words_of(self, b: Expr, query: Expr, head: Expr, block: Expr) -> Callable[[Expr], Expr]:
        """The words of a row's bits, counted from the block's first."""
        attention = self.scheduler.attention
        b, head, query, _ = attention.broadcast_index("mask", b, head, query, 0)
        _, heads, queries, _ = attention["mask"].shape
        row = (b * heads + head) * queries + query
        first = kept(self.start + (row * self._blocks + ex.i64(block)) * (self.keys // WORD))
        return lambda word: attention["workspace"][first + ex.i64(word)]

    def emit(self, gpu: Gpu) -> None:
        """A CTA takes a tile, and a thread 32 keys of a row at a time."""
        scheduler = self.scheduler
        warps = min(ceil_div(scheduler.rows * self.keys // WORD, WARP), _MOST_WARPS)
        with (
            code.on_host_if(ex.simplify(self._tiles > 0)),
            launch.kernel(gpu, self._tiles, warps * WARP, 4 * warps) as cta,
        ):
            cta.await_previous_kernel([scheduler.attention["mask"]])
            rest, block = code.divide(cta.index, self._blocks)
            rest, row_tile = code.divide(rest, scheduler.row_tiles)
            b, head_group = code.divide(rest, self._head_groups)
            sequence = scheduler.attention.sequence(b)
            tile, votes = (
                Tile(sequence, head_group, scheduler.first_row(sequence, row_tile)),
                cta.shared(4 * warps),
            )
            vote = self._pack(tile, block, cta)
            with code.when(cta.lane < 1):
                memory.store_shared(votes + 4 * cta.warp, [vote])
            cta.sync()
            with code.when(cta.thread < 1):
                for warp in range(1, warps):
                    code.assign(vote, vote | memory.load_shared(votes + 4 * warp, 1, "int32")[0])
                kind = code.select(vote == _SOME_SEEN, FULL, PARTIAL)
                code.assign(
                    self.classes_of(tile)(block), code.select(vote == _SOME_HIDDEN, EMPTY, kind)
                )

    def _pack(self, tile: Tile, block: Expr, cta: launch.Cta) -> Expr:
        """Writes the bits. Returns whether this warp's have some seen, and some hidden."""
        scheduler, words, b = self.scheduler, self.keys // WORD, tile.sequence.b
        first, last = (scheduler.nearest(tile, offset)[0] for offset in (0, scheduler.rows - 1))
        heads = scheduler.packed_heads if self._axes[1] == "h" else 1
        items = kept((last - first + 1 if self._axes[2] == "q" else ex.i32(1)) * (heads * words))
        some, every = code.variable("some", 0), code.variable("every", -1)
        item = code.variable("item", cta.thread)
        with code.repeat_while(item < items):
            row, word = item // words, item % words
            query, head = (
                first + row // heads,
                tile.head_group * scheduler.packed_heads + row % heads,
            )
            bits = self._bits(b, query, head, kept(block * self.keys + word * WORD))
            code.assign(
                self.words_of(b, query, head, block)(word), tirx.reinterpret("float32", bits)
            )
            code.assign(some, some | bits)
            code.assign(every, every & bits)
            code.assign(item, item + cta.threads)
        seen, hidden = shuffles.ballot(some != 0), shuffles.ballot(every != -1)
        return kept(
            code.select(seen != 0, _SOME_SEEN, 0) + code.select(hidden != 0, _SOME_HIDDEN, 0)
        )

    def _bits(self, b: Expr, query: Expr, head: Expr, key: Expr) -> Expr:
        attention, bits = self.scheduler.attention, code.variable("bits", 0)
        length = ex.i32(attention.capacity)
        aligned = self._axes[3] == "k" and ex.simplify(length % 16 < 1)
        wide = code.variable("wide", ex.all_of([aligned, key + WORD <= length]))
        with code.when(wide):
            flags = code.registers("flags", WORD // 4, "int32")
            for half in (0, 1):
                first = attention.of_score("mask", b, head, query, key + 16 * half)
                memory.load_global(flags[4 * half : 4 * half + 4], first)
            for at, four in enumerate(flags):
                code.assign(bits, bits | (four * _GATHER >> 24 & 15) << 4 * at)
        with code.otherwise(), code.loop(tirx.min(length - key, WORD), "bit") as bit:
            flag = attention.of_score("mask", b, head, query, key + bit)
            code.assign(bits, bits | ex.i32(flag) << bit)
        return bits
