"""Attention on Hopper: warpgroups take turns at the tensor cores, fed by one producer warp.

Each step starts this block's scores and the previous block's weighted values together, and does
the softmax while the latter run. The previous block may belong to the previous tile, so the
tensor cores stay busy from one tile to the next.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import producer
from tirsched.schedules.attention.epilogue import Epilogue
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Problem, Wgmma
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.scores import Scores
from tirsched.schedules.attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import epilogue_store, launch, mma, pipeline, shared, wgmma
from tirsched.schedules.tiles.fragment import BAND, Operand, across_row, empty_operand
from tirsched.schedules.tiles.roles import PingPong, WarpRoles

_CLEARED_BARRIERS = 4  # follow those of the turns


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    return _store_bytes(config) + producer.shared_bytes(problem, config)


def _store_bytes(config: Wgmma) -> int:
    return config.warpgroups * 4 * config.store_slots * epilogue_store.SLOT_BYTES


def emit(
    scheduler: TileScheduler,
    problem: Problem,
    config: Wgmma,
    summary: MaskSummary | None,
    gpu: Gpu,
    producer_registers: int,
) -> None:
    if summary is None:  # its kernel does that too
        producer.tile_queue(scheduler, gpu).emit_reset(gpu)
    ctas = ex.simplify(tirx.min(scheduler.count, gpu.sms))
    with launch.kernel(gpu, ctas, config.threads, shared_bytes(problem, config)) as cta:
        store_slots = cta.shared(_store_bytes(config), shared.ALIGNMENT)
        roles = WarpRoles(cta, producer_registers)
        stages = producer.Stages(cta, scheduler, problem, config)
        loads = producer.Producer(stages, summary, roles)
        pipeline.publish_barriers(cta)
        cta.await_previous_kernel(scheduler.plainly_read)
        with roles.producer(), code.when(roles.warp == 0):
            loads.run(ex.i32(ctas))
        with roles.consumer():
            consumer = _Consumer(stages, summary, roles.consumer_warp, store_slots)
            with consumer.epilogue.maps.prefetched(roles.consumer_warp < 1):
                consumer.run()


class _Consumer:
    def __init__(
        self, stages: producer.Stages, summary: MaskSummary | None, warp: Expr, store_slots: Expr
    ) -> None:
        self.stages, self.summary, self.group = stages, summary, warp // 4
        scheduler, config, cta = self.scheduler, self.config, self.cta = (
            stages.scheduler,
            stages.config,
            stages.cta,
        )
        self.attention, self.rows = scheduler.attention, config.rows // config.warpgroups
        self.q, self.k, self.v = (channel.start() for channel in (stages.q, stages.k, stages.v))
        self.bias = stages.bias.start() if stages.bias else None
        self.turns = PingPong(self.group, config.warpgroups)
        base = store_slots + warp * (config.store_slots * epilogue_store.SLOT_BYTES)
        self.epilogue = Epilogue(scheduler, cta, base, config.store_slots, by_tma=True)

        self.scores = wgmma.accumulator(self.rows, config.keys, warp, cta.lane)
        self.sums = wgmma.accumulator(self.rows, stages.problem.v_width, warp, cta.lane)
        self.weights = empty_operand(len(self.sums.bands), config.keys, fill=0)
        self.sums.fill(0.0)
        self.has_sums = code.variable("has_sums", 0)  # a tile's first values overwrite the sums
        self.softmax, self.finished = (
            Softmax.start(scheduler.variant.score, len(self.sums.lines)) for _ in range(2)
        )
        # The rows of the waiting block of values that are sure to hold numbers.
        self.first_value, self.real_values = (
            code.variable("real_values", n) for n in (0, config.keys)
        )

    def run(self) -> None:
        previous, current = (producer.TileHeader(self.scheduler) for _ in range(2))
        self._await_tile(current)
        with code.repeat_while(current.is_tile):
            self._take_queries()
            self.finished.take_over(self.softmax)
            scores = Scores(
                self.scheduler, current.tile, self.scores, self.config.keys, bool(self.bias)
            )
            last = code.variable("last", self._step(scores, previous))
            with code.repeat_while(~last):
                code.assign(last, self._step(scores, None))
            if not self.config.q_in_registers:
                self.q.advance()
            previous.copy(current)
            self._await_tile(current)
        self.finished.take_over(self.softmax)
        self._clear_spare_values()
        self._start_values()
        wgmma.wait(0, self.sums)
        self._store(previous)
        self.epilogue.writer.drain()
        self.turns.end()

    def _await_tile(self, header: producer.TileHeader) -> None:
        self.q.wait_full()
        header.read(self.q.header)

    def _take_queries(self) -> None:
        tile = self.q.tile.row_range(self.group * self.rows, self.rows)
        self.queries: shared.SharedTile | Operand = tile
        if self.config.q_in_registers:
            scores, steps = self.scores, range(tile.columns // 16)
            readers = [
                mma.SliceReader(self.q.tile, "a", scores.lane, scores.band_row(band), BAND)
                for band in range(len(scores.bands))
            ]
            self.queries = [[reader.read(step)[0] for step in steps] for reader in readers]
            self.q.release_after_loads()
            self.q.advance()

    def _step(self, scores: Scores, previous: producer.TileHeader | None) -> Expr:
        """A tile's first block also ends the `previous` tile. Returns whether this is its last."""
        attention, tile, keys = self.attention, scores.tile, self.config.keys
        self._clear_spare_values()
        self.k.wait_full()
        self.turns.take()
        wgmma.multiply(attention.dtype, self.scores, self.queries, self.k.tile, accumulate=False)
        self._start_values()
        self.turns.pass_on()
        block, needs_masking, last = producer.read_block_header(self.k.header)
        wgmma.wait(1, self.scores)
        self.k.release()
        self.k.advance()
        if not self.config.q_in_registers:
            with code.when(last):
                self.q.release()

        if self.bias:
            self.bias.wait_full()
            scores.modify(block, self.bias.tile)
            self.bias.release_after_loads()
            self.bias.advance()
        else:
            scores.modify(block)
        offsets = scores.tilt(block)
        with code.when(needs_masking):
            scores.hide(block, self.summary)
        factors = self.softmax.weigh(self.scores, offsets)

        self.v.order_after([*self.softmax.totals, *factors])
        wgmma.wait(0, self.sums)
        self.v.release()
        self.v.advance()
        self.scores.as_operand(attention.dtype, self.weights)
        if previous is None:
            rescale_if_needed(self.sums, factors)
        else:
            self._store(previous)
        code.assign(self.has_sums, int(previous is None))
        self.sums.pin()
        if attention.keys.is_ragged:
            code.assign(self.real_values, tile.sequence.keys - block * keys)
        if attention.keys.is_ragged and self.scheduler.variant.mask.starts_late:
            oldest = self.scheduler.oldest_key(tile.sequence)
            code.assign(self.first_value, tirx.min(oldest - block * keys, keys))
        return last

    def _start_values(self) -> None:
        self.v.wait_full()
        wgmma.multiply(
            self.attention.dtype, self.sums, self.weights, self.v.tile, True, self.has_sums
        )

    def _clear_spare_values(self) -> None:
        """Rows past the end, or behind the window, may hold NaN, which survives a weight of 0."""
        if not self.attention.keys.is_ragged:
            return
        keys, starts_late = self.config.keys, self.scheduler.variant.mask.starts_late
        with code.when(tirx.any(self.real_values < keys, starts_late and self.first_value > 0)):
            self.v.wait_full()
            thread = self.cta.thread % wgmma.WARPGROUP
            past = tirx.min(self.real_values, keys)
            shared.clear_rows(self.v.tile, past, keys, thread, wgmma.WARPGROUP)
            if starts_late:
                shared.clear_rows(self.v.tile, 0, self.first_value, thread, wgmma.WARPGROUP)
            code.ptx("fence.proxy.async.shared::cta")
            launch.sync_threads(_CLEARED_BARRIERS + self.group, wgmma.WARPGROUP)

    def _store(self, header: producer.TileHeader) -> None:
        with code.when(header.is_tile):
            totals = [across_row(total) for total in self.finished.totals]
            self.epilogue.store(header.tile, self.sums, self.finished, totals)
