"""The rule for matrix products. It gives a few rows to GEMV, and more to GEMM."""

import itertools
from collections.abc import Sequence
from typing import cast

from tvm import tirx

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.analysis.product.grouped import match_grouped
from tirsched.schedules.analysis.product.match import match_product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.choice import Lookup, stored_choice
from tirsched.schedules.core.declined import Declined, Unsupported, require
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.labels import is_made_by
from tirsched.schedules.core.rule import TemplateRule
from tirsched.schedules.products.gemm.case import GemmCase
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.long_sums import LongSumCase, best_parts
from tirsched.schedules.products.gemm.unpacking import (
    MOST_STREAMED,
    UnpackingCase,
    is_worth_unpacking,
)
from tirsched.schedules.products.gemv.case import GemvCase
from tirsched.schedules.products.gemv.problem import Stationary
from tirsched.schedules.products.gemv.weights import direct_weights
from tirsched.tir_kernels._integers import ceil_div, power_of_two
from tirsched.tir_kernels._products.gemv import MAX_ROWS
from tirsched.tir_kernels._products.quantize import FP8
from tirsched.tir_kernels._spec import KERNELS

# A symbolic row count gets a kernel for each of these bounds. The last has no limit.
_GEMV_BOUNDS = (1, 4, MAX_ROWS)
_GEMM_BOUNDS = (64, 128, 256, 512, 1024, 4096)
# Weights that no GEMM reads stay with GEMV until its passes cost as much as unpacking them once.
_STREAMED_BOUNDS, _MOST_AT_ONCE = (16, MOST_STREAMED), 32
_STATIONARY_BOUND = 16  # the most rows whose activations fit in registers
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
        weights = direct_weights(product)
        if gemm and not (gemm.suits_gemv and (weights or not (gemm.parts or product.gate))):
            return _by_gemm(gemm, gpu, self._lookup)
        require(weights or not product.gate, "its two products' weights are not plain matrices")
        require(weights or not product.folds, "its norm or its weights cannot be read in vectors")
        only_streams = weights is not None and not weights.format.gemm_kernel
        bounds = (*_GEMV_BOUNDS, *_STREAMED_BOUNDS * only_streams)
        if gemm and weights and weights.format.packed and (rows or 0) <= _STATIONARY_BOUND:
            if not self._keeps_gemm(gemm, rows or _STATIONARY_BOUND, gpu):
                bounds = (*bounds, _STATIONARY_BOUND)
            elif rows:
                return _by_gemm(gemm, gpu, self._lookup)
        if rows is not None and rows <= bounds[-1]:
            return [Branch(product.given(True), _gemv_case(product, rows, gpu))]
        if gemm is None:
            if rows is not None:
                raise Declined(obstacle)
            *few, last = _by_gemv(
                product, bounds, gpu
            )  # the last takes any number, eight at a time
            return [*few, last._replace(condition=product.given(True))]
        branches = _by_gemm(gemm, gpu, self._lookup)
        if gemm.suits_contraction_rule and not stored_choice(branches[0], self._lookup):
            raise Declined("its left operand is transposed")
        many = [branch for branch in branches if rows or cast(GemmCase, branch.case).m > bounds[-1]]
        return ([] if rows else _by_gemv(product, bounds, gpu)) + many

    def _keeps_gemm(self, gemm: Gemm, rows: int, gpu: Gpu) -> bool:
        """For a few rows on packed weights: a record decides, and else the layout that GEMV has."""
        few = _gemv_case(gemm.product, rows, gpu)
        cases = few, GemmCase(gemm, rows, gpu)
        own, other = (stored_choice(Branch(None, case), self._lookup) for case in cases)
        if own or other:
            return not own
        return rows > MAX_ROWS and not isinstance(few.candidates()[0], Stationary)


def _by_gemv(product: Product, bounds: Sequence[int], gpu: Gpu) -> list[Branch]:
    rows = product.rows.size
    return [Branch(product.given(rows <= m), _gemv_case(product, m, gpu)) for m in bounds]


def _gemv_case(product: Product, rows: int, gpu: Gpu) -> GemvCase:
    return GemvCase(product, min(power_of_two(rows), _MOST_AT_ONCE), gpu)


def _by_gemm(gemm: Gemm, gpu: Gpu, lookup: Lookup) -> list[Branch]:
    def case(m: int, has_no_limit: bool = False, above: int = 0) -> GemmCase:
        plain = GemmCase(gemm, m, gpu, has_no_limit, above)
        if is_worth_unpacking(plain):
            is_tuned = gemm.weights.format.packed and stored_choice(Branch(None, plain), lookup)
            return plain if is_tuned else UnpackingCase.of(plain)
        parts = best_parts(plain)
        is_whole = parts == 1 or stored_choice(Branch(None, plain), lookup)
        return plain if is_whole else LongSumCase.of(plain, parts)

    rows, given = gemm.product.rows.size, gemm.output.given
    groups = 1 if gemm.counts is None else int(gemm.product.batch.size)
    if count := ex.static(rows):
        return [Branch(given(True), case(ceil_div(count, groups)))]
    bounds = (*_PACKED_BOUNDS, *_GEMM_BOUNDS) if gemm.weights.format.packed else _GEMM_BOUNDS
    return [
        Branch(given(m == bounds[-1] or rows <= m * groups), case(m, m == bounds[-1], above))
        for above, m in itertools.pairwise([0, *bounds])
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
