"""Loads of weights and activations that land in registers as `mma` wants its operands.

A sum may take its terms in any order. So each lane multiplies whichever 16 bytes of weights it
loaded, and picks the activations to match: no shared memory lies between, and no repacking.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx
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
        self.product, self.problem, self.dtype, self.b = product, problem, problem.dtype, b
        self.q4 = q4_weights(product) if problem.quantised else None

    @property
    def _ids(self) -> list[ir.TensorLoad]:
        ids = ex.loads([load.indices for load in ex.loads(self.product.w)])
        return [one for at, one in enumerate(ids) if not any(ex.same(one, o) for o in ids[:at])]

    def guessed(self) -> "Operands":
        """With the expert ids as they are before the previous kernel ends: good for a prefetch."""

        def peek(load: Expr) -> Expr:
            # As an instruction, so that the compiler cannot reuse it for the real load.
            name = f"ld.global.b{8 * ex.item_bytes(ex.dtype_of(load))}"
            return code.computed(name, ex.dtype_of(load), tirx.address_of(load))

        return self._with_ids(peek)

    def begin(self, cta: Cta) -> "Operands":
        """Waits for the previous kernel. Expert ids are then read once, not before every load."""
        read = [self.product.result, self._ids, self.q4.scales if self.q4 else []]
        cta.await_previous_kernel(buffers_of(read))
        return self._with_ids(lambda load: code.variable("id", load))

    def _with_ids(self, read: Callable[[Expr], Expr]) -> "Operands":
        product = self.product
        for load in self._ids:
            value = read(product.at(load, self.b))
            w, result = (ex.replace_load(side, load, value) for side in (product.w, product.result))
            product = dataclasses.replace(product, w=w, result=result)
        return Operands(product, self.problem, self.b)

    def _sources(self, column: Value, depth: Value) -> list[Expr]:
        loads = [self.q4.words, self.q4.scales] if self.q4 else [self.product.w]
        return [self.product.at(load, self.b, j=column, k=depth) for load in loads]

    def prefetch(self, column: Value, depth: Value) -> None:
        for source in self._sources(column, depth):
            code.ptx("prefetch.global.L2", tirx.address_of(source))

    def load_weights(self, piece: Piece, column: Value, depth: Value) -> None:
        words, *scales = self._sources(column, depth)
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
        """Adds the `word`-th eight weights of two pieces, the instruction's upper and lower rows."""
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
