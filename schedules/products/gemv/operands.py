"""Loads of weights and activations that land in registers as `mma` wants its operands.

A sum may take its terms in any order. So each lane multiplies whichever 16 bytes of weights it
loaded, and picks the activations to match: no shared memory lies between, and no repacking.
"""

import dataclasses
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.products.gemv.problem import direct_weights
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.launch import Cta
from tirsched.schedules.tiles.mma import mma


@dataclass(frozen=True)
class Piece:
    """16 bytes of one weight row."""

    words: list[Expr]
    scale: Expr

    @staticmethod
    def zeros() -> "Piece":
        return Piece(code.registers("weights", 4, fill=0), code.variable("scale", 0, "uint32"))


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

    def load_weights(self, piece: Piece, column: Value, depth: Value) -> None:
        words, *scales = (self.product.at(load, self._b, j=column, k=depth) for load in self._loads)
        memory.load_global(piece.words, words, streaming=True)
        for scale in scales:
            code.assign(piece.scale, tirx.reinterpret("uint16", scale))

    def load_activations(self, row: Value, depth: Value, present: Expr | bool) -> list[Expr]:
        """Eight values, paired as `multiply` pairs the weights."""
        x = code.registers("x", 4, fill=0)
        with code.when(present):
            memory.load_global(x, self.product.at(self.product.x, self._b, i=row, k=depth))
        return self._format.paired_like_vector(x)

    def multiply(self, sums: list[Expr], lines: list[Piece], word: int, x: list[Expr]) -> None:
        """Adds the `word`-th eight weights of two pieces: the upper and the lower rows."""
        upper, lower = (
            self._format.vector_pairs(self._dtype, piece.words, piece.scale, word)
            for piece in lines
        )
        for pair in (0, 2):
            weights = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
            mma(self._dtype, sums, weights, x[pair : pair + 2])


def clamped(name: str, index: Expr, size: Expr) -> Expr:
    """Past the edge a lane repeats the last row, whose result is then dropped."""
    return code.variable(name, tirx.min(index, ex.i32(size - 1)))
