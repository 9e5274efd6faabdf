"""One kernel of a GEMV: its candidates, and its code."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import s_tir, tirx

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core.case import Case, StandIn
from tirsched.schedules.core.checks import tile_check
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemv import diagonal, lanes, mma, model, stationary
from tirsched.schedules.products.gemv.problem import (
    Config,
    Diagonal,
    Lanes,
    Mma,
    Problem,
    Stationary,
    describe,
)
from tirsched.schedules.products.gemv.staging import plain_form
from tirsched.schedules.products.stand_ins import reads_alike, typical_sizes
from tirsched.tir_kernels._integers import ceil_div

_TYPICAL_EXPERTS = 8


@dataclass(frozen=True)
class GemvCase(Case[Config]):
    product: Product
    m: int
    gpu: Gpu
    family = "GEMV"
    config_types = (Lanes, Mma, Stationary, Diagonal)

    @cached_property
    def problem(self) -> Problem:
        return describe(self.product, self.m)

    def similar_problems(self) -> list[Problem]:
        """One of its sums, without what was fused with it."""
        problem = self.problem
        return [replace(problem, n=problem.n // problem.sums, sums=1, joined=False, folds=0)] * (
            not problem.is_plain
        )

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        product, columns = self.product, model.footprint(self.problem, config, self.gpu).columns
        across = ceil_div(product.columns.size * self.problem.sums, columns)
        return [tile_check(product.batch.size * ceil_div(product.rows.size, self.m) * across)]

    def traced(self, config: Config) -> tuple[tirx.PrimFunc, s_tir.Schedule] | None:
        if not isinstance(config, Lanes):
            return None
        plain = plain_form(self.product, self.problem, config)
        return plain.func, lanes.schedule(plain, self.problem, config)

    def emit(self, config: Config) -> None:
        if isinstance(config, Mma):
            mma.emit(self.product, self.problem, config, self.gpu)
        elif isinstance(config, Stationary):
            stationary.emit(self.product, self.problem, config, self.gpu)
        elif isinstance(config, Diagonal):
            diagonal.emit(self.product, self.problem, config, self.gpu)
        else:
            lanes.emit(self.product, self.problem, config, self.gpu)

    def times_us(self, own: Config, later: Case[Any], theirs: Any) -> tuple[float, float]:
        if self.m == 1 or not isinstance(later, GemvCase):  # decoding always has its own kernel
            return super().times_us(own, later, theirs)
        with_own = model.estimate_us(self.problem, own, self.gpu)
        return with_own, model.estimate_us(later.problem, theirs, self.gpu)

    def estimate_us(self, config: Config, gpu: Gpu) -> float:
        return model.estimate_us(self.problem, config, gpu)

    def typical_sizes(self) -> list[tuple[tirx.Expr, int]]:
        return [] if self.problem.gathered else typical_sizes(self.product, self.m)

    def stand_in(self) -> StandIn:
        problem, weights = self.problem, self.problem.weights
        experts = {"experts": max(_TYPICAL_EXPERTS, problem.batch), "top_k": problem.batch}
        return "moe_" * problem.gathered + weights.gemv_kernel, vars(
            problem
        ) | experts | weights.arguments

    def is_measured_by(self, stand_in: Case[Any]) -> bool:
        return reads_alike(self.problem, stand_in.problem)

    def explain(self, config: Config) -> dict[str, str]:
        cta = model.footprint(self.problem, config, self.gpu)
        if isinstance(config, Mma | Stationary):
            layout = f"tensor cores, {config.warps} warps along the sum"
        elif isinstance(config, Diagonal):
            layout = f"tensor cores, {cta.occupancy.threads} lanes x {self.problem.vector} wide"
        else:
            layout = f"{config.rows} rows x {config.lanes} lanes x {self.problem.vector} wide"
        return {
            "layout": layout,
            "tile": f"{self.m} x {cta.columns} outputs, in {cta.steps} steps of {cta.step_depth}",
            "prefetch": "yes" if config.prefetch else "no",
            **cta.occupancy.explain(),
        }
