"""One kernel of a GEMM: its candidates, and its schedule."""

from dataclasses import dataclass
from functools import cached_property

from tvm import s_tir, tirx

from tirsched.schedules import _blocks as blocks
from tirsched.schedules._checks import tile_check
from tirsched.schedules._gemm import ampere, hopper, model
from tirsched.schedules._gemm.model import Config
from tirsched.schedules._gemm.problem import Gemm, Mma, Problem, Wgmma
from tirsched.schedules._hardware import Gpu
from tirsched.schedules._rule import Case
from tirsched.schedules._tiles import code, ring
from tirsched.schedules._tiles.order import fewest_workers


@dataclass(frozen=True)
class GemmCase(Case[Config]):
    gemm: Gemm
    m: int  # the row count to rank tiles for
    gpu: Gpu
    config_types = (Wgmma, Mma)

    @cached_property
    def problem(self) -> Problem:
        return self.gemm.describe(self.m)

    def candidates(self) -> list[Config]:
        return model.candidates(self.problem, self.m, self.gpu)

    def fits(self, config: Config) -> bool:
        return model.fits(self.problem, config, self.gpu)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        return [tile_check(self.gemm.tiling(config.rows, config.columns, config.band).most_tiles)]

    def kernel(self, config: Config) -> tirx.Stmt:
        with code.recording() as statements:
            if isinstance(config, Wgmma):
                spared = model.producer_registers(self.problem, config)
                hopper.Kernel(self.gemm, self.problem, config, self.gpu, spared).emit()
            else:
                resident = model.occupancy(self.problem, self.m, config, self.gpu).ctas_per_sm
                ampere.Kernel(self.gemm, self.problem, config, self.gpu, resident).emit()
        return blocks.sequence(statements)

    def schedule(self, config: Config) -> s_tir.Schedule:
        return s_tir.Schedule(blocks.with_body(self.gemm.product.func, self.kernel(config)))

    def explain(self, config: Config) -> dict[str, str]:
        use = model.occupancy(self.problem, self.m, config, self.gpu)
        facts = {
            "tile": f"{config.rows} x {config.columns} x {config.depth}",
            "stages": str(config.stages),
        }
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
        limit = ring.consumer_registers(
            config.warpgroups, model.producer_registers(self.problem, config)
        )
        return {
            "form": f"Hopper: TMA, and wgmma in {config.warpgroups} warpgroups",
            **facts,
            "multicast": f"{config.cluster_rows} x {config.cluster_columns} CTAs",
            **use.explain(),
            "registers": f"{model.registers(self.problem, config)} (model) of {limit}",
            "CTAs": f"{ctas} for {use.tiles // config.split} tiles",
        }
