"""Latent attention on Hopper. No warpgroup has room for all of a row's sums.

The first one works out the weights, and hands them to the second through shared memory. Each then
sums half of the values' columns.
"""

import math

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import tensors
from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.key_blocks import BlockIterator
from tirsched.schedules.attention.latent.problem import Halves, width_of
from tirsched.schedules.attention.partials import Piece
from tirsched.schedules.attention.problem import Problem
from tirsched.schedules.attention.scores import Scores
from tirsched.schedules.attention.shares import Shares
from tirsched.schedules.attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import (
    cp_async,
    epilogue_store,
    launch,
    memory,
    mma,
    pipeline,
    shared,
    shuffles,
    tma,
    wgmma,
)
from tirsched.schedules.tiles.fragment import BAND, Fragment, Operand, across_row
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.schedules.tiles.shared import SharedTile

_CONSUMERS = 2 * wgmma.WARPGROUP
_PRODUCER_REGISTERS = 56
_HANDED, _TAKEN, _QUERIES = 1, 2, 3  # barriers
_ROW_BYTES = 8  # that the first warpgroup hands over besides the weights


def shared_bytes(problem: Problem, config: Halves) -> int:
    tiles = shared.tile_bytes(config.rows + config.stages * config.keys, width_of(problem))
    handed = shared.tile_bytes(config.rows, config.keys) + config.rows * _ROW_BYTES
    return tiles + handed + pipeline.barrier_bytes(config.stages)


