"""The GEMM rule."""

from tvm import tirx

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm.identified import match_identified
from tirsched.schedules._gemm.problem import Gemm
from tirsched.schedules._gemm.q4 import Q4Case, case_for
from tirsched.schedules._gemv.rule import MAX_ROWS, gemv_branches
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._product.match import match_product
from tirsched.schedules._product.stages import require
from tirsched.schedules._rule import Branch, Rule
from tirsched.tir_kernels._quantize import FP8

# A symbolic row count gets a kernel for each of these bounds; the last has no limit.
_ROW_BUCKETS = (64, 128, 256, 512, 1024, 4096)
_NARROW_BUCKETS = (16, 32)  # with int4 weights, where the rows are a tile's columns


class GEMM(Rule):
    """16-bit products with over eight rows or a symbolic count, and the low precisions."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        identified = match_identified(func)
        gemm = identified or Gemm(match_product(func).for_gpu())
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
            return [Branch(product.given(True), case_for(gemm, ceil_div(rows, groups), gpu))]
        few = [] if identified else gemv_branches(product, gpu, unbounded=False)
        transposed = gemm.int4 or isinstance(case_for(gemm, 1, gpu), Q4Case)
        buckets = (*_NARROW_BUCKETS, *_ROW_BUCKETS) if transposed else _ROW_BUCKETS
        bounds = [size <= m * groups for m in buckets[:-1]] + [True]
        return few + [
            Branch(product.given(bound), case_for(gemm, m, gpu))
            for bound, m in zip(bounds, buckets, strict=True)
        ]
