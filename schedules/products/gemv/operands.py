"""Loads of weights and activations that land in registers as `mma` wants its operands.

A sum may take its terms in any order. So each lane multiplies whichever 16 bytes of weights it
loaded, and picks the activations to match: no shared memory lies between, and no repacking.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.products.gemv.problem import direct_weights
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.schedules.tiles.launch import Cta
from tirsched.schedules.tiles.mma import mma


class Operands:
    def __init__(self, product: Product, b: Expr, cta: Cta) -> None:
        """Waits for the previous kernel. Expert ids are then read once, not before every load."""
        weights, ids = direct_weights(product), ex.loads([w.indices for w in ex.loads(product.w)])
        assert weights is not None
        cta.await_previous_kernel(buffers_of([product.result, ids, weights.scales]))
        loads, result = [weights.values, *weights.scales], product.result
        for load in ids:
            value = code.variable("id", product.at(load, b))
            result, *loads = (ex.replace_load(one, load, value) for one in (result, *loads))
        self.product, self._b = dataclasses.replace(product, result=result), b
        self._format, self._loads, self._dtype = weights.format, loads, ex.dtype_of(product.x)

    def load_weights(self, pieces: list[Piece], column: Value, depth: Value) -> None:
        """For the format's `lane_columns` from `column` on."""

        def at(across: int, along: int) -> list[Expr]:
            j, k = column + across, depth + along
            return [self.product.at(load, self._b, j=j, k=k) for load in self._loads]

        self._format.load_pieces(pieces, at)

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

    def multiply(
        self, lines: list[Piece], index: int, rows: list[tuple[list[Expr], list[Expr]]]
    ) -> None:
        """Adds the `index`-th pairs of two pieces to each of some `(sums, activations)`."""
        upper, lower = (self._format.vector_pairs(self._dtype, piece, index) for piece in lines)
        for (sums, x), pair in itertools.product(rows, (0, 2)):
            weights = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
            mma(self._dtype, sums, weights, x[pair : pair + 2])


def clamped(name: str, index: Expr, size: Expr) -> Expr:
    """Past the edge a lane repeats the last row, whose result is then dropped."""
    return code.variable(name, tirx.min(index, ex.i32(size - 1)))
