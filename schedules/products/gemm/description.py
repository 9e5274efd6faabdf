"""A product as the tensor cores take it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.analysis.product.description import Output, Product
from tirsched.schedules.analysis.product.parts import Part, parts_of
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.case import SYMBOLIC
from tirsched.schedules.core.runs import dense_along, is_constant_over
from tirsched.schedules.products.gemm.formulas import Formulas, formulas_of
from tirsched.schedules.products.gemm.problem import Fusion, Problem
from tirsched.schedules.tiles import tma
from tirsched.schedules.tiles.formats import FORMATS
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Factor
from tirsched.schedules.tiles.formats.fp8 import Fp8
from tirsched.schedules.tiles.scheduler import GroupedTiling, Tiling
from tirsched.tir_kernels._integers import power_of_two
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK, INT4_GROUPS

_GRAIN = 32  # columns, of which the narrowest tile of either form has a whole number


@dataclass(frozen=True)
class Gemm:
    """A tile's rows follow the left operand, and its columns the right one.

    The activations are on the left, unless the weights are packed or the two are `swapped`.
    """

    product: Product
    activations: Factor
    weights: Factor
    counts: Buffer | None  # of a grouped product: it deals the rows out to the batch
    swapped: bool = False

    @staticmethod
    def of(product: Product, counts: Buffer | None) -> "Gemm | None":
        """`None` if the tensor cores have no kernel for these operands."""
        found = {one: gemm for one in product.readings() if (gemm := _in_formats(one, counts))}
        # Where GEMV has the format too, both must agree on which side the rows are.
        gemm_only = (gemm for gemm in found.values() if not gemm.weights.format.streams(gemm.dtype))
        return next(gemm_only, None) or found.get(product)

    @property
    def weights_left(self) -> bool:
        return self.weights.format.packed or self.swapped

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

    @cached_property
    def parts(self) -> list[Part]:
        """Of weights that lie in several tensors, if each can be copied as it lies."""
        product = self.product
        parts = (
            parts_of(product.w, product.columns) if isinstance(self.weights.format, Dense) else []
        )
        along = (part.columns if self.right_transposed else product.depth for part in parts)
        plain = all(map(dense_along, (part.restricted(product.w) for part in parts), along))
        return (
            parts
            if plain and not product.gate and all(p.first % _GRAIN == 0 for p in parts)
            else []
        )

    @cached_property
    def right_matrices(self) -> list[list[tuple[Expr, Axes]]]:
        """For each part, and then for each sum: the right operand's element, and its columns."""
        if self.parts:
            return [[(part.restricted(self.product.w), part.columns)] for part in self.parts]
        values = [self.right.values, *(self.product.gate or ())[1:]]
        return [[(value, self.output.columns) for value in values]]

    @property
    def totals(self) -> list[Var]:
        return [self.product.total, *(self.product.gate or ())[:1]]

    def in_part(self, number: int, column: Expr) -> Expr:
        ends = [column < later.first for later in self.parts[number + 1 : number + 2]]
        return ex.all_of([number == 0 or column >= self.parts[number].first, *ends])

    def each_part(self, column: Expr) -> Iterator[tuple[int, Expr]]:
        """Each part's number and `column` within it, under the condition that it lies there."""
        if not self.parts:
            yield 0, column
        for at, part in enumerate(self.parts):
            with code.when(self.in_part(at, column)):
                yield at, column - part.first

    @property
    def suits_gemv(self) -> bool:
        return self.counts is None and self.weights.format.streams(self.dtype)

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
    def layouts(self) -> list[tma.Layout | None]:
        """Of the left operand and then of `right_matrices`, where TMA can address them."""

        def layout(bits: int, value: Expr, rows: Axes, columns: Axes) -> tma.Layout | None:
            return (
                tma.layout_in_items(value, rows)
                if bits < 16
                else tma.layout_of(value, rows, columns)
            )

        depth, order = self.output.depth, -1 if self.right_transposed else 1
        right = (
            layout(self.right.format.bits, value, *(columns, depth)[::order])
            for value, columns in itertools.chain(*self.right_matrices)
        )
        return [layout(self.left.format.bits, self.left.values, self.output.rows, depth), *right]

    @cached_property
    def formulas(self) -> Formulas:
        return formulas_of(self.output, self.totals, self.parts)

    def tiling(self, rows: int, columns: int, band: int) -> Tiling:
        """`columns` counts those of both sums, if there are two."""
        sizes = (self.output.batch.size, self.output.rows.size, self.output.columns.size)
        columns //= len(self.totals)
        if self.counts is None:
            # Neighbouring CTAs should read the same weights, which L2 then sends only once.
            return Tiling(*sizes, rows, columns, band, bands_of_columns=self.swapped)
        return GroupedTiling(*sizes, rows, columns, band, self.counts)

    def describe(self, m: int) -> Problem:
        return Problem(
            m=power_of_two(m),
            n=ex.static(self.product.columns.size * len(self.totals)) or SYMBOLIC,
            k=self.product.k,
            dtype=self.dtype,
            batch=ex.static(self.product.batch.size) or SYMBOLIC,
            layout="kn" if self.right_transposed else "nk",
            tma=None not in self.layouts,
            grouped=self.counts is not None,
            weights=self.weights.format,
            fusion=Fusion(
                len(self.totals),
                math.gcd(*(part.first for part in self.parts)),
                *self.formulas.cost,
            ),
        )


def _in_formats(product: Product, counts: Buffer | None) -> Gemm | None:
    x, depth = product.x, product.depth
    activations = Fp8.match(x, depth, FP8) or Dense.match(x, depth, ex.dtype_of(x))
    if activations is None or product.folds:
        return None
    dtype = ex.dtype_of(activations.values)
    matches = filter(
        None, (one.match(product.w, depth, dtype) for one in FORMATS if one.gemm_kernel)
    )
    return next(filter(_has_kernel, (Gemm(product, activations, w, counts) for w in matches)), None)


def _has_kernel(gemm: Gemm) -> bool:
    activations, weights, product = gemm.activations, gemm.weights, gemm.product
    if gemm.dtype == FP8 and None in gemm.layouts:  # only the Hopper form multiplies fp8
        return False
    if product.gate:
        along = product.columns if gemm.right_transposed else product.depth
        matrices = product.w, product.gate[1]
        alike = all(dense_along(w, along) and ex.dtype_of(w) == gemm.dtype for w in matrices)
        return alike and isinstance(activations.format, Dense)
    if gemm.weights_left:
        plain = gemm.dtype == FP8 or dense_along(activations.values, product.depth)
        return plain and not activations.scales and weights.format.group in INT4_GROUPS
    by_block = (is_constant_over(scale, product.columns, FP8_BLOCK) for scale in weights.scales)
    return activations.format == weights.format and all(by_block)
