"""A product as the tensor cores take it."""

from dataclasses import dataclass
from functools import cached_property

from tvm.tirx import Buffer

from tirsched.schedules.analysis.product.description import Output, Product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.case import SYMBOLIC
from tirsched.schedules.core.runs import dense_along, is_constant_over
from tirsched.schedules.products.gemm.problem import Problem
from tirsched.schedules.tiles import tma
from tirsched.schedules.tiles.formats import FORMATS
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Factor
from tirsched.schedules.tiles.formats.fp8 import Fp8
from tirsched.schedules.tiles.scheduler import GroupedTiling, Tiling
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK, INT4_GROUPS


@dataclass(frozen=True)
class Gemm:
    """A tile's rows follow the left operand, and its columns the right one.

    The activations are on the left, unless the weights are packed.
    """

    product: Product
    activations: Factor
    weights: Factor
    counts: Buffer | None  # of a grouped product: it deals the rows out to the batch

    @staticmethod
    def of(product: Product, counts: Buffer | None) -> "Gemm | None":
        """`None` if the tensor cores have no kernel for these operands."""
        found = {one: gemm for one in product.readings() if (gemm := _in_formats(one, counts))}
        # Where GEMV has the format too, both must agree on which side the rows are.
        gemm_only = (gemm for gemm in found.values() if not gemm.weights.format.gemv_kernel)
        return next(gemm_only, None) or found.get(product)

    @property
    def weights_left(self) -> bool:
        return self.weights.format.packed

    @property
    def left(self) -> Factor:
        return self.weights if self.weights_left else self.activations

    @property
    def right(self) -> Factor:
        return self.activations if self.weights_left else self.weights

    @cached_property
    def output(self) -> Output:
        """With the tiles' rows and columns."""
        return self.product.transposed() if self.weights_left else self.product

    @property
    def dtype(self) -> str:
        """What the tensor cores multiply."""
        return ex.dtype_of(self.activations.values)

    @cached_property
    def right_transposed(self) -> bool:
        """Whether the right operand lies [k, n]."""
        return isinstance(self.weights.format, Dense) and self.product.weight_run()[0] == "kn"

    @property
    def suits_contraction_rule(self) -> bool:
        """Whether the left operand lies [k, m], which only that rule reads in whole pieces.

        It cannot split a sum, so it needs many outputs beside the sum's length.
        """
        product, left = self.product, self.activations.values
        outputs = ex.static(product.rows.size * product.columns.size) or 0
        plain = isinstance(self.weights.format, Dense) and self.counts is None
        return plain and dense_along(left, product.rows) and outputs >= 64 * product.k

    @cached_property
    def layouts(self) -> tuple[tma.Layout | None, tma.Layout | None]:
        """Of the left and the right operand, where TMA can address them."""

        def layout(factor: Factor, rows: Axes, columns: Axes) -> tma.Layout | None:
            if factor.format.bits < 16:
                return tma.layout_in_items(factor.values, rows)
            return tma.layout_of(factor.values, rows, columns)

        output = self.output
        axes = (output.columns, output.depth)[:: -1 if self.right_transposed else 1]
        return layout(self.left, output.rows, output.depth), layout(self.right, *axes)

    def tiling(self, rows: int, columns: int, band: int) -> Tiling:
        sizes = (self.output.batch.size, self.output.rows.size, self.output.columns.size)
        if self.counts is None:
            return Tiling(*sizes, rows, columns, band)
        return GroupedTiling(*sizes, rows, columns, band, self.counts)

    def describe(self, m: int) -> Problem:
        return Problem(
            m=power_of_two(m),
            n=ex.static(self.product.columns.size) or SYMBOLIC,
            k=self.product.k,
            dtype=self.dtype,
            batch=ex.static(self.product.batch.size) or SYMBOLIC,
            layout="kn" if self.right_transposed else "nk",
            tma=None not in self.layouts,
            grouped=self.counts is not None,
            weights=self.weights.format,
        )


def _in_formats(product: Product, counts: Buffer | None) -> Gemm | None:
    x, depth = product.x, product.depth
    activations = Fp8.match(x, depth, FP8) or Dense.match(x, depth, ex.dtype_of(x))
    if activations is None:
        return None
    dtype = ex.dtype_of(activations.values)
    matches = filter(None, (one.match(product.w, depth, dtype) for one in FORMATS))
    return next(filter(_has_kernel, (Gemm(product, activations, w, counts) for w in matches)), None)


def _has_kernel(gemm: Gemm) -> bool:
    activations, weights, product = gemm.activations, gemm.weights, gemm.product
    if gemm.dtype == FP8 and None in gemm.layouts:  # only the Hopper form multiplies fp8
        return False
    if gemm.weights_left:
        plain = gemm.dtype == FP8 or dense_along(activations.values, product.depth)
        return plain and not activations.scales and weights.format.group in INT4_GROUPS
    by_block = (is_constant_over(scale, product.columns, FP8_BLOCK) for scale in weights.scales)
    return activations.format == weights.format and all(by_block)
