"""The four warps that make the delta rule's two matrices for a chunk.

A token's update depends on all earlier ones. With `N[i, j] = -(k[i] . k[j]) * beta[j] * decay from
j to i` below the diagonal, `(I - N)^-1` turns the chunk's raw errors into its true ones.

The inverse `T` doubles its diagonal blocks: the part below two of them is `T N T`. Unlike a series
in powers of `N`, no term then grows beyond the result, so float16 serves even for repeated keys.
"""

import operator

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.storage import SCORE_STAGES, SharedStorage, inverse_terms
from tirsched.schedules.tiles import halves, launch, mma
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules.tiles.operands import narrowed, widened
from tirsched.schedules.tiles.product import TileProduct
from tirsched.schedules.tiles.shared import SharedTile, clear_rows
from tirsched.schedules.tiles.wgmma import ROWS, WARPGROUP

_WORKING, _BARRIER = "float16", 2


def inverse(shared: SharedStorage, chunk: Value) -> list[SharedTile]:
    """Its terms."""
    first, terms = SCORE_STAGES + 2 + chunk % SCORE_STAGES, inverse_terms(shared.scan.dtype)
    return [shared.square(first + SCORE_STAGES * term) for term in range(terms)]


class Solver:
    def __init__(self, shared: SharedStorage, warp: Expr) -> None:
        self.shared, self.lane, self.tokens = shared, shared.cta.lane, shared.config.tokens
        self.first, self.hopper = warp * BAND, shared.cta.gpu.hopper
        self.has_rows = self.tokens == ROWS or warp < self.tokens // BAND
        self.system, self.partial = (shared.square(SCORE_STAGES + n) for n in (0, 1))
        for tile in (*inverse(shared, 0), *inverse(shared, 1), self.partial):  # above the diagonal
            clear_rows(tile, 0, tile.rows, shared.cta.thread % WARPGROUP, WARPGROUP)

    def solve(self, slot: Expr, chunk: Expr) -> None:
        with code.when(self.has_rows):
            self._make_scores(slot, chunk)
            launch.sync_warp()
            self._put(chunk, [self._diagonal_block()], self.first)
        for size in (size for size in (BAND, 2 * BAND) if size < self.tokens):
            launch.sync_threads(_BARRIER, WARPGROUP)
            with code.when(ex.all_of([self.has_rows, self.first // size % 2 > 0])):
                own = self.first // size * size
                left = self._reader(self.partial, "a", self.first, BAND, own)
                words = [left.read(step)[0] for step in range(size // BAND)]
                for tile, depth in ((self.system, own), (self.partial, own - size)):
                    right = self._reader(tile, "b_transposed", own - size, size, depth)
                    words = self._times(words, [right.read(step) for step in range(len(words))])
                self._put(chunk, words, own - size)

    def _make_scores(self, slot: Expr, chunk: Expr) -> None:
        """Writes `N`, and the scores as Mamba-2 has them."""
        shared, dtype = self.shared, self.shared.scan.dtype
        product, table = (
            TileProduct(dtype, self.hopper and self.tokens == ROWS),
            shared.sums_and_steps(slot),
        )
        kk, qk = (Fragment.empty(1, self.tokens, self.lane, self.first) for _ in "BC")
        later = [table.first(line.row) for line in kk.lines]
        k, q = (shared.tile(name, slot) for name in "BC")
        if product.by_warpgroup:
            for result, left in ((kk, k), (qk, q)):
                product.start(result, left, k, accumulate=False)
        else:  # unrolled, ptxas would hold every step's addresses in registers
            kk.fill(0.0)
            qk.fill(0.0)
            with code.loop(k.panels, "panel", unroll=False) as panel:
                k, q = (
                    t.column_range(0, t.panel_columns).moved(panel * t.panel_bytes) for t in (k, q)
                )
                for result, left in ((kk, k), (qk, q)):
                    product.start(result, left, k)
        product.wait(0, kk, qk)
        reach = code.variable("reach", kk.row(0, 0) - kk.lane_column)
        for block, (earlier, betas) in enumerate(table.each_pair(self.lane, 0, self.tokens)):
            for index, (system, score) in enumerate(
                zip(kk.block(0, block), qk.block(0, block), strict=True)
            ):
                half, odd = divmod(index, 2)
                factor = code.kept(betas[odd] * tirx.exp2(later[half] - earlier[odd]))
                behind = block * BLOCK + odd - 8 * half
                code.assign(system, tirx.Select(reach > behind, -system * factor, 0.0))
                code.assign(score, tirx.Select(reach >= behind, score * factor, 0.0))
            for sums, tile, kind in (
                (kk, self.system, _WORKING),
                (qk, shared.scores(chunk), dtype),
            ) * (block % 2):
                words = sums.column_range((block - 1) * BLOCK, BAND).as_operand(kind)[0][0]
                self._reader(tile, "a", self.first, BAND, 0).write(block // 2, words, self.hopper)

    def _diagonal_block(self) -> list[Expr]:
        """This warp's 16 x 16 of the inverse. Its first and last words lie on the diagonal."""
        row, pair, none = self.lane // 4, self.lane % 4, ex.u32(0)
        sides = (
            self._reader(self.system, s, self.first, BAND, self.first)
            for s in ("a", "b_transposed")
        )
        (own,), system = (side.read(0) for side in sides)

        def of_two(word: Expr) -> Expr:
            odd = word & ex.u32(0xFFFF) | halves.constant(_WORKING, 0, 1)
            both = tirx.Select(row % 2 > 0, odd, halves.constant(_WORKING, 1, 0))
            return code.variable("inverse", tirx.Select(pair == row // 2, both, none))

        words = [of_two(own[0]), none, none, of_two(own[3])]
        for size in (2, 4, 8):
            below = ex.simplify(tirx.all(row // size % 2 > 0, 2 * pair // size == row // size - 1))
            new = [False, True, False, False] if size == 8 else [below, False, False, below]
            turned = (
                code.computed("movmatrix.sync.aligned.m8n8.trans.b16", "uint32", words[n])
                for n in (0, 3)
            )
            right = [next(turned), none, none, next(turned)]
            (half,) = self._times([words], [system])
            half = [code.select(is_new, word, none) for is_new, word in zip(new, half, strict=True)]
            (whole,) = self._times([half], [[right]])
            words = [code.kept(code.select(*one)) for one in zip(new, whole, words, strict=True)]
        return words

    def _times(self, left: mma.Slice, right: list[mma.Slice]) -> mma.Slice:
        """Both have an entry for each 16 of depth."""
        sums = Fragment.empty(1, BAND * len(right[0]), self.lane, 0)
        sums.fill(0.0)
        for words, columns in zip(left, right, strict=True):
            mma.multiply(_WORKING, sums, [words], columns)
        return sums.as_operand(_WORKING)[0]

    def _put(self, chunk: Expr, words: mma.Slice, column: Expr) -> None:
        """Into the inverse that grows here, and the one that the state's warps will read."""
        dtype = self.shared.scan.dtype
        terms = [words]
        if dtype != _WORKING:
            values = [*map(code.kept, widened(_WORKING, words))]
            high = narrowed(dtype, values)
            terms = [high, narrowed(dtype, map(operator.sub, values, widened(dtype, high)))]
        tiles = self.partial, *inverse(self.shared, chunk)
        for tile, steps in zip(tiles, (words, *terms), strict=True):
            writer = self._reader(tile, "a", self.first, BAND, column)
            for step, four in enumerate(steps):
                writer.write(step, four, self.hopper)

    def _reader(
        self, tile: SharedTile, side: str, first: Expr, count: int, depth: Value
    ) -> mma.SliceReader:
        return mma.SliceReader(tile, side, self.lane, first, count, depth)
