"""A finished tile waits in registers, and leaves while the next one's products run.

If the epilogue begins by rounding the sums, the rest of it waits too: activation and residual.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tvm.tirx import Expr

from tirsched.schedules._gemm.epilogue import Epilogue, Strip, strip_places
from tirsched.schedules._tiles import code, halves
from tirsched.schedules._tiles.fragment import BLOCK, Fragment
from tirsched.schedules._tiles.order import Tile

_STEPS = 2  # which outlast a load from L2, or one strip's arithmetic


class Deferred:
    """It leaves in parts, each of which fills the outlet's slots once and so never waits."""

    def __init__(self, epilogue: Epilogue, sums: Fragment) -> None:
        self.epilogue, self.sums = epilogue, sums
        self.place = code.registers("waiting", 4, "int32", -1)
        self.tile, self.unfinished = Tile(*self.place), epilogue.rounds_first
        self.strips = [
            Strip(band, first, [code.registers("held", 2, fill=0) for _ in range(width // BLOCK)])
            for band, first, width in strip_places(sums)
        ]
        in_pairs = not epilogue.transposed and sums.columns % (2 * BLOCK) == 0
        self.fetches = bool(self.unfinished and epilogue.residual and in_pairs)

    def hold(self, tile: Tile) -> None:
        dtype = self.unfinished
        strips = self._rounded(dtype) if dtype else self.epilogue.strips(self.sums, tile)
        for held, strip in zip(self.strips, strips, strict=True):
            for targets, words in zip(held.blocks, strip.blocks, strict=True):
                for target, word in zip(targets, words, strict=True):
                    code.assign(target, word)
        for target, value in zip(
            self.place, (tile.b, tile.row, tile.column, tile.row_end), strict=True
        ):
            code.assign(target, value)

    def _rounded(self, dtype: str) -> Iterator[Strip]:
        for band, first, width in strip_places(self.sums):
            blocks = [self.sums.block(band, (first + at) // BLOCK) for at in range(0, width, BLOCK)]
            pairs = [[halves.pack(dtype, *b[:2]), halves.pack(dtype, *b[2:])] for b in blocks]
            yield Strip(band, first, pairs)

    def leave_at(self, step: Expr | int, onward: bool = False) -> None:
        """Does what is due at `step`, or `onward` from it everything."""
        due = 0
        for work, steps in self._work():
            with code.when(step <= due if onward else step == due), code.when(self.tile.b >= 0):
                work()
            due += steps

    def _work(self) -> Iterator[tuple[Callable[[], None], int]]:
        """Each with the steps that it gets."""
        outlet = self.epilogue.outlet
        for first in range(0, len(self.strips), outlet.slots):
            part = self.strips[first : first + outlet.slots]
            outlet.begin_tile()
            if self.fetches:
                yield partial(self._fetch, part), _STEPS
            if self.unfinished:
                yield from ((partial(self._finish, strip), _STEPS) for strip in part)
            else:
                yield partial(self._put, part), 1

    def _fetch(self, part: list[Strip]) -> None:
        place = partial(self.epilogue.residual_at, self.sums, self.tile)
        self.epilogue.outlet.fetch([(place(strip), strip.width) for strip in part])

    def _finish(self, strip: Strip) -> None:
        outlet = self.epilogue.outlet
        residual = strip._replace(blocks=outlet.take(strip.width)) if self.fetches else None
        self._put([self.epilogue.finished(self.sums, self.tile, strip, residual)])

    def _put(self, part: list[Strip]) -> None:
        for strip in part:
            self.epilogue.put(self.sums, self.tile, strip)
