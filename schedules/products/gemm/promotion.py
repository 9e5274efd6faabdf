"""A warpgroup's steps in fp8, whose sums keep too few bits: each step's are added in float32."""

import dataclasses
import functools
import math
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.products.gemm.mainloop import Stream
from tirsched.schedules.products.gemm.zeros import Zeros
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.formats import nibbles
from tirsched.schedules.tiles.fragment import Fragment, Operand, empty_operand
from tirsched.schedules.tiles.scheduler import Tile
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK

_SLICES = range(FP8_BLOCK // 32)


class _Term(NamedTuple):
    """A product that is added to one band, times `factor(line, column)`.

    Both are called as late as possible: an operand takes registers, and a load takes time.
    """

    band: int
    left: Callable[[int], SharedTile | Operand]
    factor: Callable[[int, int], Expr | float]


class Promotion:
    """Each step awaits the next one's stage, and reads from it, while its own last product runs.

    What is read past a tile's last step goes unused.
    """

    def __init__(self, stream: Stream, sums: Fragment, zeros: Zeros | None) -> None:
        self.stream, self.config, self.sums, self.zeros = stream, stream.config, sums, zeros
        self.width = self.config.columns // self.config.pieces

    def run(self, tile: Tile, count: Expr) -> None:
        stream, sums, config = self.stream, self.sums, self.config
        with code.when(count > 0):
            stream.pipeline.wait_full(stream.at)
        operands = (
            _PackedTerms(stream, sums, self.zeros)
            if stream.gemm.weights_left
            else _ScaledTerms(stream, sums, tile)
        )
        partials = [Fragment.empty(1, self.width, sums.lane, 0) for _ in range(config.partials)]
        sums.fill(0.0)
        unrolled = config.turn(stream.gemm.product.k)
        with code.loop(count // unrolled, "turn", unroll=False) as turn:
            for step in (turn * unrolled + at for at in range(unrolled)):
                self._step(operands, partials, step, count)
            if self.zeros:
                self.zeros.add_if_due(sums, step, count)

    def _step(
        self,
        operands: "_ScaledTerms | _PackedTerms",
        partials: list[Fragment],
        step: Expr,
        count: Expr,
    ) -> None:
        stream, columns = self.stream, range(0, self.config.columns, self.width)
        jobs = [(term, column) for term in operands.terms() for column in columns]
        right, running = stream.right.moved(stream.offset), list[int | None]()

        def start(job: int) -> None:
            (term, column), into = jobs[job], partials[job % len(partials)]
            piece = right.row_range(column, self.width)
            wgmma.multiply(FP8, into, term.left(term.band), piece, accumulate=False)
            running.append(job)

        # The tokens' sums run while a piece is added, if a later piece's wait will cover them.
        first = [*range(min(len(partials), len(jobs)))]
        for job in [*first, None] if len(first) < len(jobs) else [None, *first]:
            if job is not None:
                start(job)
            elif self.zeros:
                self.zeros.start_sums(right, step)
                running.append(None)
        operands.begin_step(step)
        for job, (term, column) in enumerate(jobs):
            partial, last = partials[job % len(partials)], job == len(jobs) - 1
            if last:
                slot = code.variable("slot", stream.at.slot)
                stream.at.advance()
                with code.when(step + 1 < count):
                    stream.pipeline.wait_full(stream.at)
                operands.next_scales()
            wgmma.wait(len(running) - 1 - running.index(job), partial)
            if last:
                stream.pipeline.release(slot)
                operands.next_weights()
            self._add(term, column, partial)
            if job + len(partials) < len(jobs):
                start(job + len(partials))

    def _add(self, term: _Term, column: int, partial: Fragment) -> None:
        band = dataclasses.replace(self.sums, bands=[self.sums.bands[term.band]])
        totals = band.column_range(column, partial.columns)
        for half, (own, new) in enumerate(zip(totals.lines, partial.lines, strict=True)):
            for total, value, step in zip(
                own.values, new.values, partial.column_steps, strict=True
            ):
                code.assign(total, total + value * term.factor(2 * term.band + half, column + step))
        totals.pin()


class _ScaledTerms:
    """A factor is the product of a row's scale and a column block's."""

    def __init__(self, stream: Stream, sums: Fragment, tile: Tile) -> None:
        self._stream, self._sums, width = stream, sums, sums.columns
        aligned = FP8_BLOCK % width == 0 or width % FP8_BLOCK == 0
        # A tile of another width may begin anywhere in a block, and so reach into one more.
        self._start = ex.i32(0) if aligned else code.kept(tile.column % FP8_BLOCK)
        self._grain = math.gcd(width, FP8_BLOCK)  # of starts: columns this close share a select
        self._blocks = ceil_div(width, FP8_BLOCK) + (not aligned)
        self._coming = self._read_factors()

    def _read_factors(self) -> list[list[Expr]]:
        scales, slot = self._stream.scales, self._stream.at.slot
        if scales is None:
            return []
        rows = [tirx.reinterpret("float32", word) for (word,) in scales.lines(slot, self._sums)]
        columns = scales.column_blocks(slot, self._blocks)
        return [[code.variable("coming", r * c) for c in columns] for r in rows]

    def terms(self) -> list[_Term]:
        stream = self._stream

        def left(band: int) -> SharedTile:
            return stream.own_rows.moved(stream.offset).row_range(band * wgmma.ROWS, wgmma.ROWS)

        return [_Term(band, left, self._factor) for band in range(len(self._sums.bands))]

    def begin_step(self, step: Expr) -> None:
        self._factors = [[code.variable("factor", one) for one in line] for line in self._coming]

    def _factor(self, line: int, column: int) -> Expr | float:
        if not self._stream.scales:
            return 1.0
        block, within = divmod(column // self._grain * self._grain, FP8_BLOCK)
        own = self._factors[line][block : block + 2]
        return code.select(self._start >= FP8_BLOCK - within if within else False, own[-1], own[0])

    def next_scales(self) -> None:
        _assign_all(self._coming, self._read_factors())

    def next_weights(self) -> None:
        pass


class _PackedTerms:
    """e4m3 holds a nibble exactly but not a weight, so scales and zeros come afterwards."""

    def __init__(self, stream: Stream, sums: Fragment, zeros: Zeros | None) -> None:
        self._stream, self._sums, self._zeros = stream, sums, zeros
        self._nibbles = nibbles.NibbleReader(stream.left, sums.lane, sums.first_row)
        if zeros:
            zeros.begin_tile(sums)
        self._first_band = self._levels(0)

    def _levels(self, band: int) -> Operand:
        slices = (
            self._nibbles.as_e4m3(self._stream.offset, band * wgmma.ROWS, at) for at in _SLICES
        )
        return [list(slices)]

    def terms(self) -> list[_Term]:
        @functools.cache
        def levels(band: int) -> Operand:
            return self._levels(band) if band else self._first_band

        def ones(_: int) -> Operand:
            return [empty_operand(1, 16, fill=nibbles.E4M3_ONES)[0] * len(_SLICES)]

        def term(band: int, which: int) -> _Term:
            return _Term(band, (levels, ones)[which], lambda line, _: self._scales[line][which])

        parts = (0,) if self._zeros else (0, 1)
        return [term(band, which) for band in range(len(self._sums.bands)) for which in parts]

    def begin_step(self, step: Expr) -> None:
        assert self._stream.scales is not None
        lines = self._stream.scales.lines(self._stream.at.slot, self._sums)
        self._scales = [[tirx.reinterpret("float32", word) for word in line] for line in lines]
        if self._zeros:
            self._zeros.keep([zero for _, zero in self._scales], step)

    def next_scales(self) -> None:
        """They are read in `begin_step`: there are no registers for two steps' scales."""

    def next_weights(self) -> None:
        """Its loads hide behind the last piece's additions."""
        _assign_all(self._first_band[0], self._levels(0)[0])


def _assign_all(registers: list[list[Expr]], values: list[list[Expr]]) -> None:
    for register, value in zip(chain(*registers), chain(*values), strict=True):
        code.assign(register, value)
