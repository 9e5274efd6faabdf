"""The work around the chunk that the fused scan is carrying, in rounds that end at one barrier.

While chunk `t` is carried, a loader stores chunk `t - 1`'s output, fetches a chunk into its slot,
and sums the decays of chunk `t + 2`. A mixer turns chunk `t + 1`'s C.B^T into the matrix that mixes
its tokens. The same four warps may be both.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules._ssd.layout import Shared
from tirsched.schedules._ssd.loading import Loader
from tirsched.schedules._ssd.terms import decay
from tirsched.schedules._tiles import code, copy, memory, mma
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.product import TileProduct, publish_to_products
from tirsched.schedules._tiles.wgmma import ROWS
from tirsched.tir_kernels._indexing import f32

LEAD = 2  # rounds before the first chunk can be carried


def prepare(shared: Shared, warp: Expr, loads: bool, mixes: bool) -> None:
    stages, hopper = shared.config.stages, shared.cta.gpu.hopper
    loader, mixer = Loader(shared) if loads else None, _Mixer(shared, warp) if mixes else None
    if loader:
        loader.load_steps(0)
        for chunk in range(stages - 1 - LEAD):
            loader.fetch(chunk, chunk)
    free, mixed = (code.variable("slot", at % stages) for at in (-LEAD - 1, -LEAD + 1))
    with code.loop(shared.chunks + LEAD, "round", unroll=False) as index:
        t, following = index - LEAD, code.variable("following", shared.after(mixed))
        if mixer:
            mixer.start(mixed)
        if loader:
            loader.store(t - 1, free)
            loader.fetch(t + stages - 1, free)
            with code.when(warp < 1):
                loader.sum_decays(t + 2, following)
                loader.load_steps(t + 3)
        if mixer:
            mixer.finish(index + 1, mixed)
        if loader:
            copy.wait(stages - 3)
        publish_to_products(hopper)
        shared.meet()
        code.assign(free, shared.after(free))
        code.assign(mixed, following)
    if loader:
        copy.wait(0)
        loader.store(shared.chunks - 1, free)
        loader.clear_padding()


class _Mixer:
    def __init__(self, shared: Shared, warp: Expr) -> None:
        self.shared, self.cta, tokens = shared, shared.cta, shared.config.tokens
        self.product = TileProduct(shared.scan.dtype, self.cta.gpu.hopper and tokens == ROWS)
        self.cb = Fragment.empty(1, tokens, self.cta.lane, warp * BAND)
        self.has_rows = tokens == ROWS or warp < tokens // BAND

    def start(self, slot: Expr) -> None:
        with code.when(self.has_rows):
            c, b = (self.shared.tile(name, slot) for name in "CB")
            self.product.start(self.cb, c, b, accumulate=False)

    def finish(self, parity: Expr, slot: Expr) -> None:
        shared, cb, lane = self.shared, self.cb, self.cta.lane
        with code.when(self.has_rows):
            rows = [line.row for line in cb.lines]
            places = (shared.factors(slot, row // 2) + row % 2 * 4 for row in rows)
            later = [memory.load_shared(place, 1, "float32")[0] for place in places]
            pairs = (4 * block + lane % 4 for block in range(cb.columns // 8))
            factors = [memory.load_shared(shared.factors(slot, p), 4, "float32") for p in pairs]
            self.product.wait(0, cb)
            for line, own in zip(cb.lines, later, strict=True):
                reach = code.kept(line.row - cb.lane_column)
                for value, step in zip(line.values, cb.column_steps, strict=True):
                    earlier, dt = factors[step // 8][step % 2 :: 2]
                    weight = code.variable("weight", value * dt * decay(own - earlier))
                    code.assign(value, tirx.Select(reach >= step, weight, f32(0)))
            target = mma.SliceReader(shared.mixture(parity), "a", lane, cb.first_row, BAND)
            for step, words in enumerate(cb.as_operand(shared.scan.dtype)[0]):
                target.write(step, words, self.cta.gpu.hopper)
