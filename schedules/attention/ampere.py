"""Attention on Ampere, and for few queries anywhere: all warps copy blocks in, and multiply them.

Blocks of K and of V pass through one ring of slots in turn.
"""

import math

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.key_blocks import BlockIterator, BlockRange
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Mma, Problem, padded
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.attention.scores import Scores
from tirsched.schedules.attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules.attention.splits import Splits
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import cp_async, epilogue_store, launch, memory, mma, shared, shuffles
from tirsched.schedules.tiles.fragment import BAND, Fragment, across_row, fold
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.schedules.tiles.split_k import reduce_splits

_LONGEST_STRIDE = 2**16  # of keys between threads, so that their indices stay within int32


def _slot_bytes(problem: Problem, config: Mma) -> int:
    return shared.tile_bytes(config.keys, max(problem.width, problem.v_width))


def shared_bytes(problem: Problem, config: Mma) -> int:
    """The warps' partial sums, and then the epilogue's slots, reuse the slots."""
    streaming = shared.tile_bytes(config.rows, problem.width) + config.slots * _slot_bytes(
        problem, config
    )
    partial_sums = config.warp_keys * config.rows * problem.v_width * 4 * (config.warp_keys > 1)
    return max(streaming, partial_sums, config.threads // WARP * 2 * epilogue_store.SLOT_BYTES)


def _ragged(dim: int) -> int | None:
    """A head's columns, unless they fill its tile."""
    return dim if dim < padded(dim) else None


class Kernel:
    def __init__(
        self,
        scheduler: TileScheduler,
        problem: Problem,
        config: Mma,
        summary: MaskSummary | None,
        splits: Splits,
    ) -> None:
        self.scheduler, self.problem, self.config = scheduler, problem, config
        self.attention, self.summary, self.splits = scheduler.attention, summary, splits

    def emit(self, gpu: Gpu, ctas_per_sm: int) -> None:
        scheduler, config, size = (
            self.scheduler,
            self.config,
            shared_bytes(self.problem, self.config),
        )
        parts = self.splits.count
        with launch.kernel(gpu, scheduler.count * parts, config.threads, size, ctas_per_sm) as cta:
            self.cta, self.arena = cta, cta.shared(size, shared.ALIGNMENT)
            launch.expose(gpu, scheduler.plainly_read, cta.index | cta.thread)
            index, part = code.divide(cta.index, parts)
            if config.prefetch:
                with code.when(cta.index < gpu.sms * ctas_per_sm):
                    guess = scheduler.tile(index)
                    self._prefetch(guess, self._block_range(guess, part))
            cta.await_previous_kernel([])
            self.tile = scheduler.tile(index)
            with code.when(ex.all_of([scheduler.exists(self.tile), self._is_wanted()])):
                self._finish(*self._attend(self._block_range(self.tile, part)), part)
        self.splits.emit_merge(gpu)

    def _is_wanted(self) -> Expr | bool:
        """Each warp looks at all of the tile's rows, and so all agree."""
        if (wanted := self.scheduler.variant.wanted) is None:
            return True
        rows = (self.cta.lane + first for first in range(0, self.config.rows, WARP))
        places = (tirx.min(row, self.config.rows - 1) for row in rows)
        return (
            shuffles.ballot(
                tirx.any(*(self.scheduler.at_row(wanted, self.tile, row) for row in places))
            )
            != 0
        )

    def _block_range(self, tile: Tile, part: Expr) -> BlockRange:
        block_range = BlockRange(self.scheduler, tile, self.config.keys)
        if self.splits.possible:
            block_range.keep_part(part, ex.i32(self.splits.count), self.attention.split)
        return block_range

    def _prefetch(self, tile: Tile, block_range: BlockRange) -> None:
        """Moves the first keys and values into L2 while the previous kernel ends.

        The lengths and the table may still change, which would only waste the prefetch.
        """
        attention, config, cta = self.attention, self.config, self.cta
        rows = math.gcd(attention.keys.page, config.keys)
        piece = cta.lane * (config.threads // WARP) + cta.warp  # a warp issues its own in turn
        j = kept(block_range.end * config.keys - (piece + 1) * rows)
        wanted = [
            piece < config.prefetch // rows,
            j >= block_range.first * config.keys,
            j < tile.sequence.keys,
        ]
        with code.when(ex.all_of(wanted)):
            for name in "kv":
                row = attention.keys.row(
                    name, tile.sequence, j, self.scheduler.key_head(tile), kept
                )
                memory.prefetch(row(0), shared.tile_bytes(rows, attention.dim))

    def _prefetch_table(self, block_range: BlockRange) -> None:
        """Into L1, a sector for each thread: every lookup holds up the copies behind it."""
        sequence, keys = self.tile.sequence, self.config.keys
        j = kept(
            block_range.end * keys
            - 1
            - self.cta.thread * min(8 * self.attention.keys.page, _LONGEST_STRIDE)
        )
        with code.when(tirx.all(j >= block_range.first * keys, j < sequence.keys)):
            code.ptx("prefetch.global.L1", tirx.address_of(self.attention.keys.lookup(sequence, j)))

    def _attend(self, block_range: BlockRange) -> tuple[Fragment, Softmax]:
        config, cta, width, dtype = self.config, self.cta, self.problem.width, self.attention.dtype
        v_width = self.problem.v_width
        rows, keys = config.rows // config.warp_rows, config.keys // config.warp_keys
        row, key = cta.warp % config.warp_rows * rows, self._key_warp * keys
        scores = Fragment.empty(rows // BAND, keys, cta.lane, row, key)
        sums = Fragment.empty(rows // BAND, v_width, cta.lane, row)
        q = SharedTile.at(self.arena, config.rows, width)
        slots = [SharedTile.at(self.arena + q.size, config.keys, n) for n in (width, v_width)]
        queries = mma.SliceReader(q, "a", cta.lane, row, rows)
        k = mma.SliceReader(slots[0], "b", cta.lane, key, keys)
        v = mma.SliceReader(slots[1], "b_transposed", cta.lane, 0, v_width, key)

        cp_async.Pieces(q, cta.thread, cta.threads).gather(
            self._query_row, _ragged(self.attention.dim)
        )
        classes = self.summary.classes_of(self.tile) if self.summary else None
        self.ahead, blocks = (BlockIterator(block_range, classes, cta.lane) for _ in range(2))
        self.pieces = [cp_async.Pieces(slot, cta.thread, cta.threads) for slot in slots]
        self.oldest = self.scheduler.oldest_key(self.tile.sequence)
        self.pipeline = cp_async.Pipeline(
            cta, config.slots, _slot_bytes(self.problem, config), self._fetch
        )
        if self.attention.keys.page:
            self._prefetch_table(block_range)
        sums.fill(0.0)
        softmax = Softmax.start(self.scheduler.variant.score, len(sums.lines))
        modified = Scores(
            self.scheduler, self.tile, scores, config.keys, self.problem.bias == "tiles"
        )
        with code.repeat_while(blocks.running):
            offset = self.pipeline.next()
            scores.fill(0.0)
            for step in range(width // 16):
                mma.multiply(dtype, scores, queries.read(step), k.read(step, offset))
            offset = self.pipeline.next()
            modified.modify(blocks.block)
            offsets = modified.tilt(blocks.block)
            with code.when(blocks.needs_masking):
                modified.hide(blocks.block, self.summary)
            rescale_if_needed(sums, softmax.weigh(scores, offsets))
            for step, weights in enumerate(zip(*scores.as_operand(dtype), strict=True)):
                mma.multiply(dtype, sums, list(weights), v.read(step, offset))
            blocks.advance()
        cp_async.wait(0)
        cta.sync()
        return sums, softmax

    @property
    def _key_warp(self) -> Expr:
        config = self.config
        return self.cta.warp // config.warp_rows if config.warp_keys > 1 else ex.i32(0)

    def _query_row(self, offset: Expr) -> cp_async.Row:
        tile, row = self.tile, kept(self.tile.row + offset)
        place = self.scheduler.place(tile, row)
        return cp_async.Row(
            self.scheduler.has(tile, row),
            lambda d: self.attention.of_query("q", tile.sequence, *place, d),
        )

    def _fetch(self, item: int, offset: Expr) -> None:
        """Even items are keys, and odd ones their values."""
        attention, sequence, blocks = self.attention, self.tile.sequence, self.ahead
        head, last = self.scheduler.key_head(self.tile), ex.i32(attention.capacity) - 1
        starts_late, dim = (
            self.scheduler.variant.mask.starts_late,
            (attention.dim, attention.v_dim)[item % 2],
        )

        def key_row(within: Expr) -> cp_async.Row:
            j = blocks.block * self.config.keys + within
            place = tirx.min(j, last) if attention.keys.page else j
            row = attention.keys.row("kv"[item % 2], sequence, place, head, kept)
            # What lies behind every query's window may hold NaN, like what follows the last key.
            return cp_async.Row(
                ex.all_of([j < sequence.keys, not starts_late or j >= self.oldest]), row
            )

        with code.when(blocks.running):
            self.pieces[item % 2].gather(key_row, _ragged(dim), offset)
        if item % 2:
            blocks.advance()

    def _finish(self, sums: Fragment, softmax: Softmax, part: Expr) -> None:
        cta, splits = self.cta, self.splits
        totals = [across_row(total) for total in softmax.totals]
        if self.config.warp_keys > 1:
            sums, totals = self._across_warps(sums, softmax, totals)
        with code.when(splits.merged):
            splits.store(self.tile, part, sums, softmax, totals)
        with code.when(~splits.merged):
            slots = self.arena + cta.warp * (2 * epilogue_store.SLOT_BYTES)
            Epilogue(self.scheduler, cta, slots, 2, by_tma=False).store(
                self.tile, sums, softmax, totals
            )

    def _across_warps(
        self, sums: Fragment, softmax: Softmax, totals: list[Expr]
    ) -> tuple[Fragment, list[Expr]]:
        """The warps agree on each row's reference, and each then totals some of the columns."""
        cta, config, warps = self.cta, self.config, range(self.config.warp_keys)
        places = [self.arena + line.row * (8 * len(warps)) for line in sums.lines]
        for place, *pair in zip(places, softmax.references, totals, strict=True):
            with code.when(sums.leads_rows):
                memory.store_shared(place + self._key_warp * 8, pair)
        cta.sync()
        factors, totals = [], []
        for line, place in enumerate(places):
            pairs = [memory.load_shared(place + 8 * warp, 2, "float32") for warp in warps]
            largest = fold([reference for reference, _ in pairs], tirx.max, 1)
            totals.append(fold([t * softmax.factor(r, largest) for r, t in pairs], tirx.Add, 1))
            factors.append(softmax.move(line, largest))
        sums.scale_rows(factors)
        cta.sync()
        threads = config.warp_rows * WARP
        parts = len(warps), self._key_warp, cta.thread % threads, threads
        sums = reduce_splits(sums, *parts, self.arena, cta.sync, across_cluster=False)
        cta.sync()
        return sums, totals
