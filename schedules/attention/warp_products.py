"""A warp's two products in the Ampere form, over 16-bit or e4m3 keys and values."""

from dataclasses import replace

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.tiles import halves, memory, mma, shuffles
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.shared import SharedTile


class Products:
    """For the rows and the keys of `scores`. An `offset` leads from the first slot to another."""

    def __init__(
        self, dtype: str, scores: Fragment, q: SharedTile, k: SharedTile, v: SharedTile
    ) -> None:
        self.dtype, self.scores, self.q = dtype, scores, q
        lane, key, rows = scores.lane, scores.first_column, len(scores.bands) * BAND
        self.queries = mma.SliceReader(q, "a", lane, scores.first_row, rows)
        self.k = mma.SliceReader(k, "b", lane, key, scores.columns)
        self.v = mma.SliceReader(v, "b_transposed", lane, 0, v.columns, key)

    def score(self, offset: Expr) -> None:
        self.scores.fill(0.0)
        for step in range(self.q.columns // 16):
            mma.multiply(
                self.dtype, self.scores, self.queries.read(step), self.k.read(step, offset)
            )

    def add_values(self, sums: Fragment, offset: Expr) -> None:
        for step, weights in enumerate(zip(*self.scores.as_operand(self.dtype), strict=True)):
            mma.multiply(self.dtype, sums, list(weights), self._values(step, offset))

    def _values(self, step: int, offset: Expr) -> mma.Slice:
        return self.v.read(step, offset)

    def in_order(self, sums: Fragment) -> Fragment:
        return sums


class Fp8Products(Products):
    """`ldmatrix` moves pairs of bytes, so of each 16 columns a lane gets four neighbours.

    The queries are read in that order too, and the sums are put right at the end.
    """

    def score(self, offset: Expr) -> None:
        scores, lane = self.scores, self.scores.lane
        cursor = self.q.cursor(scores.first_row + lane // 4, lane % 4 * 4)
        scores.fill(0.0)
        for step in range(self.q.columns // 16):
            if step % 2 == 0:
                words = self.k.read(step // 2, offset)
            queries = []
            for row in range(0, len(scores.bands) * BAND, BAND):
                upper, lower = (
                    memory.load_shared(cursor.address(row + r, 16 * step), 2) for r in (0, 8)
                )
                queries.append([upper[0], lower[0], upper[1], lower[1]])
            keys = [
                [self._pair(word, at, at + 1) for word in four[step % 2 :: 2] for at in (0, 2)]
                for four in words
            ]
            mma.multiply(self.dtype, scores, queries, keys)

    def _values(self, step: int, offset: Expr) -> mma.Slice:
        """Of each 16 columns, the even ones make a block, and the odd ones the next."""
        return [
            [self._pair(word, odd, odd + 2) for odd in (0, 1) for word in four[at : at + 2]]
            for four in self.v.read(step, offset)
            for at in (0, 2)
        ]

    def _pair(self, word: Expr, low: int, high: int) -> Expr:
        return halves.from_e4m3(self.dtype, word, low, high)

    def in_order(self, sums: Fragment) -> Fragment:
        lane, bands = sums.lane, [code.registers("sums", len(b), "float32") for b in sums.bands]
        for band, into in zip(sums.bands, bands, strict=True):
            with code.unrolled(len(band), "register") as at:
                pair, block, line, odd = at // 8, at // 4 % 2, at // 2 % 2, at % 2
                owner = lane // 4 * 4 + block * 2 + lane % 4 // 2
                left, right = (
                    shuffles.from_lane(code.nth(band, pair * 8 + odd * 4 + line * 2 + side), owner)
                    for side in (0, 1)
                )
                code.assign(code.nth(into, at), code.select(lane % 2 < 1, left, right))
        return replace(sums, bands=bands)
