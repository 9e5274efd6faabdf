"""Attention on Ampere, and for few queries anywhere: all warps copy blocks in, and multiply them.

Blocks of K and of V pass through one ring of slots in turn.
"""

import math
from functools import partial

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import cluster
from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.key_blocks import BlockIterator, BlockRange
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Mma, Problem
from tirsched.schedules.attention.scheduler import Tile
from tirsched.schedules.attention.scores import Scores
from tirsched.schedules.attention.shares import Shares
from tirsched.schedules.attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules.attention.splits import Splits
from tirsched.schedules.attention.warp_products import Fp8Products, Products
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.tiles import cp_async, epilogue_store, launch, memory, shared, shuffles
from tirsched.schedules.tiles.fragment import BAND, Fragment, across_row, fold
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.schedules.tiles.split_k import reduce_splits

Results = tuple[Fragment, Softmax, list[Expr]]  # with each line's total
_LONGEST_STRIDE = 2**16  # of keys between threads, so that their indices stay within int32


def _slot_bytes(problem: Problem, config: Mma) -> int:
    return (
        shared.tile_bytes(config.keys, max(problem.width, problem.v_width))
        * problem.item_bytes
        // 2
    )


def shared_bytes(problem: Problem, config: Mma) -> int:
    """The warps' partial sums, and then the epilogue's slots, reuse the slots."""
    streaming = shared.tile_bytes(config.rows, problem.width) + config.slots * _slot_bytes(
        problem, config
    )
    partial_sums = config.warp_keys * config.rows * problem.v_width * 4 * (config.warp_keys > 1)
    records = cluster.shared_bytes(config.rows, problem.v_width) * (config.cluster > 1)
    return max(
        streaming, partial_sums, records, config.threads // WARP * 2 * epilogue_store.SLOT_BYTES
    )


def _ragged(dim: int, width: int) -> int | None:
    """A head's columns, unless they fill its tile."""
    return dim if dim < width else None