class Kernel:
    def __init__(self, problem: Problem, config: Halves, shares: Shares) -> None:
        self.problem, self.config, self.shares = problem, config, shares
        self.scheduler, self.attention = shares.scheduler, shares.scheduler.attention

    def emit(self, gpu: Gpu) -> None:
        config, size = self.config, shared_bytes(self.problem, self.config)
        with launch.kernel(gpu, self.shares.ctas, config.threads, size, 1, config.cluster) as cta:
            self._set_up(cta)
            roles = WarpRoles(cta, _PRODUCER_REGISTERS)
            cta.await_previous_kernel(self.scheduler.plainly_read)
            with roles.producer(), code.when(roles.warp == 0):
                self._produce()
            with roles.consumer():
                self._consume(roles.consumer_warp)
        self.shares.emit_merge(gpu)

    def _set_up(self, cta: launch.Cta) -> None:
        def tile(rows: int, columns: int, count: int = 1) -> SharedTile:
            size = count * shared.tile_bytes(rows, columns)
            return SharedTile.at(cta.shared(size, shared.ALIGNMENT), rows, columns)

        config, width = self.config, width_of(self.problem)
        self.cta, self.q = cta, tile(config.rows, width)
        self.k, self.weights = (
            tile(config.keys, width, config.stages),
            tile(config.rows, config.keys),
        )
        self.rows = cta.shared(config.rows * _ROW_BYTES)
        self.pipeline = pipeline.Pipeline(cta, config.stages, _CONSUMERS // 32, config.cluster)
        self.box = math.gcd(self.attention.keys.page, config.keys // config.cluster)
        layout = tensors.layout(self.attention, "k")
        self.map = tma.TensorMap(cta, layout, self.box, self.k.panel_columns)
        with code.when(cta.thread < 1):
            self.map.prefetch_descriptor()
        pipeline.publish_barriers(cta)

    def _produce(self) -> None:
        """Each lane looks up one of this CTA's boxes of a block."""
        cta, config, keys, at = self.cta, self.config, self.attention.keys, self.pipeline.start()
        boxes, last = config.keys // config.cluster // self.box, ex.i32(keys.capacity) - 1
        skipped, peers = cta.rank * (boxes * self.box), 3 if config.cluster > 1 else None
        with self.shares.each(cta) as piece:
            blocks, sequence = BlockIterator(piece.blocks, None, cta.lane), piece.tile.sequence
            with code.repeat_while(blocks.running):
                first = kept(blocks.block * config.keys + skipped)
                j = kept(first + cta.lane % boxes * self.box)
                own = kept(keys.outer_of("k", sequence, tirx.min(j, last)))
                with code.when(
                    bool(config.prefetch) and tirx.all(cta.lane < boxes, j < sequence.keys)
                ):
                    start = keys.element("k", own, 0, keys.row_of(sequence, j), 0)
                    memory.prefetch(start, shared.tile_bytes(self.box, self.problem.dim))
                pages = [shuffles.from_lane(own, box) for box in range(boxes)]
                with launch.one_lane():
                    full = self.pipeline.producer_acquire(at, self.k.size)
                    for box, page in enumerate(pages):
                        target = self._stage(at).row_range(skipped + box * self.box, self.box)
                        row = keys.row_of(sequence, first + box * self.box)
                        self.map.load(target, row, 0, tensors.at(page, 0), full, peers)
                at.advance()
                blocks.advance()
        self.pipeline.producer_tail(at)

    def _stage(self, at: pipeline.PipelineState) -> SharedTile:
        return self.k.moved(at.slot * self.k.size)

    def _consume(self, warp: Expr) -> None:
        cta, half, leads = self.cta, self.attention.v_dim // 2, warp < 4
        self.at = self.pipeline.start()
        sums = Fragment.empty(1, half, cta.lane, warp % 4 * BAND, warp // 4 * half)
        with code.when(~leads):
            launch.arrive(_TAKEN, _CONSUMERS)
        with self.shares.each(cta) as piece:
            self._load_queries(piece)
            softmax = Softmax.start(self.scheduler.variant.score, len(sums.lines))
            blocks = BlockIterator(piece.blocks, None, cta.lane)
            sums.fill(0.0)
            with code.when(leads):
                self._lead(piece, blocks, sums, softmax)
            with code.otherwise():
                self._follow(blocks, sums, softmax)
            slots = self.q.base + warp * epilogue_store.SLOT_BYTES
            epilogue = Epilogue(self.scheduler, cta, slots, 1, by_tma=False)
            self.shares.partials.finish(self.cta, piece, epilogue, sums, softmax, softmax.totals)
        with code.when(leads):
            launch.sync_threads(_TAKEN, _CONSUMERS)

    def _load_queries(self, piece: Piece) -> None:
        dim, thread = self.problem.dim, self.cta.thread - wgmma.WARPGROUP
        launch.sync_threads(_QUERIES, _CONSUMERS)  # the last epilogue passed through their tile
        cp_async.Pieces(self.q, thread, _CONSUMERS).gather(
            lambda row: self.scheduler.query_row(piece.tile, row),
            dim if dim < self.q.columns else None,
        )
        cp_async.commit()
        cp_async.wait(0)
        publish_to_products(True)
        launch.sync_threads(_QUERIES, _CONSUMERS)

    def _lead(self, piece: Piece, blocks: BlockIterator, sums: Fragment, softmax: Softmax) -> None:
        dtype, keys, lane = self.attention.dtype, self.config.keys, self.cta.lane
        scores = Fragment.empty(1, keys, lane, sums.first_row)
        masked = Scores(self.scheduler, piece.tile, scores, keys, False)
        writer = mma.SliceReader(self.weights, "a", lane, sums.first_row, BAND)
        with code.repeat_while(blocks.running):
            stage = self._stage(self.at)
            self.pipeline.wait_full(self.at)
            wgmma.multiply(dtype, scores, self.q, stage, accumulate=False)
            wgmma.wait(0, scores)
            with code.when(blocks.needs_masking):
                masked.hide(blocks.block, None)
                # Rows past the end may hold NaN, which survives a weight of 0.
                past = tirx.min(piece.tile.sequence.keys - blocks.block * keys, keys)
                thread = self.cta.thread % wgmma.WARPGROUP
                shared.clear_rows(stage, past, keys, thread, wgmma.WARPGROUP)
                publish_to_products(True)
            factors = softmax.weigh(scores)
            weights = scores.as_operand(dtype)
            launch.sync_threads(_TAKEN, _CONSUMERS)
            for step, words in enumerate(weights[0]):
                writer.write(step, words, hopper=True)
            self._hand_over(sums, [[factor] for factor in factors])
            self._add_values(sums, factors, weights, 0)
            blocks.advance()
        for total in softmax.totals:
            code.assign(total, across_row(total))
        launch.sync_threads(_TAKEN, _CONSUMERS)
        self._hand_over(sums, [*map(list, zip(softmax.references, softmax.totals, strict=True))])

    def _hand_over(self, sums: Fragment, by_line: list[list[Expr]]) -> None:
        with code.when(sums.leads_rows):
            for line, values in zip(sums.lines, by_line, strict=True):
                memory.store_shared(self.rows + line.row * _ROW_BYTES, values)
        publish_to_products(True)
        launch.arrive(_HANDED, _CONSUMERS)

    def _take(self, sums: Fragment, count: int) -> list[list[Expr]]:
        launch.sync_threads(_HANDED, _CONSUMERS)
        places = (self.rows + line.row * _ROW_BYTES for line in sums.lines)
        return [memory.load_shared(place, count, "float32") for place in places]

    def _follow(self, blocks: BlockIterator, sums: Fragment, softmax: Softmax) -> None:
        with code.repeat_while(blocks.running):
            self.pipeline.wait_full(self.at)
            factors = [factor for (factor,) in self._take(sums, 1)]
            self._add_values(sums, factors, self.weights, sums.columns)
            launch.arrive(_TAKEN, _CONSUMERS)
            blocks.advance()
        for line, (reference, total) in enumerate(self._take(sums, 2)):
            code.assign(softmax.references[line], reference)
            code.assign(softmax.totals[line], total)
        launch.arrive(_TAKEN, _CONSUMERS)

    def _add_values(
        self, sums: Fragment, factors: list[Expr], weights: SharedTile | Operand, first: int
    ) -> None:
        values = self._stage(self.at).column_range(first, sums.columns)
        rescale_if_needed(sums, factors)
        sums.pin()
        wgmma.multiply(self.attention.dtype, sums, weights, values, b_transposed=True)
        wgmma.wait(0, sums)
        launch.sync_warp()
        self.pipeline.release(self.at.slot)
        self.at.advance()
