"""The attention rule."""

import dataclasses
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import s_tir, tirx
from tvm.tirx import Expr

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._attention import ampere, hopper, model, tensors
from tirsched.schedules._attention.append import emit_append
from tirsched.schedules._attention.feed import COUNTER_WORDS
from tirsched.schedules._attention.mask import MaskSummary
from tirsched.schedules._attention.model import FEW_QUERIES, Config, Sizes
from tirsched.schedules._attention.problem import Mma, Problem, Wgmma
from tirsched.schedules._attention.splits import Splits
from tirsched.schedules._attention.work import Work
from tirsched.schedules._attention.workspace import fixed_words
from tirsched.schedules._hardware import Gpu, power_of_two
from tirsched.schedules._identify import arguments_of
from tirsched.schedules._product.stages import Declined
from tirsched.schedules._rule import Branch, Case, Rule
from tirsched.schedules._tiles import code
from tirsched.schedules._tiles.fill import emit_fill
from tirsched.schedules._tiles.scratch import stream_scratch
from tirsched.tir_kernels import attention, paged_attention
from tirsched.tir_kernels._arguments import MAX_SIZE
from tirsched.tir_kernels._attention import describe
from tirsched.tir_kernels._attention_meaning import Attention
from tirsched.tir_kernels._cache import cache_attention, describe_cache
from tirsched.tir_kernels._loops import require as host_check

_TYPICAL = Sizes(batch=8, q_len=2048, kv_len=4096)  # stand in for symbolic sizes


@dataclass(frozen=True)
class AttentionCase(Case[Config]):
    func: tirx.PrimFunc
    attention: Attention
    batch: int | None  # `None` where it is symbolic, or must not matter
    q_len: int
    kv_len: int | None
    aligned: bool  # there are keys, and the bias's rows start on 16 bytes
    gpu: Gpu
    config_types = (Wgmma, Mma)

    @property
    def sizes(self) -> Sizes:
        kv_len = self.kv_len or max(_TYPICAL.kv_len, self.q_len)
        return Sizes(self.batch or _TYPICAL.batch, self.q_len, kv_len)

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
            kv_heads=attention.kv_heads,
            dim=attention.dim,
            dtype=attention.dtype,
            causal=attention.causal,
            window=power_of_two(attention.window),
            softcap=bool(attention.softcap),
            mask="mask" in attention,
            bias="tiles" if tiled else "elements" * ("bias" in attention),
            page=attention.page,
            packed=attention.packed,
            split=attention.split,
            tma=self.aligned and addressable and not single and attention.page % 8 == 0,
        )

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.sizes, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def _parts(self, config: Config) -> tuple[Work, MaskSummary | None, Splits]:
        attention, by_groups = self.attention, isinstance(config, Mma)
        work = Work(attention, config.rows, attention.group if by_groups else 1)
        summary = MaskSummary(work, config.keys, COUNTER_WORDS) if self.problem.mask else None
        used = summary.end if summary else ex.i64(COUNTER_WORDS)
        slots = self.gpu.sms * config.spread if isinstance(config, Mma) else 0
        return work, summary, Splits(work, slots, used)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        work, _, splits = self._parts(config)
        sizes = _size_checks(self.attention, work.count * splits.count, splits.end)
        return [*self.attention.checks, *sizes]

    def schedule(self, config: Config) -> s_tir.Schedule:
        attention, workspace = self.attention, self.attention["workspace"]
        has_pages = attention["pages"].shape[0] > 0 if attention.page else ex.all_of([])
        scratch = nullcontext() if workspace in set(self.func.params) else stream_scratch(workspace)
        with code.recording() as statements:
            with code.on_host_if(ex.simplify(tirx.Not(has_pages))):
                nothing = 0, attention.stored_lse(tirx.const(-math.inf, "float32"))
                emit_fill(self.gpu, dict(zip(attention.outputs, nothing, strict=False)))
            if attention.zeroed:
                emit_fill(self.gpu, dict.fromkeys(attention.outputs, 0), attention["q_offsets"])
            with code.on_host_if(ex.simplify(tirx.all(has_pages, attention.batch > 0))), scratch:
                self._emit(config)
        return s_tir.Schedule(blocks.with_body(self.func, blocks.sequence(statements)))

    def _emit(self, config: Config) -> None:
        problem, gpu, (work, summary, splits) = self.problem, self.gpu, self._parts(config)
        if "new_k" in self.attention:
            emit_append(self.attention, gpu)
        if summary:
            summary.emit(gpu)
        if isinstance(config, Wgmma):
            hopper.emit(work, problem, config, summary, gpu)
        else:
            resident = model.occupancy(problem, self.sizes, config, gpu).ctas_per_sm
            ampere.Kernel(work, problem, config, summary, splits).emit(gpu, resident)

    def explain(self, config: Config) -> dict[str, str]:
        use = model.occupancy(self.problem, self.sizes, config, self.gpu)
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
            "key splits": str(model.splits(self.problem, self.sizes, config, self.gpu)),
            **use.explain(),
            "registers": f"{model.registers(self.problem, config)} (model)",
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


