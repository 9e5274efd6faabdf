"""One attention kernel: its problem, its candidates, and the launches around it."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention import ampere, candidates, hopper, resources, tensors
from tirsched.schedules.attention.append import emit_append
from tirsched.schedules.attention.mask import MaskSummary
from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.attention.splits import Splits
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Case, StandIn
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import Label
from tirsched.schedules.tiles.fill import emit_fill
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._attention.spec import ATTENTION
from tirsched.tir_kernels._attention.workspace import COUNTER_WORDS
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE

TYPICAL = Sizes(**{name: length.typical for name, length in ATTENTION.lengths.items()})


@dataclass(frozen=True)
class AttentionCase(Case[Config]):
    label: Label
    attention: Attention
    batch: int | None  # `None` where it is symbolic, or must not matter
    q_len: int
    kv_len: int | None
    allocates: bool  # its workspace, for which the function has no parameter
    aligned: bool  # there are keys, and the bias's rows start on 16 bytes
    gpu: Gpu
    family = "Flash"
    config_types = (Wgmma, Mma)

    @property
    def sizes(self) -> Sizes:
        kv_len = self.kv_len or max(TYPICAL.kv_len, self.q_len)
        return Sizes(self.batch or TYPICAL.batch, self.q_len, kv_len)

    @cached_property
    def problem(self) -> Problem:
        attention = self.attention
        tiled = self.aligned and attention.axes.get("bias", "").endswith("qk")
        tiled = tiled and ex.static(attention.capacity % 8) in (0, None)
        names = ["q", "k", "v", "out", *["bias"] * tiled]
        addressable = all(tensors.layout(attention, name) is not None for name in names)
        single = 1 in map(ex.static, (attention.q_len, attention.capacity))
        return Problem(
            batch=power_of_two(self.batch),
            q_len=power_of_two(self.q_len),
            kv_len=power_of_two(self.kv_len),
            heads=attention.heads,
            kv_heads=attention.keys.heads,
            dim=attention.dim,
            dtype=attention.dtype,
            causal=attention.causal,
            window=power_of_two(attention.window),
            softcap=bool(attention.softcap),
            mask="mask" in attention,
            bias="tiles" if tiled else "elements" * ("bias" in attention),
            page=attention.keys.page,
            packed=attention.packed,
            split=attention.split,
            tma=self.aligned and addressable and not single and attention.keys.page % 8 == 0,
        )

    def candidates(self) -> list[Config]:
        return candidates.candidates(self.problem, self.sizes, self.gpu)

    def fits(self, config: Config) -> bool:
        return candidates.fits(self.problem, config, self.gpu)

    def _parts(self, config: Config) -> tuple[TileScheduler, MaskSummary | None, Splits]:
        attention, by_groups = self.attention, isinstance(config, Mma)
        scheduler = TileScheduler(attention, config.rows, attention.group if by_groups else 1)
        summary = MaskSummary(scheduler, config.keys, COUNTER_WORDS) if self.problem.mask else None
        used = summary.end if summary else ex.i64(COUNTER_WORDS)
        slots = self.gpu.sms * config.spread if isinstance(config, Mma) else 0
        return scheduler, summary, Splits(scheduler, slots, used)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        scheduler, _, splits = self._parts(config)
        sizes = _size_checks(self.attention, scheduler.count * splits.count, splits.end)
        return [*self.attention.checks, *sizes]

    def emit(self, config: Config) -> None:
        attention, has_keys = self.attention, self.attention.keys.has_memory
        with code.on_host_if(ex.simplify(tirx.Not(has_keys))):
            nothing = 0, attention.stored_lse(tirx.const(-math.inf, "float32"))
            emit_fill(self.gpu, dict(zip(attention.outputs, nothing, strict=False)))
        if attention.zeroed:
            emit_fill(self.gpu, dict.fromkeys(attention.outputs, 0), attention["q_offsets"])
        scratch = stream_scratch(attention["workspace"]) if self.allocates else nullcontext()
        with code.on_host_if(ex.simplify(tirx.all(has_keys, attention.batch > 0))), scratch:
            self._emit(config)

    def stand_in(self) -> StandIn:
        """At the sizes that the candidates were ranked for."""
        kernel, arguments = self.label
        batch, q_len, kv_len = self.sizes
        unaligned = self.problem.bias == "elements" and self.kv_len is None
        sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len + unaligned}
        known = {name: arguments[name] or size for name, size in sizes.items()}
        return kernel, arguments | known | {"scale": None}

    def _emit(self, config: Config) -> None:
        problem, gpu, (scheduler, summary, splits) = self.problem, self.gpu, self._parts(config)
        if "new_k" in self.attention:
            emit_append(self.attention, gpu)
        if summary:
            summary.emit(gpu)
        if isinstance(config, Wgmma):
            hopper.emit(scheduler, problem, config, summary, gpu)
        else:
            resident = resources.occupancy(problem, self.sizes, config, gpu).ctas_per_sm
            ampere.Kernel(scheduler, problem, config, summary, splits).emit(gpu, resident)

    def explain(self, config: Config) -> dict[str, str]:
        use = resources.occupancy(self.problem, self.sizes, config, self.gpu)
        if isinstance(config, Wgmma):
            form = f"Hopper: TMA, and wgmma in {config.warpgroups} warpgroups"
            stages = f"{config.stages} each of K and V"
        else:
            form = (
                f"Ampere: cp.async, and mma.sync in {config.warp_rows} x {config.warp_keys} warps"
            )
            stages = f"{config.slots}, which K and V share"
        return {
            "form": form,
            "tile": f"{config.rows} rows x {config.keys} keys",
            "stages": stages,
            "key splits": str(resources.splits(self.problem, self.sizes, config, self.gpu)),
            **use.explain(),
            "registers": f"{resources.registers(self.problem, config)} (model)",
        }


def _size_checks(attention: Attention, ctas: Expr, workspace: Expr) -> list[tirx.Stmt]:
    checks = {
        f"batch * q_len * heads must be at most {MAX_SIZE}": (
            (attention.tokens + attention.batch * attention.packed) * attention.heads <= MAX_SIZE
        ),
        f"kv_len must be at most {MAX_SIZE}": attention.capacity <= MAX_SIZE,
        f"split is too small: it makes over {MAX_SIZE} CTAs": ctas <= MAX_SIZE,
        "workspace must have at least tirsched.schedules.workspace_size() elements": (
            attention["workspace"].shape[0] >= workspace
        ),
    }
    return [host_check(ex.simplify(holds), message) for message, holds in checks.items()]
