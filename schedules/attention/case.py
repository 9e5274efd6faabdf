"""One attention kernel: its problem, its candidates, and the launches around it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from tvm import tirx

from tirsched.schedules.analysis.attention.description import Description, Variant
from tirsched.schedules.analysis.attention.places import BATCH, HEAD, KEY, QUERY
from tirsched.schedules.analysis.attention.views import view_of
from tirsched.schedules.attention import candidates, per_call, resources, tensors
from tirsched.schedules.attention.copies import emit_copy
from tirsched.schedules.attention.launches import Launches
from tirsched.schedules.attention.mask_summary import axes_of
from tirsched.schedules.attention.problem import Config, ExtraRegisters, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.results import scattered_columns
from tirsched.schedules.attention.rotation import rotated
from tirsched.schedules.attention.timing import estimate_us
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Case, StandIn
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles.fill import emit_fill
from tirsched.tir_kernels._attention.cache import CacheAttention
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._attention.spec import ATTENTION
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import MAX_SIZE

TYPICAL = Sizes(**{name: length.typical for name, length in ATTENTION.lengths.items()})
_USUAL_CAP = 50.0


@dataclass(frozen=True)
class AttentionCase(Case[Config]):
    description: Description
    batch: int | None  # `None` where it is symbolic, or must not matter
    q_len: int
    kv_len: int | None
    aligned: bool  # there are keys, and the rows of the score's matrix start on 16 bytes
    gpu: Gpu
    family = "Flash"
    _packs_heads = False  # whether the Hopper form has use for a single query
    config_types: ClassVar[Sequence[type]] = (Wgmma, Mma)

    @property
    def sizes(self) -> Sizes:
        kv_len = self.kv_len or max(TYPICAL.kv_len, self.q_len)
        # Short sequences of a known length come in large batches.
        tokens = TYPICAL.batch * TYPICAL.q_len if self.q_len > FEW_QUERIES else 0
        return Sizes(self.batch or max(TYPICAL.batch, tokens // self.q_len), self.q_len, kv_len)

    @property
    def attention(self) -> Operands:
        return self.description.operands

    @cached_property
    def problem(self) -> Problem:
        attention, variant = self.attention, self.description.variant
        score, mask, matrix = variant.score, variant.mask, variant.score.matrix
        tiled = self.aligned and matrix is not None and tensors.comes_in_tiles(matrix)
        names = ["q", "k", "v", *["out"] * (not scattered_columns(attention))]
        fp8 = attention.keys.item_bytes == 1
        # The cache's scale alone is no bias.
        biased = score.gain is None and (not fp8 or bool(ex.used(score.parts, [KEY])))
        addressable = all(tensors.layout(attention, name) is not None for name in names)
        single = (
            1 in map(ex.static, (attention.q_len, attention.capacity)) and not self._packs_heads
        )
        return Problem(
            batch=power_of_two(self.batch),
            q_len=power_of_two(self.q_len),
            kv_len=power_of_two(self.kv_len),
            heads=attention.heads,
            kv_heads=attention.keys.heads,
            dim=attention.dim,
            dtype=attention.dtype,
            causal=mask.causal,
            window=power_of_two(mask.window),
            softcap=score.capped,
            mask=mask.by_data is not None,
            bias="tiles" if tiled else "elements" * biased,
            page=attention.keys.page,
            packed=attention.packed,
            split=attention.split,
            tma=self.aligned and addressable and not single and attention.keys.page % 8 == 0,
            v_dim=attention.v_dim * (attention.v_dim != attention.dim),
            item_bytes=attention.keys.item_bytes,
            extra=resources.extra_registers(variant),
        )

    def similar_problems(self) -> list[Problem]:
        """With cheaper expressions, and then with plain scores and no mask but the causal one."""
        cheap = replace(self.problem, extra=ExtraRegisters())
        plain = replace(cheap, softcap=False, bias="", mask=False, window=0)
        return [problem for problem in (cheap, plain) if problem != self.problem]

    def candidates(self) -> list[Config]:
        return candidates.candidates(self.problem, self.sizes, self.gpu)

    def fits(self, config: Config) -> bool:
        return candidates.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        attention, launches = self.attention, self._launches(config)
        queries = attention.tokens + attention.batch * attention.packed
        checks = {
            f"batch * q_len * heads must be at most {MAX_SIZE}": queries * attention.heads
            <= MAX_SIZE,
            f"kv_len must be at most {MAX_SIZE}": attention.capacity <= MAX_SIZE,
            f"split is too small: it makes over {MAX_SIZE} CTAs": launches.ctas <= MAX_SIZE,
        }
        if "workspace" in attention:
            message = "workspace must have at least tirsched.schedules.workspace_size() elements"
            checks[message] = attention["workspace"].shape[0] >= launches.least_workspace
        for view in filter(None, (view_of(attention, name) for name in ("q", "k", "v", "out"))):
            if self.problem.tma and isinstance(config, Wgmma):
                tensor = view.element.source
                checks[f"{tensor.name} must have under 2^34 elements"] = (
                    math.prod(map(ex.i64, tensor.shape)) < 2**34
                )
        own = [host_check(ex.simplify(holds), message) for message, holds in checks.items()]
        return [*attention.checks, *own]

    def emit(self, config: Config) -> None:
        """A function may hold several cases, and each must define scratch tensors of its own."""
        with code.recording() as body:
            self._emit(config)
        scratch = (self.attention[name] for name in self._scratch)
        fresh = {one: blocks.buffer(one.name, one.shape, str(one.dtype)) for one in scratch}
        for statement in body:
            code.emit(ex.substitute(statement, fresh) if fresh else statement)

    @property
    def _scratch(self) -> list[str]:
        return [*self.description.copies, *["lse"] * (self.description.second_pass is not None)]

    def _emit(self, config: Config) -> None:
        description, attention, has_keys = (
            self.description,
            self.attention,
            self.attention.keys.has_memory,
        )
        with code.on_host_if(ex.simplify(tirx.Not(has_keys))):
            self._emit_empty()
        if attention.zeroed:
            emit_fill(self.gpu, dict.fromkeys(attention.outputs, 0), attention["q_offsets"])
        with (
            code.on_host_if(ex.simplify(tirx.all(has_keys, attention.batch > 0))),
            ExitStack() as scratch,
        ):
            for name in self._scratch:
                scratch.enter_context(stream_scratch(attention[name]))
            for name, view in description.copies.items():
                emit_copy(view, attention[name], self.gpu)
            if isinstance(attention, CacheAttention) and attention.turns:
                operands = scratch.enter_context(rotated(attention, self.gpu))
                description = replace(description, operands=operands)
            replace(self._launches(config), description=description).emit()
            if description.second_pass is not None:
                self._emit_second_pass(description.second_pass)

    def launches(self, config: Config) -> int:
        description, problem = self.description, self.problem
        merges = resources.splits(problem, self.sizes, config, self.gpu) > 1
        merges |= resources.in_shares(problem, config, self.attention)
        before = len(description.copies) + self.attention.zeroed + ("new_k" in self.attention)
        second = description.second_pass
        after = merges + (0 if second is None else 1 + (second.mask.by_data is not None))
        tiles = resources.occupancy(problem, self.sizes, config, self.gpu).tiles
        resets = isinstance(config, Wgmma) and tiles > 2 * self.gpu.sms
        return before + (problem.mask or resets) + 1 + after

    def _launches(self, config: Config) -> Launches:
        return Launches(self.description, self.problem, config, self.gpu)

    def _emit_empty(self) -> None:
        """A cache without a single page."""
        attention, sink = self.attention, self.description.variant.sink
        lse = attention.stored_lse(tirx.const(-math.inf, "float32") if sink is None else sink)
        values = 0, lambda *index: ex.substitute(lse, {HEAD: index[-1]})
        emit_fill(self.gpu, dict(zip(attention.outputs, values, strict=False)))

    def _emit_second_pass(self, variant: Variant) -> None:
        """In the Ampere form, whose CTAs can each leave their tile alone."""
        kept = {name: tensor for name, tensor in self.attention.tensors.items() if name != "lse"}
        description = replace(
            self.description, operands=replace(self.attention, tensors=kept), variant=variant
        )
        case = replace(self, description=description)
        whole = (
            replace(one, spread=0, cluster=1) for one in case.candidates() if isinstance(one, Mma)
        )
        case._launches(next(whole)).emit()

    def estimate_us(self, config: Config, gpu: Gpu) -> float:
        return estimate_us(self.problem, self.sizes, config, gpu)

    def at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> "AttentionCase":
        given = (ex.simplify(ex.substitute(size, sizes)) for size, _ in self._extents)
        batch, q_len, kv_len = (max(int(size), 1) for size in given)
        return replace(self, batch=batch, q_len=q_len, kv_len=kv_len)

    def default_at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> Config | None:
        """Not for a cache, whose lengths are data, nor for a fixed order of summing."""
        attention = self.attention
        if attention.keys.is_ragged or attention.packed or attention.split:
            return None
        return per_call.best_at(self.problem, self.sizes, self.at(sizes).sizes, self.gpu)

    @property
    def _extents(self) -> list[tuple[tirx.Expr, int]]:
        attention = self.attention
        extents = map(ex.i64, (attention.batch, attention.q_len, attention.capacity))
        return [*zip(extents, self.sizes, strict=True)]

    def typical_sizes(self) -> list[tuple[tirx.Expr, int]]:
        """Random lengths or masks would say nothing of real ones, and a workspace is no result."""
        attention, mask = self.attention, self.description.variant.mask
        by_data = attention.keys.is_ragged or attention.packed or ex.loads(mask.parts)
        return [] if by_data or "workspace" in attention else self._extents

    def stand_in(self) -> StandIn:
        """At the sizes that the candidates were ranked for, with options for its expressions."""
        problem, arguments = self.problem, self.description.arguments
        batch, q_len, kv_len = self.sizes
        unaligned = problem.bias == "elements" and self.kv_len is None
        sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len + unaligned}
        known = {name: arguments[name] or size for name, size in sizes.items()}
        options: dict[str, object] = {
            "causal": problem.causal,
            "window": problem.window or None,
            "softcap": _USUAL_CAP if problem.softcap else None,
            "v_dim": problem.v_dim or None,
        }
        options |= {
            "bias": {"tiles": True, "elements": "111k", "": False}[
                problem.bias * (not problem.packed)
            ]
        }
        given = {name: arguments.get(name) or value for name, value in options.items()}
        if problem.mask:
            axes = axes_of(self.description.variant.mask.by_data)
            letters = zip("bhq", (BATCH, HEAD, QUERY), strict=True)
            given["mask"] = "".join(name if axis in axes else "1" for name, axis in letters) + "k"
        without = {"scale": None, "score_mod": None, "mask_mod": None, "aux": ()}
        return self.description.kernel, {**arguments, **given, **known, **without}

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