class Kernel:
    def __init__(
        self,
        problem: Problem,
        config: Mma,
        summary: MaskSummary | None,
        division: Splits | Shares | cluster.Cluster,
    ) -> None:
        self.problem, self.config, self.summary, self.division = problem, config, summary, division
        self.scheduler, self.attention = division.scheduler, division.scheduler.attention

    @property
    def _shared_bytes(self) -> int:
        return shared_bytes(self.problem, self.config)

    def emit(self, gpu: Gpu, ctas_per_sm: int) -> None:
        config, division, size = self.config, self.division, self._shared_bytes
        with launch.kernel(
            gpu, division.ctas, config.threads, size, ctas_per_sm, config.cluster
        ) as cta:
            self.cta, self.arena = cta, cta.shared(size, shared.ALIGNMENT)
            launch.expose(gpu, self.scheduler.plainly_read, cta.index | cta.thread)
            if config.prefetch:
                with (
                    code.when(cta.index < gpu.sms * ctas_per_sm),
                    division.each(cta, True) as guess,
                ):
                    self._prefetch(guess.tile, guess.blocks)
            cta.await_previous_kernel([])
            with division.each(cta) as piece:
                self.tile = piece.tile
                with code.when(self._is_wanted()):
                    results = self._attend(piece.blocks)
                    slots = self.arena + cta.warp * (2 * epilogue_store.SLOT_BYTES)
                    epilogue = Epilogue(self.scheduler, cta, slots, 2, by_tma=False)
                    division.partials.finish(cta, piece, epilogue, *results)
                    cta.sync()  # the next piece overwrites the epilogue's slots
        division.emit_merge(gpu)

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
            for name in attention.keys.names:
                row = attention.keys.row(
                    name, tile.sequence, j, self.scheduler.key_head(tile), kept
                )
                memory.prefetch(row(0), rows * attention.dim * attention.keys.item_bytes)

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

    def _attend(self, block_range: BlockRange) -> Results:
        config, cta, width, dtype = self.config, self.cta, self.problem.width, self.attention.dtype
        v_width, fp8 = self.problem.v_width, self.problem.item_bytes == 1
        rows, keys = config.rows // config.warp_rows, config.keys // config.warp_keys
        row, key = cta.warp % config.warp_rows * rows, self._key_warp * keys
        scores = Fragment.empty(rows // BAND, keys, cta.lane, row, key)
        sums = Fragment.empty(rows // BAND, v_width, cta.lane, row)
        q = SharedTile.at(self.arena, config.rows, width)
        slots = [
            SharedTile.at(self.arena + q.size, config.keys, self._items(n))
            for n in (width, v_width)
        ]
        products = (Fp8Products if fp8 else Products)(dtype, scores, q, *slots)

        cp_async.Pieces(q, cta.thread, cta.threads).gather(
            partial(self.scheduler.query_row, self.tile), _ragged(self.attention.dim, width)
        )
        blocks = self._start_copies(block_range, slots)
        sums.fill(0.0)
        softmax = Softmax.start(self.scheduler.variant.score, len(sums.lines))
        modified = Scores(
            self.scheduler, self.tile, scores, config.keys, self.problem.bias == "tiles"
        )
        with code.repeat_while(blocks.running):
            products.score(self.pipeline.next())
            offset = self.pipeline.next()
            modified.modify(blocks.block)
            offsets = modified.tilt(blocks.block)
            with code.when(blocks.needs_masking):
                modified.hide(blocks.block, self.summary)
            rescale_if_needed(sums, softmax.weigh(scores, offsets))
            products.add_values(sums, offset)
            blocks.advance()
        cp_async.wait(0)
        cta.sync()
        sums, totals = products.in_order(sums), [across_row(total) for total in softmax.totals]
        if config.warp_keys > 1:
            sums, totals = self._across_warps(sums, softmax, totals)
        return sums, softmax, totals

    def _items(self, columns: int) -> int:
        """Shared tiles count 16-bit items."""
        return columns * self.problem.item_bytes // shared.ITEM

    def _start_copies(self, block_range: BlockRange, slots: list[SharedTile]) -> BlockIterator:
        """`slots` has the first slot, as each of the key source's `names` sees it."""
        cta, classes = self.cta, self.summary.classes_of(self.tile) if self.summary else None
        self.ahead, blocks = (BlockIterator(block_range, classes, cta.lane) for _ in range(2))
        self.pieces = [cp_async.Pieces(slot, cta.thread, cta.threads) for slot in slots]
        self.oldest = self.scheduler.oldest_key(self.tile.sequence)
        size = max(slot.size for slot in slots)
        self.pipeline = cp_async.Pipeline(cta, self.config.slots, size, self._fetch)
        if self.attention.keys.page:
            self._prefetch_table(block_range)
        return blocks

    @property
    def _key_warp(self) -> Expr:
        config = self.config
        return self.cta.warp // config.warp_rows if config.warp_keys > 1 else ex.i32(0)

    def _fetch(self, item: int, offset: Expr) -> None:
        """A block's keys come first, and then its values."""
        attention, sequence, blocks = self.attention, self.tile.sequence, self.ahead
        head, last = self.scheduler.key_head(self.tile), ex.i32(attention.capacity) - 1
        side, starts_late = item % len(self.pieces), self.scheduler.variant.mask.starts_late
        pieces, dim = self.pieces[side], self._items((attention.dim, attention.v_dim)[side])

        def key_row(within: Expr) -> cp_async.Row:
            j = blocks.block * self.config.keys + within
            place = tirx.min(j, last) if attention.keys.page else j
            row = attention.keys.row("kv"[side], sequence, place, head, kept)
            # What lies behind every query's window may hold NaN, like what follows the last key.
            return cp_async.Row(
                ex.all_of([j < sequence.keys, not starts_late or j >= self.oldest]),
                lambda column: row(column * (shared.ITEM // self.problem.item_bytes)),
            )

        with code.when(blocks.running):
            pieces.gather(key_row, _ragged(dim, pieces.tile.columns), offset)
        if side == len(self.pieces) - 1:
            blocks.advance()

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
