"""Loads of weights and activations that land in registers as `mma` wants its operands.

A sum may take its terms in any order. So each lane multiplies whichever 16 bytes of weights it
loaded, and picks the activations to match: no shared memory lies between, and no repacking.
"""

import dataclasses
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemv.problem import Problem
from tirsched.schedules._product.description import Product, buffers_of
from tirsched.schedules._product.operands import q4_weights
from tirsched.schedules._tiles import code, halves, memory
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.launch import Cta
from tirsched.schedules._tiles.mma import mma


@dataclass(frozen=True)
class Piece:
    """16 bytes of one weight row."""

    words: list[Expr]
    scale: Expr

    @staticmethod
    def zeros() -> "Piece":
        return Piece(code.registers("weights", 4, fill=0), code.variable("scale", 0, "uint32"))


class Operands:
    def __init__(self, product: Product, problem: Problem, b: Expr) -> None:
        self.product, self.dtype, self.b = product, problem.dtype, b
        self.q4 = q4_weights(product) if problem.quantised else None

    @staticmethod
    def begin(product: Product, problem: Problem, b: Expr, cta: Cta) -> "Operands":
        """Waits for the previous kernel. Expert ids are then read once, not before every load."""
        ids = ex.loads([load.indices for load in ex.loads(product.w)])
        q4 = Operands(product, problem, b).q4
        cta.await_previous_kernel(buffers_of([product.result, ids, q4.scales if q4 else []]))
        for load in ids:
            value = code.variable("id", product.at(load, b))
            w, result = (ex.replace_load(side, load, value) for side in (product.w, product.result))
            product = dataclasses.replace(product, w=w, result=result)
        return Operands(product, problem, b)

    def load_weights(self, piece: Piece, column: Value, depth: Value) -> None:
        loads = [self.q4.words, self.q4.scales] if self.q4 else [self.product.w]
        words, *scales = (self.product.at(load, self.b, j=column, k=depth) for load in loads)
        memory.load_global(piece.words, words, streaming=True)
        for scale in scales:
            code.assign(piece.scale, tirx.reinterpret("uint16", scale))

    def load_activations(self, row: Value, depth: Value, present: Expr | bool) -> list[Expr]:
        """Eight values, paired as `multiply` pairs the weights."""
        x = code.registers("x", 4, fill=0)
        with code.when(present):
            memory.load_global(x, self.product.at(self.product.x, self.b, i=row, k=depth))
        if not self.q4:
            return x
        return [halves.permute(x[w], x[w + 2], half) for w in (0, 1) for half in (0x5410, 0x7632)]

    def multiply(self, sums: list[Expr], lines: list[Piece], word: int, x: list[Expr]) -> None:
        """Adds the `word`-th eight weights of two pieces: the upper and the lower rows."""
        upper, lower = (self._pairs(piece, word) for piece in lines)
        for pair in (0, 2):
            weights = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
            mma(self.dtype, sums, weights, x[pair : pair + 2])

    def _pairs(self, piece: Piece, word: int) -> list[Expr]:
        if not self.q4:
            return piece.words
        scale, nothing = (
            halves.permute(piece.scale, piece.scale, 0x1010),
            halves.constant(self.dtype, -0.0),
        )
        levels = halves.nibble_pairs(self.dtype, piece.words[word], self.q4.zero)
        return [halves.fma(self.dtype, level, scale, nothing) for level in levels]


def clamped(name: str, index: Expr, size: Expr) -> Expr:
    """Past the edge a lane repeats the last row, whose result is then dropped."""
    return code.variable(name, tirx.min(index, ex.i32(size - 1)))
