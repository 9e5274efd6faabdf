"""The kernels of one pass over the scores, and the workspace that they share."""

from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention.description import Description
from tirsched.schedules.attention import ampere, hopper, producer
from tirsched.schedules.attention.append import emit_append
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.problem import Config, Mma, Problem, Wgmma
from tirsched.schedules.attention.resources import producer_registers
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.splits import Splits
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.tir_kernels._attention.workspace import COUNTER_WORDS


@dataclass(frozen=True)
class Launches:
    description: Description
    problem: Problem
    config: Config
    gpu: Gpu

    def _parts(
        self, workspace: Buffer | None = None
    ) -> tuple[TileScheduler, MaskSummary | None, Splits]:
        attention, config = self.description.operands, self.config
        if workspace is not None:
            attention = replace(attention, tensors=attention.tensors | {"workspace": workspace})
        packed_heads = attention.group if isinstance(config, Mma) else 1
        scheduler = TileScheduler(attention, self.description.variant, config.rows, packed_heads)
        summary = MaskSummary(scheduler, config.keys, COUNTER_WORDS) if self.problem.mask else None
        slots = self.gpu.sms * config.spread if isinstance(config, Mma) else 0
        return (
            scheduler,
            summary,
            Splits(scheduler, slots, summary.end if summary else ex.i64(COUNTER_WORDS)),
        )

    @property
    def ctas(self) -> Expr:
        scheduler, _, splits = self._parts()
        return scheduler.count * splits.wanted

    @property
    def least_workspace(self) -> Expr:
        return self._parts()[2].end

    def emit(self, ctas_per_sm: int) -> None:
        """A function with no parameter for its workspace allocates as much as this call uses."""
        if "workspace" in self.description.operands:
            return self._emit(*self._parts(), ctas_per_sm)
        scheduler, summary, splits = self._parts(blocks.buffer("workspace", [0], "float32"))
        used = [summary is not None, splits.wanted > 1]
        if isinstance(self.config, Wgmma):
            used.append(producer.tile_queue(scheduler, self.gpu).needs_counter)
        size = ex.simplify(tirx.Select(tirx.any(*used), splits.wanted_words, ex.i64(0)))
        if ex.static(size) is None:
            # TVM would study the size again for each register, unless it comes from a variable.
            # The call changes nothing, but keeps TVM from reading that variable inside a kernel.
            words = blocks.index_var("workspace_size")
            code.emit(
                tirx.Bind(
                    words, tirx.call_extern("int64", "llabs", code.host_variable("words", size))
                )
            )
            size = words
        workspace = blocks.buffer("workspace", [size], "float32")
        with stream_scratch(workspace):
            self._emit(*self._parts(workspace), ctas_per_sm)

    def _emit(
        self,
        scheduler: TileScheduler,
        summary: MaskSummary | None,
        splits: Splits,
        ctas_per_sm: int,
    ) -> None:
        problem, config, gpu = self.problem, self.config, self.gpu
        if "new_k" in scheduler.attention:
            emit_append(scheduler.attention, scheduler.variant, gpu)
        if summary:
            summary.emit(gpu)
        if isinstance(config, Wgmma):
            hopper.emit(
                scheduler, problem, config, summary, gpu, producer_registers(problem, config)
            )
        else:
            ampere.Kernel(scheduler, problem, config, summary, splits).emit(gpu, ctas_per_sm)
