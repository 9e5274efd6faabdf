"""A first kernel works out a mask that reads tensors, once for all heads that share it.

It packs the mask into bits, and finds the empty and the full tiles.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.places import BATCH, HEAD, KEY, KEYS, QUERY, placed
from tirsched.schedules.attention.key_blocks import EMPTY, FULL, PARTIAL, BlockRange, Judge
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import launch, memory, shuffles
from tirsched.tir_kernels._attention.workspace import WORD
from tirsched.tir_kernels._integers import ceil_div

_MOST_WARPS = 8
_SOME_SEEN, _SOME_HIDDEN = 1, 2
_GATHER = 0x01020408  # a word of four 0-or-1 bytes times this has them in bits 24 to 27
_Seen = Callable[[Expr, Expr, Expr], Expr]  # a condition, at a row and a key
_Words = Iterator[tuple[Expr, Expr, Expr]]  # a row, one of its words, and that word's bits


@dataclass(frozen=True)
class MaskSummary:
    """In the workspace from `start` on: each mask row's bits, then each tile's class."""

    scheduler: TileScheduler
    keys: int
    start: int

    @cached_property
    def _axes(self) -> set[Var]:
        return axes_of(self.scheduler.variant.mask.by_data)

    @property
    def _shape(self) -> list[Expr]:
        """The sequences, heads and queries that have bits of their own."""
        attention = self.scheduler.attention
        sizes = {BATCH: attention.batch, HEAD: attention.heads, QUERY: attention.q_len}
        return [ex.i64(size if axis in self._axes else 1) for axis, size in sizes.items()]

    @property
    def _blocks(self) -> Expr:
        return ceil_div(self.scheduler.attention.capacity, self.keys)

    @property
    def _head_groups(self) -> int:
        return self.scheduler.head_groups if HEAD in self._axes else 1

    @property
    def _bit_words(self) -> Expr:
        batch, heads, queries = self._shape
        return batch * heads * queries * self._blocks * (self.keys // WORD)

    @property
    def _tiles(self) -> Expr:
        batch = self._shape[0]
        return ex.simplify(batch * self._head_groups * self.scheduler.row_tiles * self._blocks)

    @property
    def end(self) -> Expr:
        return self.start + self._bit_words + self._tiles

    def classes_of(self, tile: Tile) -> Judge:
        scheduler, b = self.scheduler, tile.sequence.b if BATCH in self._axes else 0
        row_tile = ceil_div(tile.row, scheduler.rows)
        stream = ex.i64(b) * self._head_groups + ex.i64(tile.head_group % self._head_groups)
        first = kept(
            self.start + self._bit_words + (stream * scheduler.row_tiles + row_tile) * self._blocks
        )
        return lambda block: scheduler.attention["workspace"][first + ex.i64(block)]

    def words_of(self, b: Expr, query: Expr, head: Expr, block: Expr) -> Callable[[Expr], Expr]:
        """The words of a row's bits, counted from the block's first."""
        attention = self.scheduler.attention
        index = {BATCH: b, HEAD: head, QUERY: query}
        b, head, query = (ex.i64(at if axis in self._axes else 0) for axis, at in index.items())
        _, heads, queries = self._shape
        row = (b * heads + head) * queries + query
        first = kept(self.start + (row * self._blocks + ex.i64(block)) * (self.keys // WORD))
        return lambda word: attention["workspace"][first + ex.i64(word)]

    def emit(self, gpu: Gpu) -> None:
        """A CTA takes a tile, and a thread stores 32 keys of a row at a time."""
        scheduler = self.scheduler
        warps = min(ceil_div(scheduler.rows * self.keys // WORD, WARP), _MOST_WARPS)
        with (
            code.on_host_if(ex.simplify(self._tiles > 0)),
            launch.kernel(gpu, self._tiles, warps * WARP, 4 * warps) as cta,
        ):
            cta.await_previous_kernel(scheduler.plainly_read)
            with code.when((cta.index | cta.thread) < 1):  # the tile queue's counter
                code.assign(scheduler.attention["workspace"][0], 0.0)
            rest, block = code.divide(cta.index, self._blocks)
            rest, row_tile = code.divide(rest, scheduler.row_tiles)
            b, head_group = code.divide(rest, self._head_groups)
            sequence = scheduler.attention.sequence(b)
            tile = Tile(sequence, head_group, scheduler.first_row(sequence, row_tile))
            with code.when(self._may_be_visited(tile, block)):
                self._classify(tile, block, cta)

    def _may_be_visited(self, tile: Tile, block: Expr) -> Expr | bool:
        """The mask's limits rule a block out only if they are the same for all who share it."""
        mask = self.scheduler.variant.mask
        if not axes_of([mask.first, mask.end]) <= self._axes | {QUERY}:
            return True
        visited = BlockRange(self.scheduler, tile, self.keys)
        return tirx.all(block >= visited.first, block < visited.end)

    def _classify(self, tile: Tile, block: Expr, cta: launch.Cta) -> None:
        warps = cta.threads // WARP
        votes, vote = cta.shared(4 * warps), self._pack(tile, block, cta)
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
        scheduler = self.scheduler
        first, last = (scheduler.nearest(tile, offset)[0] for offset in (0, scheduler.rows - 1))
        heads = scheduler.packed_heads if HEAD in self._axes else 1
        rows = kept((last - first + 1 if QUERY in self._axes else ex.i32(1)) * heads)

        def place(row: Expr) -> tuple[Expr, Expr]:
            return first + row // heads, tile.head_group * scheduler.packed_heads + row % heads

        def seen(row: Expr, key: Expr, condition: Expr) -> Expr:
            return ex.substitute(placed(condition, tile.sequence, *place(row)), {KEY: ex.i64(key)})

        some, every = code.variable("some", 0), code.variable("every", -1)
        each_word = self._from_flags if self._is_tensor_of_flags else self._by_ballot
        for row, word, bits in each_word(cta, rows, block * self.keys, seen):
            target = self.words_of(tile.sequence.b, *place(row), block)(word)
            code.assign(target, tirx.reinterpret("float32", bits))
            code.assign(some, some | bits)
            code.assign(every, every & bits)
        any_seen, any_hidden = shuffles.ballot(some != 0), shuffles.ballot(every != -1)
        return kept(
            code.select(any_seen != 0, _SOME_SEEN, 0)
            + code.select(any_hidden != 0, _SOME_HIDDEN, 0)
        )

    @property
    def _is_tensor_of_flags(self) -> bool:
        """Whether the mask is a bool tensor whose last axis has exactly the keys."""
        load, capacity = self.scheduler.variant.mask.by_data, self.scheduler.attention.capacity
        if not isinstance(load, ir.TensorLoad) or not load.indices[-1].same_as(KEY):
            return False
        outer, ranges = list(load.indices)[:-1], self.scheduler.variant.ranges
        inside = not ex.used(outer, [KEY]) and not ex.used(
            ranges.doubts(load), [BATCH, HEAD, QUERY]
        )
        return inside and ex.same(ex.i64(load.source.shape[-1]), ex.i64(capacity))

    def _from_flags(self, cta: launch.Cta, rows: Expr, first_key: Expr, seen: _Seen) -> _Words:
        """A thread loads a word's 32 flags at once."""
        flag, words = self.scheduler.variant.mask.by_data, self.keys // WORD
        length, item = ex.i32(self.scheduler.attention.capacity), code.variable("item", cta.thread)
        with code.repeat_while(item < rows * words):
            row, word = item // words, item % words
            key, bits = kept(first_key + word * WORD), code.variable("bits", 0)
            wide = code.variable(
                "wide", ex.all_of([ex.simplify(length % 16 < 1), key + WORD <= length])
            )
            with code.when(wide):
                flags = code.registers("flags", WORD // 4, "int32")
                for half in (0, 1):
                    memory.load_global(
                        flags[4 * half : 4 * half + 4], seen(row, key + 16 * half, flag)
                    )
                for at, four in enumerate(flags):
                    code.assign(bits, bits | (four * _GATHER >> 24 & 15) << 4 * at)
            with code.otherwise(), code.loop(tirx.min(length - key, WORD), "bit") as bit:
                code.assign(bits, bits | ex.i32(seen(row, key + bit, flag)) << bit)
            yield row, word, bits
            code.assign(item, item + cta.threads)

    def _by_ballot(self, cta: launch.Cta, rows: Expr, first_key: Expr, seen: _Seen) -> _Words:
        """A lane has a key, and the warp goes down 32 rows, each of whose words one lane keeps."""
        variant, words = self.scheduler.variant, self.keys // WORD
        condition = variant.ranges.for_gpu(
            tirx.all(self.scheduler.attention.capacity > KEY, variant.mask.by_data)
        )
        item = code.variable("item", cta.warp)
        with code.repeat_while(item < ceil_div(rows, WARP) * words):
            top, word = kept(item // words * WARP), item % words
            key, bits = kept(first_key + word * WORD + cta.lane), code.variable("bits", 0)
            with code.unrolled(WARP if self._axes & {QUERY, HEAD} else 1, "row") as row:
                votes = shuffles.ballot(seen(kept(tirx.min(top + row, rows - 1)), key, condition))
                code.assign(bits, code.select(cta.lane == row, votes, bits))
            with code.when(top + cta.lane < rows):
                yield top + cta.lane, word, bits
            code.assign(item, item + cta.threads // WARP)


def axes_of(root: object) -> set[Var]:
    """What `root` varies along, besides the keys."""
    axes = set(ex.used(root, [BATCH, HEAD, QUERY]))
    return axes | {BATCH} if ex.used(root, [KEYS]) else axes
