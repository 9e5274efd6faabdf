"""A finished tile waits in registers, and leaves while the next one's products run.

If the epilogue begins by rounding the sums, the rest of it waits too: activation and residual.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.products.gemm.epilogue import Epilogue, Strip, strip_places
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.fragment import BLOCK, Fragment
from tirsched.schedules.tiles.scheduler import Tile

_STEPS = 2  # which outlast a load from L2, or one strip's arithmetic


class Deferred:
    """It leaves in parts, each of which fills the store's slots once and so never waits."""

    def __init__(self, epilogue: Epilogue, sums: Fragment) -> None:
        self.epilogue, self.sums = epilogue, sums
        self.place = code.registers("waiting", 4, "int32", -1)
        self.tile, self.unfinished = Tile(*self.place), epilogue.rounds_first
        self.strips = [
            Strip(band, first, width, code.registers("held", width // BLOCK * 2, fill=0))
            for band, first, width in strip_places(sums)
        ]
        in_pairs = not epilogue.transposed and sums.columns % (2 * BLOCK) == 0
        self.fetches = bool(self.unfinished and epilogue.residual and in_pairs)

    def hold(self, tile: Tile) -> None:
        if self.unfinished:
            for strip in self.strips:
                self._round(self.unfinished, strip)
        else:
            for held, strip in zip(self.strips, self.epilogue.strips(self.sums, tile), strict=True):
                code.copy_registers(held.registers, strip.registers)
        for target, value in zip(
            self.place, (tile.b, tile.row, tile.column, tile.row_end), strict=True
        ):
            code.assign(target, value)

    def _round(self, dtype: str, into: Strip) -> None:
        sums = self.sums.column_range(into.first, into.width).bands[into.band]
        with code.unrolled(len(into.registers), "pair") as at:
            pair = halves.pack(dtype, code.nth(sums, at * 2), code.nth(sums, at * 2 + 1))
            code.assign(code.nth(into.registers, at), pair)

    def leave_at(self, step: Expr | int, onward: bool = False) -> None:
        """Does what is due at `step`, or `onward` from it everything."""
        due = 0
        for work, steps in self._work():
            with code.when(step <= due if onward else step == due), code.when(self.tile.b >= 0):
                work()
            due += steps

    def _work(self) -> Iterator[tuple[Callable[[], None], int]]:
        """Each with the steps that it gets."""
        writer = self.epilogue.writer
        for first in range(0, len(self.strips), writer.slots):
            part = self.strips[first : first + writer.slots]
            writer.begin_tile()
            if self.fetches:
                yield partial(self._fetch, part), _STEPS
            if self.unfinished:
                yield from ((partial(self._finish, strip), _STEPS) for strip in part)
            else:
                yield partial(self._put, part), 1

    def _fetch(self, part: list[Strip]) -> None:
        place = partial(self.epilogue.residual_at, self.sums, self.tile)
        self.epilogue.writer.fetch([(place(strip), strip.width) for strip in part])

    def _finish(self, strip: Strip) -> None:
        writer = self.epilogue.writer
        residual = strip._replace(registers=writer.take(strip.width)) if self.fetches else None
        self._put([self.epilogue.finished(self.sums, self.tile, strip, residual)])

    def _put(self, part: list[Strip]) -> None:
        for strip in part:
            self.epilogue.put(self.sums, self.tile, strip)
