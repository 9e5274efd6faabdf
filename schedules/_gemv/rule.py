"""The GEMV rule."""

from dataclasses import dataclass
from functools import cached_property

from tvm import s_tir, tirx

from tirsched.schedules._checks import tile_check
from tirsched.schedules._expr import static
from tirsched.schedules._gemv import model
from tirsched.schedules._gemv.diagonal import schedule_diagonal
from tirsched.schedules._gemv.lanes import schedule_lanes
from tirsched.schedules._gemv.mma import schedule_mma
from tirsched.schedules._gemv.model import Config
from tirsched.schedules._gemv.problem import Diagonal, Lanes, Mma, Problem, describe
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._product.description import Product
from tirsched.schedules._product.match import match_product
from tirsched.schedules._product.stages import require
from tirsched.schedules._rule import Branch, Case, Rule

MAX_ROWS = 8


@dataclass(frozen=True)
class GemvCase(Case[Config]):
    product: Product
    m: int
    gpu: Gpu
    config_types = (Lanes, Mma, Diagonal)

    @cached_property
    def problem(self) -> Problem:
        return describe(self.product, self.m)

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        product, columns = self.product, model.footprint(self.problem, config, self.gpu).columns
        across = ceil_div(product.columns.size, columns)
        return [tile_check(product.batch.size * ceil_div(product.rows.size, self.m) * across)]

    def schedule(self, config: Config) -> s_tir.Schedule:
        if isinstance(config, Mma):
            return schedule_mma(self.product, self.problem, config, self.gpu)
        if isinstance(config, Diagonal):
            return schedule_diagonal(self.product, self.problem, config, self.gpu)
        return schedule_lanes(self.product, self.problem, config, self.gpu)

    def explain(self, config: Config) -> dict[str, str]:
        cta = model.footprint(self.problem, config, self.gpu)
        if isinstance(config, Mma):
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


def gemv_branches(product: Product, gpu: Gpu, unbounded: bool) -> list[Branch]:
    """With `unbounded`, the last kernel takes any number of rows, eight at a time."""
    rows = static(product.rows.size)
    if rows is None:
        bounds = [(product.rows.size <= m, m) for m in (1, 4)] + [
            (unbounded or product.rows.size <= MAX_ROWS, MAX_ROWS)
        ]
    else:
        bounds = [(True, min(1 << (rows - 1).bit_length(), MAX_ROWS))]
    return [Branch(product.given(bound), GemvCase(product, m, gpu)) for bound, m in bounds]


class GEMV(Rule):
    """Products with at most eight rows, or a symbolic count."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        product = match_product(func).for_gpu()
        require((static(product.rows.size) or 1) <= MAX_ROWS, f"it has over {MAX_ROWS} rows")
        return gemv_branches(product, gpu, unbounded=True)
