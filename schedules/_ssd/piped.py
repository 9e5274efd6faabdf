"""The whole scan in one kernel over TMA. Its three roles wait only for the data that they need.

One warpgroup carries the state, and one makes the mixtures. In the third, each warp serves one slot
of the ring: it stores the output that was left there, fetches a chunk, and sums its decays.
"""

import functools

from tvm.tirx import Buffer, Expr

from tirsched.schedules._hardware import WARP, Gpu, ceil_div
from tirsched.schedules._ssd.carrier import Carrier
from tirsched.schedules._ssd.factors import Factors
from tirsched.schedules._ssd.layout import MIXTURES, Shared, ctas, shared_bytes
from tirsched.schedules._ssd.loading import Loader
from tirsched.schedules._ssd.mixer import Mixer
from tirsched.schedules._ssd.problem import Fused, Problem
from tirsched.schedules._ssd.terms import plainly_read
from tirsched.schedules._tiles import code, launch, ring, tma
from tirsched.schedules._tiles.product import publish_to_products
from tirsched.schedules._tiles.shared import clear_rows
from tirsched.schedules._tiles.wgmma import WARPGROUP
from tirsched.tir_kernels._ssd_meaning import Scan

_CARRIER_REGISTERS, _OTHER_REGISTERS = 248, 128


def emit(scan: Scan, problem: Problem, config: Fused, gpu: Gpu) -> None:
    with launch.kernel(gpu, ctas(scan), config.threads, shared_bytes(problem, config)) as cta:
        warp = cta.uniform_warp()
        cta.await_previous_kernel(plainly_read(scan))
        roles = _Roles(Shared(scan, problem, config, cta))
        with code.when(warp < 4):
            code.ptx("setmaxnreg.inc.sync.aligned.u32", _CARRIER_REGISTERS)
            roles.carry(warp)
        with code.otherwise():
            code.ptx("setmaxnreg.dec.sync.aligned.u32", _OTHER_REGISTERS)
            with code.when(warp < 8):
                with code.when(warp - 4 < config.stages):
                    roles.serve(warp - 4)
                Loader(roles.shared, WARPGROUP).clear_padding()
            with code.otherwise():
                roles.mix(warp - 8)


class _Roles:
    def __init__(self, shared: Shared) -> None:
        self.shared, self.scan, self.cta = shared, shared.scan, shared.cta
        self.tokens, self.stages = shared.config.tokens, shared.config.stages
        self.chunks = ring.Ring(self.cta, self.stages, 4, fillers=2)
        self.mixtures = ring.Ring(self.cta, MIXTURES, 4, fillers=4)
        ring.publish_barriers(self.cta)
        self._boxes = functools.cache(self._boxes_of)  # x, B and C may be one tensor

    def _boxes_of(self, tensor: Buffer) -> tma.Boxes:
        token_axis, tile = 0 if "offsets" in self.scan else 1, self.shared.first["x"]
        return tma.Boxes(self.cta, tensor, token_axis, tile, tensor.shape[token_axis] > 0)

    def carry(self, warp: Expr) -> None:
        carrier, at, mixed = Carrier(self.shared, warp), self.chunks.start(), self.mixtures.start()
        await_mixture = functools.partial(self.mixtures.await_full, mixed)
        with carrier.along_sequence(), code.loop(self.shared.chunks, "chunk", unroll=False) as t:
            self.chunks.await_full(at)
            with code.when(self._overruns(t)):
                await_mixture()
            carrier.carry(at.slot, t, await_mixture)
            launch.sync_warp()
            self.chunks.release(at.slot)
            self.mixtures.release(mixed.slot)
            at.advance()
            mixed.advance()

    def mix(self, warp: Expr) -> None:
        shared, mixer = self.shared, Mixer(self.shared, warp)
        at, mixed = self.chunks.start(), self.mixtures.start()
        with code.loop(shared.chunks, "chunk", unroll=False) as chunk:
            self.chunks.await_full(at)
            with code.when(self._overruns(chunk)):
                thread = self.cta.thread % WARPGROUP
                for name in shared.first:
                    tile = shared.tile(name, at.slot)
                    clear_rows(tile, self._left(chunk), tile.rows, thread, WARPGROUP)
                publish_to_products(hopper=True)
                launch.sync_threads(1, WARPGROUP)
            mixer.start(at.slot)
            self.mixtures.await_free(mixed)  # a branch, so ptxas moves no work among the products
            mixer.finish(chunk)
            publish_to_products(hopper=True)
            launch.sync_warp()
            self.mixtures.filled(mixed)
            at.advance()
            mixed.advance()

    def serve(self, slot: Expr) -> None:
        shared, factors, at = self.shared, Factors(self.shared), self.chunks.start()
        code.assign(at.slot, slot)
        laps = code.kept(ceil_div(shared.chunks - slot, self.stages))
        with code.loop(laps, "lap", unroll=False) as lap:
            chunk = code.kept(lap * self.stages + slot)
            factors.load_steps(chunk)
            self.chunks.await_free(at)
            with launch.one_lane():
                self._exchange(chunk, at)
            factors.sum_decays(chunk, slot)
            launch.sync_warp()
            self.chunks.filled(at)
            code.assign(at.lap, at.lap ^ 1)
        # TMA would not stop at the sequence's end, so the lanes store the last chunks.
        self.chunks.await_free(at)
        Loader(shared, WARP).store((laps - 1) * self.stages + slot, slot)

    def _exchange(self, chunk: Expr, at: ring.Position) -> None:
        """Stores the output of the lap before, and fetches `chunk`."""
        shared = self.shared
        tiles = {name: shared.tile(name, at.slot) for name in shared.first}

        def fetch(name: str) -> None:
            corner = shared.element(name, chunk * self.tokens, 0)
            self._boxes(corner.source).load(tiles[name], corner, barrier)

        with code.when(chunk >= self.stages):
            # The ring has ordered the carriers' stores before this, so their fence can be here.
            code.ptx("fence.proxy.async.shared::cta")
            corner = shared.element("out", (chunk - self.stages) * self.tokens, 0)
            self._boxes(corner.source).store(tiles["x"], corner)
        code.ptx("cp.async.bulk.commit_group")
        barrier = self.chunks.expect(at, sum(tile.size for tile in tiles.values()))
        for name in tiles:
            if name != "x":
                fetch(name)
        code.ptx("cp.async.bulk.wait_group.read", 0)
        fetch("x")

    def _left(self, chunk: Expr) -> Expr:
        return self.shared.sequence.length - chunk * self.tokens

    def _overruns(self, chunk: Expr) -> Expr | bool:
        """Whether TMA fetched rows past the sequence's end. The mixer clears them."""
        inside_tensor = "lengths" in self.scan or "offsets" in self.scan
        return inside_tensor and self._left(chunk) < self.tokens
