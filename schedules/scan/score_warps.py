"""The four warps that make a chunk's scores, which play the part of attention's weights.

For tokens j <= i, `scores[i, j] = (C[i] . B[j]) * dt[j] * decay from j to i`.
"""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.scan.terms import decay_in
from tirsched.schedules.tiles import mma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.operands import causal_masks, mask_pairs
from tirsched.schedules.tiles.product import TileProduct
from tirsched.schedules.tiles.wgmma import ROWS


class ScoreWarps:
    def __init__(self, shared: SharedStorage, warp: Expr) -> None:
        self.shared, self.cta, tokens = shared, shared.cta, shared.config.tokens
        self.product = TileProduct(shared.scan.dtype, self.cta.gpu.hopper and tokens == ROWS)
        self.cb = Fragment.empty(1, tokens, self.cta.lane, warp * BAND)
        self.has_rows = tokens == ROWS or warp < tokens // BAND
        self._masks = causal_masks(warp * BAND, self.cta.lane, tokens)

    def start(self, slot: Expr) -> None:
        """Loads from shared memory are slow under a product, so they come first."""
        shared, cb, table = self.shared, self.cb, self.shared.sums_and_steps(slot)
        self._row_sums = [table.first(line.row % cb.columns) for line in cb.lines]
        self._column_sums, self._steps = table.of_columns(cb)
        with code.when(self.has_rows):
            c, b = (shared.tile(name, slot) for name in "CB")
            self.product.start(cb, c, b, accumulate=False)

    def finish(self, chunk: Expr) -> None:
        shared, cb = self.shared, self.cb
        with code.when(self.has_rows):
            self.product.wait(0, cb)
            for line, later in zip(cb.lines, self._row_sums, strict=True):
                columns = zip(line.values, self._column_sums, self._steps, strict=True)
                for value, earlier, dt in columns:
                    code.assign(value, value * dt * decay_in(shared.scan)(later - earlier))
            (steps,) = cb.as_operand(shared.scan.dtype)
            mask_pairs(steps, self._masks)
            target = mma.SliceReader(shared.scores(chunk), "a", cb.lane, cb.first_row, BAND)
            for step, words in enumerate(steps):
                target.write(step, words, self.cta.gpu.hopper)