def _match_attention(func: tirx.PrimFunc) -> tuple[dict[str, Any], Attention] | None:
    """The arguments that made `func`, and its meaning over its own tensors."""
    arguments = arguments_of(func, attention) or arguments_of(func, paged_attention)
    if arguments is None:
        return None
    meaning = describe(arguments)
    own = dict(zip(meaning.tensors, func.params, strict=True))
    return arguments, dataclasses.replace(meaning, tensors=own)


def _match_cache(func: tirx.PrimFunc) -> tuple[dict[str, Any], Attention] | None:
    arguments = arguments_of(func, cache_attention)
    if arguments is None:
        return None
    lengths = {"batch": None, "q_len": 1 if arguments["role"] == "decode" else None, "kv_len": None}
    return lengths, describe_cache(arguments, list(func.params))


def _with_workspace(meaning: Attention) -> Attention:
    """TVM's cache fixes the signatures, so its functions allocate their own."""
    if "workspace" in meaning:
        return meaning
    workspace = blocks.buffer("workspace", [fixed_words(meaning.dim)], "float32")
    return dataclasses.replace(meaning, tensors=meaning.tensors | {"workspace": workspace})


class Flash(Rule):
    """`tir_kernels.attention`, `paged_attention`, and their forms for TVM's cache."""

    only_rule_for = ("attention", "paged_attention", "cache_attention")

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        matched = _match_attention(func) or _match_cache(func)
        if matched is None:
            raise Declined
        arguments, meaning = matched
        batch, kv_len = (None if meaning.split else arguments[n] for n in ("batch", "kv_len"))
        tokens, capacity = meaning.tokens, meaning.capacity
        if arguments["q_len"] is not None:
            lengths = [(True, arguments["q_len"])]
        else:
            bounds = sorted({max(16 // meaning.group, least) for least in (1, 8, FEW_QUERIES)})
            lengths = [(tokens <= meaning.batch * bound, bound) for bound in bounds]
            lengths.append((True, _TYPICAL.q_len))
        aligned = capacity > 0
        if meaning.axes.get("bias", "").endswith("qk"):
            aligned = tirx.all(aligned, capacity % 8 < 1)
        branches = []
        for bound, q_len in lengths:
            if ex.static(capacity) is not None:
                options = [(True, True)]
            else:  # few queries go without TMA anyway, so they get one kernel for any length
                options = [(aligned, True)] * (q_len > FEW_QUERIES) + [(True, False)]
                options = options[-1:] if not gpu.hopper and "bias" not in meaning else options
            for condition, holds in options:
                case = AttentionCase(
                    func, _with_workspace(meaning), batch, q_len, kv_len, holds, gpu
                )
                wanted = ex.all_of([tokens > 0, bound, condition])
                branches.append(Branch(ex.simplify(wanted), case))
        return branches
