"""The GEMM rule."""

from dataclasses import dataclass
from functools import cached_property

from tvm import s_tir, tirx

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm import ampere, hopper, model
from tirsched.schedules._gemm.grouped import match_grouped
from tirsched.schedules._gemm.model import Config
from tirsched.schedules._gemm.problem import Gemm, Mma, Problem, Wgmma
from tirsched.schedules._gemv.rule import MAX_ROWS, gemv_branches
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._product.match import match_product
from tirsched.schedules._product.stages import require
from tirsched.schedules._rule import Branch, Case, Rule
from tirsched.schedules._tiles import code, ring
from tirsched.schedules._tiles.order import fewest_workers
from tirsched.schedules._tiles.tensorize import tensorize_product

# A symbolic row count gets a kernel for each of these bounds; the last has no limit.
_ROW_BUCKETS = (64, 128, 256, 512, 1024, 4096)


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

    def schedule(self, config: Config) -> s_tir.Schedule:
        with code.recording() as statements:
            if isinstance(config, Wgmma):
                hopper.Kernel(self.gemm, config, self.gpu).emit()
            else:
                resident = model.occupancy(self.problem, self.m, config, self.gpu).ctas_per_sm
                ampere.Kernel(self.gemm, config, self.gpu, resident).emit()
        kernel = blocks.sequence(statements)
        if self.problem.grouped:  # its loop bounds are data, which no intrinsic can describe
            return s_tir.Schedule(blocks.with_body(self.gemm.product.func, kernel))
        return tensorize_product(self.gemm.product, kernel)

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
        limit = ring.consumer_registers(config.warpgroups)
        return {
            "form": f"Hopper: TMA, and wgmma in {config.warpgroups} warpgroups",
            **facts,
            "multicast": f"{config.cluster_rows} x {config.cluster_columns} CTAs",
            **use.explain(),
            "registers": f"{model.registers(config)} (model) of {limit}",
            "CTAs": f"{ctas} for {use.tiles // config.split} tiles",
        }


class GEMM(Rule):
    """Products of 16-bit operands with more than eight rows, or a symbolic count."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        gemm = match_grouped(func) or Gemm(match_product(func))
        product = gemm.product
        types = {ex.dtype_of(product.x), ex.dtype_of(product.w)}
        require(types in ({"float16"}, {"bfloat16"}), "the operands are not of one 16-bit type")
        grouped = gemm.counts is not None
        size, groups = product.rows.size, int(product.batch.size) if grouped else 1
        rows = ex.static(size)
        if rows is not None:
            require(grouped or rows > MAX_ROWS, f"it has at most {MAX_ROWS} rows")
            return [Branch(product.given(True), GemmCase(gemm, ceil_div(rows, groups), gpu))]
        few = [] if grouped else gemv_branches(product, gpu, unbounded=False)
        bounds = [size <= m * groups for m in _ROW_BUCKETS[:-1]] + [True]
        return few + [
            Branch(product.given(bound), GemmCase(gemm, m, gpu))
            for bound, m in zip(bounds, _ROW_BUCKETS, strict=True)
        ]
