"""The whole scan in one kernel over TMA. Its three roles wait only for the data that they need.

One warpgroup carries the state, and one makes the scores. In the third, each warp serves one slot
of the ring: it stores the output that was left there, fetches a chunk, and sums its decays.
"""

import functools

from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.scan.factors import Factors
from tirsched.schedules.scan.loading import Loader
from tirsched.schedules.scan.problem import Problem
from tirsched.schedules.scan.score_warps import ScoreWarps
from tirsched.schedules.scan.segments import Segments
from tirsched.schedules.scan.state_warps import StateWarps
from tirsched.schedules.scan.storage import SCORE_STAGES, SharedStorage, shared_bytes
from tirsched.schedules.scan.terms import plainly_read
from tirsched.schedules.tiles import launch, pipeline, tma
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.shared import clear_rows
from tirsched.schedules.tiles.wgmma import WARPGROUP
from tirsched.tir_kernels._integers import ceil_div

_STATE_REGISTERS, _OTHER_REGISTERS = 248, 128


def emit(segments: Segments, problem: Problem, gpu: Gpu) -> None:
    config = segments.config
    with launch.kernel(gpu, segments.ctas, config.threads, shared_bytes(problem, config)) as cta:
        warp = cta.uniform_warp()
        cta.await_previous_kernel(plainly_read(segments.scan, segments.states))
        roles = _Roles(SharedStorage(segments, problem, cta))
        with code.when(warp < 4):
            code.ptx("setmaxnreg.inc.sync.aligned.u32", _STATE_REGISTERS)
            roles.update_states(warp)
        with code.otherwise():
            code.ptx("setmaxnreg.dec.sync.aligned.u32", _OTHER_REGISTERS)
            with code.when(warp < 8):
                with code.when(warp - 4 < config.stages):
                    roles.produce(warp - 4)
                Loader(roles.shared, WARPGROUP).clear_padding()
            with code.otherwise():
                roles.make_scores(warp - 8)


class _Roles:
    def __init__(self, shared: SharedStorage) -> None:
        self.shared, self.scan, self.cta = shared, shared.scan, shared.cta
        self.tokens, self.stages = shared.config.tokens, shared.config.stages
        self.chunks = pipeline.Pipeline(self.cta, self.stages, 4, producers=2)
        self.scores = pipeline.Pipeline(self.cta, SCORE_STAGES, 4, producers=4)
        pipeline.publish_barriers(self.cta)
        self._boxes = functools.cache(self._boxes_of)  # x, B and C may be one tensor

    def _boxes_of(self, tensor: Buffer) -> tma.Boxes:
        token_axis, tile = 0 if "offsets" in self.scan else 1, self.shared.first["x"]
        return tma.Boxes(self.cta, tensor, token_axis, tile, tensor.shape[token_axis] > 0)

    def update_states(self, warp: Expr) -> None:
        states, at, scored = StateWarps(self.shared, warp), self.chunks.start(), self.scores.start()
        wait_for_scores = functools.partial(self.scores.wait_full, scored)
        with states.along_sequence(), code.loop(self.shared.chunks, "chunk", unroll=False) as t:
            self.chunks.wait_full(at)
            with code.when(self._overruns(t)):
                wait_for_scores()
            states.update(at.slot, t, wait_for_scores)
            launch.sync_warp()
            self.chunks.release(at.slot)
            self.scores.release(scored.slot)
            at.advance()
            scored.advance()

    def make_scores(self, warp: Expr) -> None:
        shared, scorer = self.shared, ScoreWarps(self.shared, warp)
        at, scored = self.chunks.start(), self.scores.start()
        with code.loop(shared.chunks, "chunk", unroll=False) as chunk:
            self.chunks.wait_full(at)
            with code.when(self._overruns(chunk)):
                thread = self.cta.thread % WARPGROUP
                for name in shared.first:
                    tile = shared.tile(name, at.slot)
                    clear_rows(tile, self._left(chunk), tile.rows, thread, WARPGROUP)
                publish_to_products(hopper=True)
                launch.sync_threads(1, WARPGROUP)
            scorer.start(at.slot)
            self.scores.wait_empty(scored)  # a branch, so ptxas moves no work among the products
            scorer.finish(chunk)
            publish_to_products(hopper=True)
            launch.sync_warp()
            self.scores.producer_commit(scored)
            at.advance()
            scored.advance()

    def produce(self, slot: Expr) -> None:
        shared, factors, at = self.shared, Factors(self.shared), self.chunks.start()
        code.assign(at.slot, slot)
        phases = code.kept(ceil_div(shared.chunks - slot, self.stages))
        with code.loop(phases, "phase", unroll=False) as phase:
            chunk = code.kept(phase * self.stages + slot)
            factors.load_steps(chunk)
            self.chunks.wait_empty(at)
            with launch.one_lane():
                self._exchange(chunk, at)
            factors.sum_decays(chunk, slot)
            launch.sync_warp()
            self.chunks.producer_commit(at)
            code.assign(at.phase, at.phase ^ 1)
        # TMA would not stop at the sequence's end, so the lanes store the last chunks.
        self.chunks.wait_empty(at)
        Loader(shared, WARP).store((phases - 1) * self.stages + slot, slot)

    def _exchange(self, chunk: Expr, at: pipeline.PipelineState) -> None:
        """Stores the output of the phase before, and fetches `chunk`."""
        shared = self.shared
        tiles = {name: shared.tile(name, at.slot) for name in shared.first}

        def fetch(name: str) -> None:
            corner = shared.element(name, chunk * self.tokens, 0)
            self._boxes(corner.source).load(tiles[name], corner, barrier)

        with code.when(chunk >= self.stages):
            # The ring has ordered the state warps' stores before this, so their fence can be here.
            code.ptx("fence.proxy.async.shared::cta")
            corner = shared.element("out", (chunk - self.stages) * self.tokens, 0)
            self._boxes(corner.source).store(tiles["x"], corner)
        code.ptx("cp.async.bulk.commit_group")
        barrier = self.chunks.expect_bytes(at, sum(tile.size for tile in tiles.values()))
        for name in tiles:
            if name != "x":
                fetch(name)
        code.ptx("cp.async.bulk.wait_group.read", 0)
        fetch("x")

    def _left(self, chunk: Expr) -> Expr:
        return self.shared.sequence.length - chunk * self.tokens

    def _overruns(self, chunk: Expr) -> Expr | bool:
        """Whether TMA fetched rows past the sequence's end. The score warps clear them."""
        inside_tensor = "lengths" in self.scan or "offsets" in self.scan
        return inside_tensor and self._left(chunk) < self.tokens
