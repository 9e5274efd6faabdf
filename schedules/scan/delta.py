"""The gated delta rule in one kernel over cp.async, in rounds that end at one barrier.

While one or two warpgroups carry chunk `t`, another solves chunk `t + 1`. That takes the longest,
so the first ones also store chunk `t - 1`'s output, and fetch a chunk into its slot.
"""

import operator

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.scan.carried import CarriedState
from tirsched.schedules.scan.factors import Factors
from tirsched.schedules.scan.fused_cp_async import LEAD, after, meet
from tirsched.schedules.scan.loading import Loader
from tirsched.schedules.scan.problem import Problem
from tirsched.schedules.scan.segments import Segments
from tirsched.schedules.scan.solver import Solver, inverse
from tirsched.schedules.scan.storage import SharedStorage, shared_bytes
from tirsched.schedules.scan.terms import plainly_read
from tirsched.schedules.tiles import cp_async, launch, shuffles
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.operands import narrowed, widened
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.wgmma import WARPGROUP

_STATE_REGISTERS, _SOLVER_REGISTERS = 192, 120  # with three warpgroups


def emit(segments: Segments, problem: Problem, gpu: Gpu) -> None:
    config = segments.config
    carrying = config.threads - WARPGROUP
    with launch.kernel(gpu, segments.ctas, config.threads, shared_bytes(problem, config)) as cta:
        warp = cta.uniform_warp()
        cta.await_previous_kernel(plainly_read(segments.scan, segments.states))
        shared = SharedStorage(segments, problem, cta)
        with code.when(warp < carrying // WARP):
            with code.when(carrying > WARPGROUP):
                code.ptx("setmaxnreg.inc.sync.aligned.u32", _STATE_REGISTERS)
            _carry(shared, warp, carrying)
        with code.otherwise():
            with code.when(carrying > WARPGROUP):
                code.ptx("setmaxnreg.dec.sync.aligned.u32", _SOLVER_REGISTERS)
            _solve(shared, warp - carrying // WARP)


def _carry(shared: SharedStorage, warp: Expr, threads: int) -> None:
    stages, states = shared.config.stages, _StateWarps(shared, warp)

    def afresh() -> Loader:
        """The shuffle stops ptxas from holding its addresses in registers between rounds."""
        return Loader(shared, threads, shuffles.exchange(shared.cta.thread, 0))

    for chunk in range(stages - 1 - LEAD):
        afresh().fetch(chunk, chunk)
    free = code.variable("slot", (-LEAD - 1) % stages)
    with states.along_sequence(), code.loop(shared.chunks + LEAD, "round", unroll=False) as index:
        t, slot, loader = index - LEAD, code.kept(after(shared, free)), afresh()
        loader.store(t - 1, free)
        loader.fetch(t + stages - 1, free)
        with code.when(t >= 0):
            states.update(slot, t)
        cp_async.wait(stages - 3)
        if shared.scan.l2norm:
            afresh().normalise(code.kept(index % stages))
        publish_to_products(shared.cta.gpu.hopper)
        meet(shared)
        code.assign(free, slot)
    cp_async.wait(0)
    (loader := afresh()).store(shared.chunks - 1, free)
    loader.clear_padding()


def _solve(shared: SharedStorage, warp: Expr) -> None:
    factors, solver = Factors(shared), Solver(shared, warp)
    factors.load_steps(0)
    slot = code.variable("slot", shared.config.stages - 1)
    with code.loop(shared.chunks + LEAD, "round", unroll=False) as index:
        with code.when(index > 0):
            solver.solve(slot, index - 1)
        code.assign(slot, after(shared, slot))
        with code.when(warp < 1):  # it has no part in the inverse's last steps
            factors.sum_decays(index, slot)
        publish_to_products(shared.cta.gpu.hopper)
        with code.when(warp < 1):  # after the fence, which would wait for these loads
            factors.load_steps(index + 1)
        meet(shared)


class _StateWarps(CarriedState):
    def update(self, slot: Expr, chunk: Expr) -> None:
        shared, product, y, dtype = self.shared, self.product, self.y, self.scan.dtype
        errors, table = (
            Fragment.empty(1, y.columns, self.lane, y.first_row),
            shared.decays_and_weights(slot),
        )
        self.make_room()
        self.recall(slot, B=errors, C=y)
        product.wait(0, errors, y)

        since_start, scales = y.spread(table.of_columns(y)[0]), y.by_line(self.scales(-1))
        parts = zip(
            widened(dtype, self.read("x", slot)), scales, errors.registers, since_start, strict=True
        )
        raw = narrowed(dtype, (v * scale - recalled * decay for v, scale, recalled, decay in parts))
        for value, decay in zip(y.registers, since_start, strict=True):
            code.assign(value, value * decay)
        for term, tile in enumerate(inverse(shared, chunk)):
            product.start(errors, [raw], tile, accumulate=term > 0)
        weights, kept = y.spread(table.of_columns(y)[1]), table.first(y.columns - 1)
        product.wait(0, errors)

        weighted = narrowed(dtype, map(operator.mul, errors.registers, weights))
        product.start(y, errors.as_operand(dtype), shared.scores(chunk))
        self.take_in(slot, weighted, kept)
        product.wait(1, y)
        y.scale_rows(code.kept(scale * self.scan.scale) for scale in self.scales(1))
        self.write_output(slot, chunk)
        product.wait(0, self.state)
