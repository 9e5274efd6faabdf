"""Attention on Hopper: warpgroups take turns at the tensor cores, fed by `feed`'s one warp.

Each step starts this block's scores and the previous block's weighted values together, and does
the softmax while the latter run. The previous block may belong to the previous tile, so the
tensor cores stay busy from one tile to the next.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._attention import feed
from tirsched.schedules._attention.mask import MaskSummary
from tirsched.schedules._attention.output import Output
from tirsched.schedules._attention.problem import Problem, Wgmma
from tirsched.schedules._attention.scores import Scores
from tirsched.schedules._attention.softmax import Softmax, rescale_if_needed
from tirsched.schedules._attention.work import Tile, Work
from tirsched.schedules._hardware import Gpu
from tirsched.schedules._tiles import code, launch, mma, outlet, ring, shared, wgmma
from tirsched.schedules._tiles.fragment import BAND, Operand, across_row, empty_operand

_CLEARED_BARRIERS = 4  # follow those of the turns


def producer_registers(config: Wgmma) -> int:
    return 32 if config.warpgroups > 2 else 40


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    return _outlet_bytes(config) + feed.shared_bytes(problem, config)


def _outlet_bytes(config: Wgmma) -> int:
    return config.warpgroups * 4 * config.outlet_slots * outlet.SLOT_BYTES


def emit(
    work: Work, problem: Problem, config: Wgmma, summary: MaskSummary | None, gpu: Gpu
) -> None:
    feed.emit_counter_reset(work, gpu)
    ctas = ex.simplify(tirx.min(work.count, gpu.sms))
    with launch.kernel(gpu, ctas, config.threads, shared_bytes(problem, config)) as cta:
        outlets = cta.shared(_outlet_bytes(config), shared.ALIGNMENT)
        roles = ring.Roles(cta, producer_registers(config))
        stages = feed.Stages(cta, work, problem, config)
        producer = feed.Producer(stages, summary, roles)
        ring.publish_barriers(cta)
        cta.await_previous_kernel(feed.plainly_read(work.attention))
        with roles.producer(), code.when(roles.warp == 0):
            producer.run(ex.i32(ctas))
        with roles.consumer():
            _Consumer(stages, summary, roles.consumer_warp, outlets).run()


class _Consumer:
    def __init__(
        self, stages: feed.Stages, summary: MaskSummary | None, warp: Expr, outlets: Expr
    ) -> None:
        self.stages, self.summary, self.group = stages, summary, warp // 4
        work, config, cta = self.work, self.config, self.cta = (
            stages.work,
            stages.config,
            stages.cta,
        )
        self.attention, self.rows = work.attention, config.rows // config.warpgroups
        self.q, self.k, self.v = (channel.start() for channel in (stages.q, stages.k, stages.v))
        self.bias = stages.bias.start() if stages.bias else None
        self.turns = ring.Turns(self.group, config.warpgroups)
        base = outlets + warp * (config.outlet_slots * outlet.SLOT_BYTES)
        self.output = Output(work, cta, base, config.outlet_slots, by_tma=True)

        self.scores = wgmma.accumulator(self.rows, config.keys, warp, cta.lane)
        self.sums = wgmma.accumulator(self.rows, stages.problem.width, warp, cta.lane)
        self.weights = empty_operand(len(self.sums.bands), config.keys, fill=0)
        self.sums.fill(0.0)
        self.has_sums = code.variable("has_sums", 0)  # a tile's first values overwrite the sums
        self.softmax, self.finished = (
            Softmax.start(self.attention, len(self.sums.lines)) for _ in range(2)
        )
        # The rows of the waiting block of values that are sure to hold numbers.
        self.first_value, self.real_values = (
            code.variable("real_values", n) for n in (0, config.keys)
        )

    def run(self) -> None:
        previous, current = (feed.TileNote(self.work) for _ in range(2))
        self._await_tile(current)
        with code.repeat_while(current.is_tile):
            self._take_queries()
            self.finished.take_over(self.softmax)
            last = code.variable("last", self._step(current.tile, previous))
            with code.repeat_while(~last):
                code.assign(last, self._step(current.tile, None))
            if not self.config.q_in_registers:
                self.q.advance()
            previous.copy(current)
            self._await_tile(current)
        self.finished.take_over(self.softmax)
        self._clear_spare_values()
        self._start_values()
        wgmma.wait(0, self.sums)
        self._store(previous)
        self.output.outlet.drain()
        self.turns.end()

    def _await_tile(self, note: feed.TileNote) -> None:
        self.q.await_full()
        note.read(self.q.note)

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
            self.q.release()
            self.q.advance()

    def _step(self, tile: Tile, previous: feed.TileNote | None) -> Expr:
        """A tile's first block also ends the `previous` tile. Returns whether this is its last."""
        attention, keys = self.attention, self.config.keys
        self._clear_spare_values()
        self.k.await_full()
        self.turns.take()
        wgmma.multiply(attention.dtype, self.scores, self.queries, self.k.tile, accumulate=False)
        self._start_values()
        self.turns.pass_on()
        block, needs_masking, last = feed.read_block_note(self.k.note)
        wgmma.wait(1, self.scores)
        self.k.release()
        self.k.advance()
        if not self.config.q_in_registers:
            with code.when(last):
                self.q.release()

        scores = Scores(self.work, tile, self.scores, block, keys)
        scores.cap()
        if self.bias:
            self.bias.await_full()
            scores.add_staged_bias(self.bias.tile)
            self.bias.release()
            self.bias.advance()
        elif "bias" in attention:
            scores.add_bias(in_pairs=False)
        with code.when(needs_masking):
            scores.hide(self.summary)
        factors = self.softmax.weigh(self.scores)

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
        if attention.ragged_keys:
            code.assign(self.real_values, tile.sequence.keys - block * keys)
        if attention.ragged_keys and attention.window:
            oldest = attention.visible(tile.sequence, ex.i32(0))[0]
            code.assign(self.first_value, tirx.min(oldest - block * keys, keys))
        return last

    def _start_values(self) -> None:
        self.v.await_full()
        wgmma.multiply(
            self.attention.dtype, self.sums, self.weights, self.v.tile, True, self.has_sums
        )

    def _clear_spare_values(self) -> None:
        """Rows past the end, or behind the window, may hold NaN, which survives a weight of 0."""
        if not self.attention.ragged_keys:
            return
        keys, behind = self.config.keys, self.attention.window > 0 and self.first_value > 0
        with code.when(tirx.any(self.real_values < keys, behind)):
            self.v.await_full()
            thread = self.cta.thread % wgmma.WARPGROUP
            past = tirx.min(self.real_values, keys)
            shared.clear_rows(self.v.tile, past, keys, thread, wgmma.WARPGROUP)
            if self.attention.window:
                shared.clear_rows(self.v.tile, 0, self.first_value, thread, wgmma.WARPGROUP)
            code.ptx("fence.proxy.async.shared::cta")
            launch.sync_threads(_CLEARED_BARRIERS + self.group, wgmma.WARPGROUP)

    def _store(self, note: feed.TileNote) -> None:
        with code.when(note.is_tile):
            totals = [across_row(total) for total in self.finished.totals]
            self.output.store(note.tile, self.sums, self.finished, totals)
