"""The kernels of one pass over the scores, and the workspace that they share."""

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention.description import Description
from tirsched.schedules.attention import ampere, hopper, producer, resources
from tirsched.schedules.attention.append import emit_append
from tirsched.schedules.attention.cluster import Cluster
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.shares import Shares
from tirsched.schedules.attention.splits import Splits
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.tir_kernels._attention.workspace import COUNTER_WORDS, LEAST_KEYS

Division = Splits | Shares | Cluster  # of the keys among CTAs


@dataclass(frozen=True)
class Launches:
    description: Description
    problem: Problem
    config: Config
    gpu: Gpu

    @property
    def _packed_heads(self) -> int:
        return self.description.operands.group if isinstance(self.config, Mma) else 1

    def _division(self, scheduler: TileScheduler, start: Expr) -> Division:
        config, sms = self.config, self.gpu.sms
        if isinstance(config, Mma) and config.cluster > 1:
            return Cluster(scheduler, config.keys, config.cluster, start)
        slots = sms * config.spread if isinstance(config, Mma) else 0
        if not resources.in_shares(self.problem, config, scheduler.attention):
            return Splits(scheduler, config.keys, slots, start)
        resident = max(sms * self._ctas_per_sm, slots)
        return Shares(scheduler, config.keys, LEAST_KEYS, slots, resident, start)

    @property
    def _ctas_per_sm(self) -> int:
        return resources.occupancy(self.problem, Sizes(1, 1, 1), self.config, self.gpu).ctas_per_sm

    def _parts(
        self, workspace: Buffer | None = None
    ) -> tuple[TileScheduler, MaskSummary | None, Division]:
        attention, config = self.description.operands, self.config
        if workspace is not None:
            attention = attention.with_tensors(workspace=workspace)
        scheduler = TileScheduler(
            attention, self.description.variant, config.rows, self._packed_heads
        )
        summary = MaskSummary(scheduler, config.keys, COUNTER_WORDS) if self.problem.mask else None
        start = summary.end if summary else ex.i64(COUNTER_WORDS)
        return scheduler, summary, self._division(scheduler, start)

    @property
    def ctas(self) -> Expr:
        return self._parts()[2].most_ctas

    @property
    def least_workspace(self) -> Expr:
        return self._parts()[2].end

    def emit(self) -> None:
        """A function with no parameter for its workspace allocates as much as this call uses."""
        if "workspace" in self.description.operands:
            return self._emit(*self._parts())
        scheduler, summary, division = self._parts(blocks.buffer("workspace", [0], "float32"))
        used = [summary is not None, division.may_merge]
        if isinstance(self.config, Wgmma):
            used.append(producer.tile_queue(scheduler, self.gpu).needs_counter)
        size = ex.simplify(tirx.Select(tirx.any(*used), division.wanted_words, ex.i64(0)))
        workspace = blocks.buffer("workspace", [code.on_host("workspace_size", size)], "float32")
        with stream_scratch(workspace):
            self._emit(*self._parts(workspace))

    def _emit(
        self, scheduler: TileScheduler, summary: MaskSummary | None, division: Division
    ) -> None:
        problem, config, gpu = self.problem, self.config, self.gpu
        if "new_k" in scheduler.attention:
            emit_append(scheduler.attention, scheduler.variant, gpu)
        if summary:
            summary.emit(gpu)
        if isinstance(config, Wgmma):
            spared = resources.producer_registers(problem, config)
            hopper.emit(scheduler, problem, config, summary, gpu, spared)
        else:
            kernel = ampere.Kernel(problem, config, summary, division.bound())
            kernel.emit(gpu, self._ctas_per_sm)
