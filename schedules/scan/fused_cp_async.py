"""The whole scan in one kernel over cp.async, in rounds that end at one barrier.

While four warps carry chunk `t`, four others store chunk `t - 1`'s output, fetch a chunk into its
slot, sum the decays of chunk `t + 2`, and make the scores of chunk `t + 1`.
"""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.scan.factors import Factors
from tirsched.schedules.scan.loading import Loader
from tirsched.schedules.scan.problem import Problem
from tirsched.schedules.scan.score_warps import ScoreWarps
from tirsched.schedules.scan.segments import Segments
from tirsched.schedules.scan.state_warps import StateWarps
from tirsched.schedules.scan.storage import SharedStorage, shared_bytes
from tirsched.schedules.scan.terms import plainly_read
from tirsched.schedules.tiles import cp_async, launch
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.wgmma import WARPGROUP

LEAD = 2  # rounds before the first chunk can be carried


def emit(segments: Segments, problem: Problem, gpu: Gpu) -> None:
    config = segments.config
    with launch.kernel(gpu, segments.ctas, config.threads, shared_bytes(problem, config)) as cta:
        warp = cta.uniform_warp()
        cta.await_previous_kernel(plainly_read(segments.scan, segments.states))
        shared = SharedStorage(segments, problem, cta)
        with code.when(warp < 4):
            _update_states(shared, warp)
        with code.otherwise():
            _prepare(shared, warp - 4)


def _update_states(shared: SharedStorage, warp: Expr) -> None:
    states = StateWarps(shared, warp)
    with states.along_sequence():
        slot = code.variable("slot", 0)
        for _ in range(LEAD):
            meet(shared)
        with code.loop(shared.chunks, "chunk", unroll=False) as chunk:
            states.update(slot, chunk)
            meet(shared)
            code.assign(slot, after(shared, slot))


def _prepare(shared: SharedStorage, warp: Expr) -> None:
    stages = shared.config.stages
    loader, factors, scorer = Loader(shared, WARPGROUP), Factors(shared), ScoreWarps(shared, warp)
    factors.load_steps(0)
    for chunk in range(stages - 1 - LEAD):
        loader.fetch(chunk, chunk)
    free, scored = (code.variable("slot", at % stages) for at in (-LEAD - 1, -LEAD + 1))
    with code.loop(shared.chunks + LEAD, "round", unroll=False) as index:
        t, following = index - LEAD, code.variable("following", after(shared, scored))
        scorer.start(scored)
        loader.store(t - 1, free)
        loader.fetch(t + stages - 1, free)
        with code.when(warp < 1):
            factors.sum_decays(t + 2, following)
            factors.load_steps(t + 3)
        scorer.finish(index + 1)
        cp_async.wait(stages - 3)
        publish_to_products(shared.cta.gpu.hopper)
        meet(shared)
        code.assign(free, after(shared, free))
        code.assign(scored, following)
    cp_async.wait(0)
    loader.store(shared.chunks - 1, free)
    loader.clear_padding()


def after(shared: SharedStorage, slot: Expr) -> Expr:
    return code.select(slot == shared.config.stages - 1, 0, slot + 1)


def meet(shared: SharedStorage) -> None:
    launch.sync_roles(1, shared.config.threads)
