"""Latent attention by mma.sync. No warp has room for all of a row's sums.

Four warps each take a quarter of the first product's depth, and of the second one's columns.
They add up their scores in shared memory, and each then does the same softmax.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import ampere
from tirsched.schedules.attention.key_blocks import BlockRange
from tirsched.schedules.attention.latent.problem import PANEL, width_of
from tirsched.schedules.attention.problem import Mma, Problem
from tirsched.schedules.attention.scores import Scores
from tirsched.schedules.attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import cp_async, epilogue_store, memory, mma, shared
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment, across_row
from tirsched.schedules.tiles.shared import SharedTile

QUARTERS = 4


def _slots_bytes(problem: Problem, config: Mma) -> int:
    slots = config.slots * shared.tile_bytes(config.keys, width_of(problem))
    return max(slots, config.threads // WARP * 2 * epilogue_store.SLOT_BYTES)


def shared_bytes(problem: Problem, config: Mma) -> int:
    return _slots_bytes(problem, config) + QUARTERS * config.rows * config.keys * 4


class Kernel(ampere.Kernel):
    @property
    def _shared_bytes(self) -> int:
        return shared_bytes(self.problem, self.config)

    def _attend(self, block_range: BlockRange) -> ampere.Results:
        config, cta, dtype = self.config, self.cta, self.attention.dtype
        quarter, row = self._key_warp, cta.warp % config.warp_rows * BAND
        columns = self.attention.v_dim // QUARTERS
        scores = Fragment.empty(1, config.keys, cta.lane, row)
        sums = Fragment.empty(1, columns, cta.lane, row, quarter * columns)
        slot = SharedTile.at(self.arena, config.keys, width_of(self.problem))
        k = mma.SliceReader(slot, "b", cta.lane, 0, config.keys, quarter * 16)
        v = mma.SliceReader(slot, "b_transposed", cta.lane, sums.first_column, columns)

        blocks, queries = self._start_copies(block_range, [slot]), self._queries(scores, quarter)
        sums.fill(0.0)
        softmax = Softmax.start(self.scheduler.variant.score, len(sums.lines))
        masked = Scores(self.scheduler, self.tile, scores, config.keys, False)
        with code.repeat_while(blocks.running):
            offset = self.pipeline.next()
            scores.fill(0.0)
            for panel, query in enumerate(queries):
                mma.multiply(dtype, scores, [query], k.read(panel * QUARTERS, offset))
            self._add_quarters(scores)
            with code.when(blocks.needs_masking):
                masked.hide(blocks.block, None)
            rescale_if_needed(sums, softmax.weigh(scores))
            for step, weights in enumerate(scores.as_operand(dtype)[0]):
                mma.multiply(dtype, sums, [weights], v.read(step, offset))
            blocks.advance()
        cp_async.wait(0)
        cta.sync()
        return sums, softmax, [across_row(total) for total in softmax.totals]

    def _queries(self, scores: Fragment, quarter: Expr) -> mma.Slice:
        """This warp's 16 columns of each panel, straight from global memory."""
        width, first = width_of(self.problem), quarter * 16 + scores.lane % 4 * 2
        queries = [code.registers("query", 4, fill=0) for _ in range(width // PANEL)]
        for half, line in enumerate(scores.lines):
            row = self.scheduler.query_row(self.tile, line.row)
            with code.when(row.exists):
                for at in range(0, width // PANEL * 2):
                    start = at // 2 * PANEL + at % 2 * BLOCK
                    with code.when(
                        start + PANEL <= self.problem.dim or first + start < self.problem.dim
                    ):
                        word = queries[at // 2][at % 2 * 2 + half]
                        memory.load_global([word], row.element(first + start))
        return queries

    def _add_quarters(self, scores: Fragment) -> None:
        """In one order, so that the four warps agree to the bit."""
        cta, config = self.cta, self.config
        stride, first = config.threads * 16, self.arena + _slots_bytes(self.problem, config)
        band_threads = config.warp_rows * WARP
        for block in range(config.keys // BLOCK):
            memory.store_shared(first + block * stride + cta.thread * 16, scores.block(0, block))
        cta.sync()
        for block in range(config.keys // BLOCK):
            own = first + block * stride + cta.thread % band_threads * 16
            parts = [
                memory.load_shared(own + at * band_threads * 16, 4, "float32")
                for at in range(QUARTERS)
            ]
            for score, (a, b, c, d) in zip(
                scores.block(0, block), zip(*parts, strict=True), strict=True
            ):
                code.assign(score, tirx.Add(a + b, c + d))
