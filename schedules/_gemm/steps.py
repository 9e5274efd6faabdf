"""A warpgroup's steps along the sum on Hopper: plain, with weights to unpack, or in fp8."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules._gemm.deferred import Deferred
from tirsched.schedules._gemm.problem import Gemm, Wgmma
from tirsched.schedules._gemm.scales import BlockFactors, Int4Weights
from tirsched.schedules._gemm.zeros import PERIOD, Zeros
from tirsched.schedules._tiles import code, wgmma
from tirsched.schedules._tiles.fragment import Fragment, Operand, empty_operand
from tirsched.schedules._tiles.nibbles import E4M3_ONES
from tirsched.schedules._tiles.order import Tile
from tirsched.schedules._tiles.ring import Position, Ring
from tirsched.schedules._tiles.shared import SharedTile
from tirsched.tir_kernels._quantize import FP8

UNPACKED_AT_ONCE = 32  # of depth


class _Term(NamedTuple):
    """A product that is added to one band, times `factor(half, column)`.

    `left(band)` is called as late as possible, since an operand takes registers.
    """

    band: int
    left: Callable[[int], SharedTile | Operand]
    factor: Callable[[int, int], Expr | float]


@dataclass(frozen=True)
class Steps:
    gemm: Gemm
    config: Wgmma
    ring: Ring
    at: Position
    x: SharedTile  # of the first slot, as is `w`
    w: SharedTile
    stage_bytes: int
    sums: Fragment
    warpgroup: Expr
    zeros: Zeros | None

    def run(self, tile: Tile, first: Expr, count: Expr, deferred: Deferred | None) -> None:
        if self.gemm.dtype == FP8:
            return self._promoted(tile, first * self.config.depth, count)
        weights = self._weights(tile, first * self.config.depth)
        previous = code.variable("previous", 0)
        self.sums.fill(0.0)
        self.sums.pin()
        with code.loop(count, "step", unroll=False) as step:
            for index, _ in enumerate(self._unpacked(weights) if weights else self._plain()):
                # One product stays queued behind the running one, so the tensor cores never idle.
                wgmma.wait(1)
                with code.when(index == 0 and step > 0):
                    self.ring.release(previous)
            code.assign(previous, self.at.slot)
            self.at.advance()
            if deferred:
                deferred.leave_at(step)
        wgmma.wait(0, self.sums)
        with code.when(count > 0):
            self.ring.release(previous)

    def _plain(self) -> Iterator[None]:
        """Starts a step's products, and yields after each."""
        self.ring.await_full(self.at)
        x, w = (tile.moved(self.at.slot * self.stage_bytes) for tile in (self._own_rows, self.w))
        wgmma.multiply(self.gemm.dtype, self.sums, x, w, self.gemm.transposed)
        yield

    def _unpacked(self, weights: Int4Weights) -> Iterator[None]:
        """Each product's weights are unpacked while the one before it runs."""
        weights.advance()
        offset = self.at.slot * self.stage_bytes
        for depth in range(0, self.config.depth, UNPACKED_AT_ONCE):
            # Only the first blocks. Without a branch between them ptxas serialises the products.
            self.ring.await_full(self.at)
            steps = range(depth // 16, (depth + UNPACKED_AT_ONCE) // 16)
            slices = [weights.read(step, offset, weights.empty()) for step in steps]
            left = [list(band) for band in zip(*slices, strict=True)]
            depths = depth, UNPACKED_AT_ONCE
            wgmma.multiply(self.gemm.dtype, self.sums, left, self.w.moved(offset), depths=depths)
            yield

    @property
    def _own_rows(self) -> SharedTile:
        rows = self.config.rows // self.config.warpgroups
        return self.x.row_range(self.warpgroup * rows, rows)

    def _weights(self, tile: Tile, first: Expr) -> Int4Weights | None:
        if self.gemm.int4 is None:
            return None
        return Int4Weights(
            self.gemm, self.x, self.sums, tile, first, self.config.depth, self.config.depth
        )

    def _promoted(self, tile: Tile, first: Expr, count: Expr) -> None:
        """fp8 sums keep too few bits, so each step's are scaled and added in float32."""
        config, sums, width = self.config, self.sums, self.config.columns // self.config.pieces
        weights = self._weights(tile, first)
        factors = BlockFactors(self.gemm, sums, tile, first) if self.gemm.scales else None
        partials = [Fragment.empty(1, width, sums.lane, 0) for _ in range(config.partials)]
        sums.fill(0.0)
        with code.loop(count, "step", unroll=False) as step:
            if scaled := weights or factors:
                scaled.advance()
            self.ring.await_full(self.at)
            offset = self.at.slot * self.stage_bytes
            if self.zeros:
                self.zeros.start_sums(self.w.moved(offset), step)
            terms = (
                self._int4_terms(weights, offset) if weights else self._fp8_terms(factors, offset)
            )
            jobs = [(term, column) for term in terms for column in range(0, config.columns, width)]
            started = 0
            for done, (term, column) in enumerate(jobs):
                # With two partial sums, one is added while the next is computed.
                while started < min(done + len(partials), len(jobs)):
                    (due, at), into = jobs[started], partials[started % len(partials)]
                    right = self.w.moved(offset).row_range(at, width)
                    wgmma.multiply(FP8, into, due.left(due.band), right, accumulate=False)
                    started += 1
                partial = partials[done % len(partials)]
                wgmma.wait(started - done - 1, partial)
                if done == len(jobs) - 1:
                    self.ring.release(self.at.slot)
                self._add(term, column, partial)
            self.at.advance()
            if weights and self.zeros:
                with code.when(tirx.any(step % PERIOD == PERIOD - 1, step == count - 1)):
                    self.zeros.add(sums, weights, first + step // PERIOD * PERIOD * config.depth)

    def _add(self, term: _Term, column: int, partial: Fragment) -> None:
        band = dataclasses.replace(self.sums, bands=[self.sums.bands[term.band]])
        totals = band.column_range(column, partial.columns)
        for half, (own, new) in enumerate(zip(totals.lines, partial.lines, strict=True)):
            for total, value, step in zip(
                own.values, new.values, partial.column_steps, strict=True
            ):
                code.assign(total, total + value * term.factor(half, column + step))
        totals.pin()

    def _fp8_terms(self, factors: BlockFactors | None, offset: Expr) -> list[_Term]:
        def left(band: int) -> SharedTile:
            return self._own_rows.moved(offset).row_range(band * wgmma.ROWS, wgmma.ROWS)

        def term(band: int) -> _Term:
            return _Term(
                band, left, lambda half, at: factors.factor(2 * band + half, at) if factors else 1.0
            )

        return [term(band) for band in range(len(self.sums.bands))]

    def _int4_terms(self, weights: Int4Weights, offset: Expr) -> list[_Term]:
        """e4m3 holds a nibble exactly but not a weight, so scales and zeros come afterwards."""
        steps = range(self.config.depth // 32)

        @functools.cache
        def levels(band: int) -> Operand:
            return [[weights.nibbles.as_e4m3(offset, band * wgmma.ROWS, step) for step in steps]]

        def ones(_: int) -> Operand:
            return [empty_operand(1, 16, fill=E4M3_ONES)[0] * len(steps)]

        def term(band: int, which: int) -> _Term:
            own = [weights.e4m3_terms(2 * band + half)[which] for half in (0, 1)]
            return _Term(band, (levels, ones)[which], lambda half, _: own[half])

        parts = (0,) if self.zeros else (0, 1)
        return [term(band, which) for band in range(len(self.sums.bands)) for which in parts]
