"""The four warps that turn a chunk's C.B^T into the matrix that mixes its tokens."""

from tvm.tirx import Expr

from tirsched.schedules._ssd.layout import Shared
from tirsched.schedules._ssd.terms import causal_masks, decay, mask_pairs
from tirsched.schedules._tiles import code, memory, mma
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.product import TileProduct
from tirsched.schedules._tiles.wgmma import ROWS


class Mixer:
    def __init__(self, shared: Shared, warp: Expr) -> None:
        self.shared, self.cta, tokens = shared, shared.cta, shared.config.tokens
        self.product = TileProduct(shared.scan.dtype, self.cta.gpu.hopper and tokens == ROWS)
        self.cb = Fragment.empty(1, tokens, self.cta.lane, warp * BAND)
        self.has_rows = tokens == ROWS or warp < tokens // BAND
        self._masks = causal_masks(warp * BAND, self.cta.lane, tokens)

    def start(self, slot: Expr) -> None:
        """Loads from shared memory are slow under a product, so they come first."""
        shared, cb = self.shared, self.cb
        rows = [line.row % cb.columns for line in cb.lines]
        places = (shared.factors(slot, row // 2) + row % 2 * 4 for row in rows)
        self._later = [memory.load_shared(place, 1, "float32")[0] for place in places]
        pairs = (4 * block + cb.lane % 4 for block in range(cb.columns // 8))
        self._factors = [memory.load_shared(shared.factors(slot, p), 4, "float32") for p in pairs]
        with code.when(self.has_rows):
            c, b = (shared.tile(name, slot) for name in "CB")
            self.product.start(cb, c, b, accumulate=False)

    def finish(self, chunk: Expr) -> None:
        shared, cb = self.shared, self.cb
        with code.when(self.has_rows):
            self.product.wait(0, cb)
            for line, own in zip(cb.lines, self._later, strict=True):
                for value, step in zip(line.values, cb.column_steps, strict=True):
                    earlier, dt = self._factors[step // 8][step % 2 :: 2]
                    code.assign(value, value * dt * decay(own - earlier))
            (steps,) = cb.as_operand(shared.scan.dtype)
            mask_pairs(steps, self._masks)
            target = mma.SliceReader(shared.mixture(chunk), "a", cb.lane, cb.first_row, BAND)
            for step, words in enumerate(steps):
                target.write(step, words, self.cta.gpu.hopper)
