"""The GEMM rule."""

from dataclasses import dataclass
from functools import cached_property

from tvm import s_tir, tirx

from tirsched.schedules import _blocks as blocks
from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm import ampere, hopper, model
from tirsched.schedules._gemm.identified import match_identified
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
from tirsched.tir_kernels._arguments import IDENTITY
from tirsched.tir_kernels._quantize import FP8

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
                hopper.Kernel(self.gemm, self.problem, config, self.gpu).emit()
            else:
                resident = model.occupancy(self.problem, self.m, config, self.gpu).ctas_per_sm
                ampere.Kernel(self.gemm, self.problem, config, self.gpu, resident).emit()
        kernel = blocks.sequence(statements)
        if IDENTITY in self.gemm.product.func.attrs:  # checked whole, where no intrinsic can be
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
            "registers": f"{model.registers(self.problem, config)} (model) of {limit}",
            "CTAs": f"{ctas} for {use.tiles // config.split} tiles",
        }


class GEMM(Rule):
    """16-bit products with over eight rows or a symbolic count, and the low precisions."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        identified = match_identified(func)
        gemm = identified or Gemm(match_product(func))
        product = gemm.product
        types = {ex.dtype_of(product.x), ex.dtype_of(product.w)}
        require(
            identified or types in ({"float16"}, {"bfloat16"}),
            "the operands are not of one 16-bit type",
        )
        if gemm.dtype == FP8 and not gpu.hopper:
            # Declining would hand it to stock rules, which use no tensor cores for it.
            raise ValueError(
                f"fp8 products need the tensor cores of sm_90, and the target is sm_{gpu.arch}"
            )
        size, groups = gemm.tokens, 1 if gemm.counts is None else int(product.batch.size)
        rows = ex.static(size)
        if rows is not None:
            require(identified or rows > MAX_ROWS, f"it has at most {MAX_ROWS} rows")
            return [Branch(product.given(True), GemmCase(gemm, ceil_div(rows, groups), gpu))]
        few = [] if identified else gemv_branches(product, gpu, unbounded=False)
        buckets = (16, 32, *_ROW_BUCKETS) if gemm.int4 else _ROW_BUCKETS
        bounds = [size <= m * groups for m in buckets[:-1]] + [True]
        return few + [
            Branch(product.given(bound), GemmCase(gemm, m, gpu))
            for bound, m in zip(bounds, buckets, strict=True)
        ]
