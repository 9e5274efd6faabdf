"""The rule for matrix products. It gives a few rows to GEMV, and more to GEMM."""

from tvm import tirx

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.analysis.product.grouped import match_grouped
from tirsched.schedules.analysis.product.match import match_product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.choice import stored_choice
from tirsched.schedules.core.declined import Declined, Unsupported, require
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import is_made_by
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.products.gemm.case import GemmCase
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemv.case import GemvCase
from tirsched.tir_kernels._integers import ceil_div, power_of_two
from tirsched.tir_kernels._products.gemv import MAX_ROWS
from tirsched.tir_kernels._products.quantize import FP8
from tirsched.tir_kernels._spec import KERNELS

# A symbolic row count gets a kernel for each of these bounds. The last has no limit.
_GEMV_BOUNDS = (1, 4, MAX_ROWS)
_GEMM_BOUNDS = (64, 128, 256, 512, 1024, 4096)
_PACKED_BOUNDS = (16, 32)  # packed weights make the rows a tile's columns, which can be this few


class Products(TemplateRule):
    """One sum of products with element-wise work around it, and the grouped products."""

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        product, counts = match_grouped(func) or (match_product(func).for_gpu(), None)
        gemm, rows = Gemm.of(product, counts), ex.static(product.rows.size)
        obstacle = "the operands are not of one 16-bit type, or in a format of `tir_kernels`"
        if gemm and gemm.dtype == FP8 and not gpu.hopper:
            obstacle = (
                f"fp8 products need the tensor cores of sm_90, and the target is sm_{gpu.arch}"
            )
            # Our own kernel must not end up with stock rules, which use no tensor cores for it.
            if _is_ours(func, GemmCase(gemm, 1, gpu)):
                raise Unsupported(obstacle)
            gemm = None
        if gemm and not gemm.suits_gemv:
            return _by_gemm(gemm, gpu)
        require(not product.gate, "its two products' weights are not plain 16-bit matrices")
        if rows is not None and rows <= MAX_ROWS:
            return [Branch(product.given(True), GemvCase(product, power_of_two(rows), gpu))]
        if gemm is None:
            if rows is not None:
                raise Declined(obstacle)
            *few, last = _by_gemv(product, gpu)  # the last takes any number, eight at a time
            return [*few, last._replace(condition=product.given(True))]
        branches = _by_gemm(gemm, gpu)
        if gemm.suits_contraction_rule and not stored_choice(branches[0], self._lookup):
            raise Declined("its left operand is transposed")
        return ([] if rows else _by_gemv(product, gpu)) + branches


def _by_gemv(product: Product, gpu: Gpu) -> list[Branch]:
    rows = product.rows.size
    return [Branch(product.given(rows <= m), GemvCase(product, m, gpu)) for m in _GEMV_BOUNDS]


def _by_gemm(gemm: Gemm, gpu: Gpu) -> list[Branch]:
    rows, given = gemm.product.rows.size, gemm.output.given
    groups = 1 if gemm.counts is None else int(gemm.product.batch.size)
    if count := ex.static(rows):
        return [Branch(given(True), GemmCase(gemm, ceil_div(count, groups), gpu))]
    bounds = (*_PACKED_BOUNDS, *_GEMM_BOUNDS) if gemm.weights.format.packed else _GEMM_BOUNDS
    return [
        Branch(
            given(m == bounds[-1] or rows <= m * groups), GemmCase(gemm, m, gpu, m == bounds[-1])
        )
        for m in bounds
    ]


def _is_ours(func: tirx.PrimFunc, case: GemmCase) -> bool:
    kernel, arguments = case.stand_in()
    spec, product = KERNELS[kernel], case.gemm.product
    arguments |= {"m": ex.static(product.rows.size), "batch": ex.static(product.batch.size)}
    # With a single block along the sum, block scales have been read as those of rows.
    return case.gemm.counts is not None or any(
        is_made_by(func, spec, spec.known(arguments | scales))
        for scales in ({}, {"scales": "block"})
    )
