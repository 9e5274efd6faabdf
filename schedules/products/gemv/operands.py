"""Loads of weights and activations that land in registers as `mma` wants its operands.

A sum may take its terms in any order. So each lane multiplies whichever 16 bytes of weights it
loaded, and picks the activations to match: no shared memory lies between, and no repacking.
"""

import dataclasses
import functools
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.products.gemv.weights import direct_weights, row_loads
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.formats.format import Factor, Piece
from tirsched.schedules.tiles.launch import Cta
from tirsched.schedules.tiles.mma import multiply_pieces


class Operands:
    def __init__(self, product: Product, b: Expr, cta: Cta) -> None:
        """Waits for the previous kernel. Expert ids are then read once, not before every load."""
        weights, ids = direct_weights(product), ex.loads([w.indices for w in ex.loads(product.w)])
        assert weights is not None
        scales = [factor.scales for factor in weights.factors]
        cta.await_previous_kernel(buffers_of([product.result, ids, scales, row_loads(product)[1]]))
        self._ids = {load: code.variable("id", product.at(load, b)) for load in ids}
        self.product, self._b = (
            dataclasses.replace(product, result=self._with_ids(product.result)),
            b,
        )
        self._format, self._parts, self._dtype = (
            weights.format,
            weights.parts,
            ex.dtype_of(product.x),
        )

    def _with_ids(self, value: Expr) -> Expr:
        for load, register in self._ids.items():
            value = ex.replace_load(value, load, register)
        return value

    def load_weights(self, pieces: list[Piece], column: Expr, depth: Value, total: int = 0) -> None:
        """For the format's `lane_columns` from `column` on, of the sum with that number."""

        def at(factor: Factor, first: Expr, across: int, along: int) -> list[Expr]:
            loads = map(self._with_ids, (factor.values, *factor.scales))
            return [self.product.at(x, self._b, j=first + across, k=depth + along) for x in loads]

        for part in self._parts:
            with code.when(part.holds(column)):
                own = functools.partial(at, part.factors[total], column - part.first)
                self._format.load_pieces(pieces, own)

    def activations(
        self, row: Value, depth: Value, present: Expr | bool
    ) -> Callable[[int], list[Expr]]:
        """From an index to the four pairs for `vector_pairs`, of the piece at `depth`."""
        product = self.product

        @functools.cache
        def eight(index: int) -> list[Expr]:
            x, k = code.registers("x", 4, fill=0), depth + index * 8
            with code.when(present if product.k % self._format.piece == 0 else k < product.k):
                memory.load_global(x, product.at(product.x, self._b, i=row, k=k))
            return x

        return functools.partial(self._format.activation_pairs, eight)

    def pairs(self, eights: list[list[Expr]]) -> Callable[[int], list[Expr]]:
        """The same, for a piece's activations that are in registers."""
        return functools.partial(self._format.activation_pairs, eights.__getitem__)

    def multiply(
        self, lines: list[Piece], index: int, rows: list[tuple[list[Expr], list[Expr]]]
    ) -> None:
        """Adds the `index`-th pairs of two pieces to each of some `(sums, activations)`."""
        upper, lower = (self._format.vector_pairs(self._dtype, piece, index) for piece in lines)
        multiply_pieces(self._dtype, upper, lower, rows)


def clamped(name: str, index: Expr, size: Expr) -> Expr:
    """Past the edge a lane repeats the last row, whose result is then dropped."""
    return code.variable(name, tirx.min(index, ex.i32(size - 1)))
