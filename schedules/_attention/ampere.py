"""Attention on Ampere, and for few queries anywhere: all warps copy blocks in, and multiply them.

Blocks of K and of V pass through one ring of slots in turn.
"""

import math

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._attention.feed import plainly_read
from tirsched.schedules._attention.mask import MaskSummary
from tirsched.schedules._attention.output import Output
from tirsched.schedules._attention.problem import Mma, Problem
from tirsched.schedules._attention.scores import Scores
from tirsched.schedules._attention.softmax import Softmax, rescale, rescale_if_needed
from tirsched.schedules._attention.splits import Splits
from tirsched.schedules._attention.walk import Span, Walk
from tirsched.schedules._attention.work import Tile, Work
from tirsched.schedules._hardware import WARP, Gpu
from tirsched.schedules._tiles import code, copy, launch, memory, mma, outlet, shared
from tirsched.schedules._tiles.code import kept
from tirsched.schedules._tiles.fragment import BAND, Fragment, across_row, fold
from tirsched.schedules._tiles.shared import SharedTile
from tirsched.schedules._tiles.split_sum import sum_parts

_LONGEST_STRIDE = 2**16  # of keys between threads, so that their indices stay within int32


def shared_bytes(problem: Problem, config: Mma) -> int:
    """The warps' partial sums, and then the outlets, reuse the slots."""
    streaming = shared.tile_bytes(config.rows + config.slots * config.keys, problem.width)
    partial_sums = config.warp_keys * config.rows * problem.width * 4 * (config.warp_keys > 1)
    return max(streaming, partial_sums, config.threads // WARP * 2 * outlet.SLOT_BYTES)


class Kernel:
    def __init__(
        self, work: Work, problem: Problem, config: Mma, summary: MaskSummary | None, splits: Splits
    ) -> None:
        self.work, self.problem, self.config = work, problem, config
        self.attention, self.summary, self.splits = work.attention, summary, splits

    def emit(self, gpu: Gpu, ctas_per_sm: int) -> None:
        work, config, size = self.work, self.config, shared_bytes(self.problem, self.config)
        parts = self.splits.count
        with launch.kernel(gpu, work.count * parts, config.threads, size, ctas_per_sm) as cta:
            self.cta, self.arena = cta, cta.shared(size, shared.ALIGNMENT)
            launch.expose(gpu, plainly_read(self.attention), cta.index | cta.thread)
            index, part = code.divide(cta.index, parts)
            if config.prefetch:
                with code.when(cta.index < gpu.sms * ctas_per_sm):
                    guess = work.tile(index)
                    self._prefetch(guess, self._span(guess, part))
            cta.await_previous_kernel([])
            self.tile = work.tile(index)
            with code.when(work.exists(self.tile)):
                self._finish(*self._attend(self._span(self.tile, part)), part)
        self.splits.emit_merge(gpu)

    def _span(self, tile: Tile, part: Expr) -> Span:
        span = Span(self.work, tile, self.config.keys)
        if self.splits.possible:
            span.keep_part(part, ex.i32(self.splits.count), self.attention.split)
        return span

    def _prefetch(self, tile: Tile, span: Span) -> None:
        """Moves the first keys and values into L2 while the previous kernel ends.

        The lengths and the table may still change, which would only waste the prefetch.
        """
        attention, config, cta = self.attention, self.config, self.cta
        rows = math.gcd(attention.page, config.keys)
        piece = cta.lane * (config.threads // WARP) + cta.warp  # a warp issues its own in turn
        j = kept(span.end * config.keys - (piece + 1) * rows)
        wanted = [
            piece < config.prefetch // rows,
            j >= span.first * config.keys,
            j < tile.sequence.keys,
        ]
        with code.when(ex.all_of(wanted)):
            for name in "kv":
                row = attention.key_row(name, tile.sequence, j, self.work.key_head(tile), kept)
                memory.prefetch(row(0), shared.tile_bytes(rows, attention.dim))

    def _prefetch_table(self, span: Span) -> None:
        """Into L1, a sector for each thread: every lookup holds up the copies behind it."""
        sequence, keys = self.tile.sequence, self.config.keys
        j = kept(
            span.end * keys - 1 - self.cta.thread * min(8 * self.attention.page, _LONGEST_STRIDE)
        )
        with code.when(tirx.all(j >= span.first * keys, j < sequence.keys)):
            code.ptx("prefetch.global.L1", tirx.address_of(self.attention.page_id(sequence, j)))

    def _attend(self, span: Span) -> tuple[Fragment, Softmax]:
        config, cta, width, dtype = self.config, self.cta, self.problem.width, self.attention.dtype
        rows, keys = config.rows // config.warp_rows, config.keys // config.warp_keys
        row, key = cta.warp % config.warp_rows * rows, self._key_warp * keys
        scores = Fragment.empty(rows // BAND, keys, cta.lane, row, key)
        sums = Fragment.empty(rows // BAND, width, cta.lane, row)
        q = SharedTile.at(self.arena, config.rows, width)
        self.slot = SharedTile.at(self.arena + q.size, config.keys, width)
        queries = mma.SliceReader(q, "a", cta.lane, row, rows)
        k = mma.SliceReader(self.slot, "b", cta.lane, key, keys)
        v = mma.SliceReader(self.slot, "b_transposed", cta.lane, 0, width, key)

        copy.Pieces(q, cta.thread, cta.threads).gather(self._query_row, self._columns)
        self.ahead, walk = (Walk(span, self.tile, self.summary, cta.lane) for _ in range(2))
        self.pieces = copy.Pieces(self.slot, cta.thread, cta.threads)
        self.ring = copy.Ring(cta, config.slots, self.slot.size, self._fetch)
        if self.attention.page:
            self._prefetch_table(span)
        sums.fill(0.0)
        softmax = Softmax.start(self.attention, len(sums.lines))
        with code.repeat_while(walk.running):
            offset = self.ring.next()
            scores.fill(0.0)
            for step in range(width // 16):
                mma.multiply(dtype, scores, queries.read(step), k.read(step, offset))
            offset = self.ring.next()
            self._adjust(Scores(self.work, self.tile, scores, walk.block, config.keys), walk)
            rescale_if_needed(sums, softmax.weigh(scores))
            for step, weights in enumerate(zip(*scores.as_operand(dtype), strict=True)):
                mma.multiply(dtype, sums, list(weights), v.read(step, offset))
            walk.advance()
        copy.wait(0)
        cta.sync()
        return sums, softmax

    @property
    def _key_warp(self) -> Expr:
        config = self.config
        return self.cta.warp // config.warp_rows if config.warp_keys > 1 else ex.i32(0)

    @property
    def _columns(self) -> int | None:
        return self.problem.dim if self.problem.dim < self.problem.width else None

    def _query_row(self, offset: Expr) -> copy.Row:
        tile, row = self.tile, kept(self.tile.row + offset)
        place = self.work.place(tile, row)
        return copy.Row(
            self.work.has(tile, row),
            lambda d: self.attention.of_query("q", tile.sequence, *place, d),
        )

    def _fetch(self, item: int, offset: Expr) -> None:
        """Even items are keys, and odd ones their values."""
        attention, sequence, walk = self.attention, self.tile.sequence, self.ahead
        head, last = self.work.key_head(self.tile), ex.i32(attention.capacity) - 1
        oldest = attention.visible(sequence, ex.i32(0))[0]

        def key_row(within: Expr) -> copy.Row:
            j = walk.block * self.config.keys + within
            place = tirx.min(j, last) if attention.page else j
            row = attention.key_row("kv"[item % 2], sequence, place, head, kept)
            # What lies behind every query's window may hold NaN, like what follows the last key.
            return copy.Row(
                ex.all_of([j < sequence.keys, not attention.window or j >= oldest]), row
            )

        with code.when(walk.running):
            self.pieces.gather(key_row, self._columns, offset)
        if item % 2:
            walk.advance()

    def _adjust(self, scores: Scores, walk: Walk) -> None:
        scores.cap()
        if self.problem.bias:
            scores.add_bias(in_pairs=self.problem.bias == "tiles")
        with code.when(walk.needs_masking):
            scores.hide(self.summary)

    def _finish(self, sums: Fragment, softmax: Softmax, part: Expr) -> None:
        cta, splits = self.cta, self.splits
        totals = [across_row(total) for total in softmax.totals]
        if self.config.warp_keys > 1:
            sums, totals = self._across_warps(sums, softmax, totals)
        with code.when(splits.merged):
            splits.store(self.tile, part, sums, softmax, totals)
        with code.when(~splits.merged):
            slots = self.arena + cta.warp * (2 * outlet.SLOT_BYTES)
            Output(self.work, cta, slots, 2, by_tma=False).store(self.tile, sums, softmax, totals)

    def _across_warps(
        self, sums: Fragment, softmax: Softmax, totals: list[Expr]
    ) -> tuple[Fragment, list[Expr]]:
        """The warps agree on each row's reference, and each then totals some of the columns."""
        cta, config, warps = self.cta, self.config, range(self.config.warp_keys)
        places = [self.arena + line.row * (8 * len(warps)) for line in sums.lines]
        for place, *pair in zip(places, softmax.references, totals, strict=True):
            with code.when(cta.lane % 4 < 1):
                memory.store_shared(place + self._key_warp * 8, pair)
        cta.sync()
        factors, totals = [], []
        for line, place in enumerate(places):
            pairs = [memory.load_shared(place + 8 * warp, 2, "float32") for warp in warps]
            largest = fold([reference for reference, _ in pairs], tirx.max, 1)
            totals.append(fold([t * softmax.factor(r, largest) for r, t in pairs], tirx.Add, 1))
            factors.append(softmax.move(line, largest))
        rescale(sums, factors)
        cta.sync()
        threads = config.warp_rows * WARP
        share = len(warps), self._key_warp, cta.thread % threads, threads
        sums = sum_parts(sums, *share, self.arena, cta.sync, across_cluster=False)
        cta.sync()
        return sums, totals
