"""q4f16_1 weights with many rows: dequantised on the way to shared memory, or in registers."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from tirsched.schedules._gemm.case import GemmCase
from tirsched.schedules._gemm.model import Config
from tirsched.schedules._gemm.problem import Gemm, Int4, Mma, Problem, Wgmma
from tirsched.schedules._hardware import Gpu
from tirsched.schedules._product.operands import dense_along, q4_weights
from tirsched.tir_kernels._quantize import INT4_GROUPS


@dataclass(frozen=True)
class Q4Case(GemmCase):
    unpacked: GemmCase  # the same product as an int4 one

    @cached_property
    def problem(self) -> Problem:
        group = self.unpacked.problem.int4_group
        return dataclasses.replace(self.gemm.describe(self.m), q4_group=group)

    def _case(self, config: Config) -> GemmCase:
        in_registers = isinstance(config, Wgmma) or config.unpack
        return self.unpacked if in_registers else GemmCase(self.gemm, self.m, self.gpu)

    def candidates(self) -> list[Config]:
        """All unpack in registers. The slower form is only ever chosen by a stored record."""
        return [
            dataclasses.replace(config, unpack=1) if isinstance(config, Mma) else config
            for config in self.unpacked.candidates()
        ]

    def fits(self, config: Config) -> bool:
        return self._case(config).fits(config)

    def checks(self, config: Config) -> list[tirx.Stmt]:
        return self._case(config).checks(config)

    def kernel(self, config: Config) -> tirx.Stmt:
        return self._case(config).kernel(config)

    def explain(self, config: Config) -> dict[str, str]:
        case = self._case(config)
        weights = "unpacked in registers" if case.gemm.int4 else "dequantised one by one"
        return {**case.explain(config), "weights": weights}


def case_for(gemm: Gemm, m: int, gpu: Gpu) -> GemmCase:
    product, q4 = gemm.product, q4_weights(gemm.product)
    if q4 is None or q4.group not in INT4_GROUPS or not dense_along(product.x, product.depth):
        return GemmCase(gemm, m, gpu)
    transposed = dataclasses.replace(
        product, rows=product.columns, columns=product.rows, x=q4.words, w=product.x
    )
    int4 = Int4(q4.scales, None, q4.group, excess=q4.zero)
    return Q4Case(gemm, m, gpu, GemmCase(Gemm(transposed, int4=int4), m, gpu))
