"""One kernel of a GEMM: its candidates, and its code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from tvm import tirx

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core import log_format
from tirsched.schedules.core.case import Branch, Case, StandIn
from tirsched.schedules.core.checks import tile_check
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm import ampere, dispatch, hopper, per_call, resources
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.legality import fits
from tirsched.schedules.products.gemm.problem import Config, Fusion, Mma, Problem, Wgmma
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.products.stand_ins import reads_alike, typical_sizes
from tirsched.schedules.tiles.roles import consumer_registers
from tirsched.schedules.tiles.scheduler import fewest_workers

# A tile that just fills one wave at `m` rows may be a poor one for more.
_LARGER, _RERANKED = (1, 1.5, 3, 4), 24


@dataclass(frozen=True)
class GemmCase(Case[Config]):
    gemm: Gemm
    m: int  # the row count to rank tiles for
    gpu: Gpu
    has_no_limit: bool = False  # it also serves any count above `m`
    above: int = 0  # an earlier branch takes the counts up to this
    batch: int = field(default=0, kw_only=True)  # that of one call, in place of a symbolic one
    family = "GEMM"
    config_types = (Wgmma, Mma)

    @cached_property
    def problem(self) -> Problem:
        problem = self.gemm.describe(self.m)
        return replace(problem, batch=problem.batch or self.batch)

    def similar_problems(self) -> list[Problem]:
        """The plain product of its size, and then the widest of those that it joins."""
        plain, parts = replace(self.problem, fusion=Fusion()), self.gemm.parts
        widest = max(int(part.columns.size) for part in parts) if parts else plain.n
        alone = replace(plain, n=widest // self.problem.fusion.sums)
        return [problem for problem in (plain, alone) if problem != self.problem]

    def candidates(self) -> list[Config]:
        ranked = candidates(self.problem, self.m, self.gpu)
        if not self.has_no_limit:
            return ranked
        counts = [round(self.m * factor) for factor in _LARGER]
        best = min(
            ranked[:_RERANKED],
            default=None,
            key=lambda one: sum(estimate_us(self.problem, m, one, self.gpu) / m for m in counts),
        )
        # A cluster rounds its side up to pairs of tiles, which costs a wave at some row counts.
        if (
            isinstance(best, Wgmma)
            and best.cluster_rows > 1
            and not self.problem.weights_left(best)
        ):
            across = replace(best, cluster_rows=1, cluster_columns=2)
            if across in ranked and self.problem.n % (2 * best.columns) == 0:
                best = across
        return sorted(ranked, key=lambda one: one != best)

    def fits(self, config: Config) -> bool:
        return fits(self.problem, config, self.gpu)

    def decode(self, text: str) -> Config | None:
        """A plain product's swapped tile covers the same outputs of a fused one, unswapped."""
        tile = log_format.decode(text.removeprefix(log_format.NEAR), [Wgmma])
        if tile and tile.swap and text.startswith(log_format.NEAR) and not self.problem.can_swap:
            sides = {"rows": tile.columns, "columns": tile.rows, "swap": 0}
            sides |= {"cluster_rows": tile.cluster_columns, "cluster_columns": tile.cluster_rows}
            text = log_format.NEAR + log_format.encode(replace(tile, **sides))
        return super().decode(text)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        tiling = self._oriented(config).tiling(config.rows, config.columns, config.band)
        return [tile_check(tiling.most_tiles)]

    def _oriented(self, config: Config) -> Gemm:
        return replace(self.gemm, swapped=True) if config.swap else self.gemm

    def emit(self, config: Config) -> None:
        if isinstance(config, Wgmma):
            spared = resources.producer_registers(self.problem, config)
            hopper.Kernel(self._oriented(config), self.problem, config, self.gpu, spared).emit()
        else:
            resident = resources.occupancy(self.problem, self.m, config, self.gpu).ctas_per_sm
            ampere.Kernel(self.gemm, self.problem, config, self.gpu, resident).emit()

    def times_us(self, own: Config, later: Case[Any], theirs: Any) -> tuple[float, float]:
        if type(later) is not type(self):
            return super().times_us(own, later, theirs)
        with_own, with_theirs = (
            estimate_us(self.problem, self.m, c, self.gpu) for c in (own, theirs)
        )
        return with_own, with_theirs

    @staticmethod
    def dealt(branches: list[Branch], most: int) -> list[tuple[Branch, Any]]:
        cases = [cast(GemmCase, branch.case) for branch in branches]
        last, rows = cases[-1], cases[-1].gemm.product.rows.size
        if ex.static(rows) or last.problem.grouped or last.m < dispatch.RUN:
            return []
        few = [case for case in cases if case.m < dispatch.RUN]
        many = cases[len(few) :]
        runs = dispatch.runs_between(many[0].above, None if last.has_no_limit else last.m)
        ranked = [case.m for case in many]
        default, allowed = last.candidates()[0], most - len(few)
        owned = dispatch.dealt(last.problem, runs, default, ranked, allowed, last.gpu)

        def branch(own: list[int]) -> Branch:
            condition = last.gemm.output.given(dispatch.among(rows, own))
            return Branch(condition, replace(last, m=(own[-1] + 1) * dispatch.RUN))

        return [
            *zip(branches, (case.candidates()[0] for case in few), strict=False),
            *((branch(own), config) for config, own in owned.items() if config != default),
            (branches[-1], default),
        ]

    def at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> "GemmCase":
        product = self.gemm.product
        m, batch = (
            int(ex.simplify(ex.substitute(axes.size, sizes)))
            for axes in (product.rows, product.batch)
        )
        return self if self.problem.grouped else replace(self, m=m, batch=batch, has_no_limit=False)

    def default_at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> Config | None:
        call, is_known = self.at(sizes), self.problem.n and not self.problem.grouped
        return per_call.best_at(self.problem, call.m, call.batch, self.gpu) if is_known else None

    def estimate_us(self, config: Config, gpu: Gpu) -> float:
        return estimate_us(self.problem, self.m, config, gpu)

    def typical_sizes(self) -> list[tuple[tirx.Expr, int]]:
        return [] if self.problem.grouped else typical_sizes(self.gemm.product, self.m)

    def stand_in(self) -> StandIn:
        problem, weights = self.problem, self.problem.weights
        sizes = {"m": self.m, "batch": problem.batch or None, "groups": problem.batch}
        return "grouped_" * problem.grouped + weights.gemm_kernel, vars(
            problem
        ) | sizes | weights.arguments

    def is_measured_by(self, stand_in: Case[Any]) -> bool:
        return reads_alike(self.problem, stand_in.problem)

    def explain(self, config: Config) -> dict[str, str]:
        use = resources.occupancy(self.problem, self.m, config, self.gpu)
        facts = {
            "tile": f"{config.rows} x {config.columns} x {config.depth}",
            "stages": str(config.stages),
        }
        if self.gemm.weights_left:
            facts["weights"] = "unpacked in registers"
        if config.swap:
            facts["operands"] = "swapped: the tile's rows are those of the weights"
        if config.split > 1:
            facts["split-K"] = f"{config.split} {'CTAs' if isinstance(config, Wgmma) else 'warps'}"
        if isinstance(config, Mma):
            return {"form": "Ampere: cp.async and mma.sync", **facts, **use.explain()}
        ctas = use.tiles if config.split > 1 else min(use.tiles, use.slots)
        if config.trim and config.split == 1:
            ctas = (
                int(fewest_workers(use.tiles // config.cluster, use.slots // config.cluster))
                * config.cluster
            )
        limit = consumer_registers(
            config.warpgroups, resources.producer_registers(self.problem, config)
        )
        return {
            "form": f"Hopper: TMA, and wgmma in {config.warpgroups} warpgroups",
            **facts,
            "multicast": f"{config.cluster_rows} x {config.cluster_columns} CTAs",
            **use.explain(),
            "registers": f"{resources.registers(self.problem, config)} (model) of {limit}",
            "CTAs": f"{ctas} for {use.tiles // config.split} tiles",
        }
