"""A finished tile waits in registers, and leaves while the next one's products run.

What follows the epilogue's first rounding waits too: activation and residual.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.products.gemm.epilogue import Epilogue, Strip, strip_places
from tirsched.schedules.products.gemm.formulas import Formula
from tirsched.schedules.tiles.fragment import BLOCK, Fragment, pin
from tirsched.schedules.tiles.scheduler import Tile
from tirsched.tir_kernels._integers import ceil_div

_STEPS = 2  # which outlast a load from L2, or one strip's store
_WHOLE = 64  # columns of a strip
_LIGHT = 6  # instructions for each output
_Work = Callable[[Value], None]  # it is told which of its steps this is


class Deferred:
    """It leaves in parts, each of which fills the store's slots once and so never waits."""

    def __init__(self, epilogue: Epilogue, sums: list[Fragment], steps: int) -> None:
        self.epilogue, self.sums, self.later = epilogue, sums, epilogue.formulas.later
        self.place = code.registers("waiting", 4, "int32", -1)
        self.tile = Tile(*self.place)
        self.strips = [
            [
                Strip(band, first, width, code.registers("held", width // BLOCK * 2, fill=0))
                for _ in epilogue.formulas.first.values
            ]
            for band, first, width in strip_places(sums[0])
        ]
        in_pairs = not epilogue.transposed and sums[0].columns % (2 * BLOCK) == 0
        self.fetched = epilogue.residual if self.later and in_pairs else None
        # A heavy epilogue goes in the narrowest pieces for which the next sum has steps enough.
        columns, heavy = (
            len(sums[0].bands) * sums[0].columns,
            self.later and self.later.work > _LIGHT,
        )
        self._piece = 16 if heavy and columns // 16 < steps else 32 if heavy else _WHOLE

    def hold(self, tile: Tile) -> None:
        made = self.epilogue.first_strips(self.sums, tile, [self.epilogue.formulas.first])
        for held, (strips, _) in zip(self.strips, made, strict=True):
            for into, strip in zip(held, strips, strict=True):
                code.copy_registers(into.registers, strip.registers)
        for target, value in zip(
            self.place, (tile.b, tile.row, tile.column, tile.row_end), strict=True
        ):
            code.assign(target, value)

    def leave_at(self, step: Expr | int, onward: bool = False) -> None:
        """Does what is due at `step`, or `onward` from it everything."""
        *dues, end = itertools.accumulate((steps for _, steps in self._work()), initial=0)
        works = (work for work, _ in self._work())
        if onward and (ex.static(step) or 0) >= end:
            return
        if onward and self._piece < _WHOLE:  # in a loop, or ptxas would do all pieces at once
            left = ex.simplify(tirx.max(end - ex.i32(step), 0))
            with code.loop(left, "piece", unroll=False) as piece:
                self.leave_at(step + piece)
        elif onward or not self.later:
            for due, work in zip(dues, works, strict=True):
                with code.when(step <= due if onward else step == due), code.when(self.tile.b >= 0):
                    work(0)
        else:
            with code.when(tirx.all(step < end, self.tile.b >= 0)):
                _by_halves(step, dues, works)

    def _work(self) -> Iterator[tuple[_Work, int]]:
        """Each with the steps that it gets."""
        writer = self.epilogue.writer
        for first in range(0, len(self.strips), writer.slots):
            part = self.strips[first : first + writer.slots]
            writer.begin_tile()
            if self.fetched:
                yield partial(self._fetch, [strips[0] for strips in part]), _STEPS
            if not self.later:
                yield partial(self._put, [strips[0] for strips in part]), 1
                continue
            for strips in part:
                pieces = ceil_div(strips[0].width, self._piece)
                yield partial(self._finish, self.later, strips, pieces), max(pieces, _STEPS)

    def _fetch(self, part: list[Strip], turn: Value) -> None:
        place = partial(self.epilogue.residual_at, self.sums[0], self.tile)
        with code.when(turn < 1):
            self.epilogue.writer.fetch([(place(strip), strip.width) for strip in part])

    def _finish(self, later: Formula, strips: list[Strip], count: int, turn: Value) -> None:
        """In each of `count` turns, some columns' results take the place of their sums.

        A longer piece of work would leave the tensor cores idle, and take more registers.
        """
        epilogue, width = self.epilogue, strips[0].width // count
        words = width // BLOCK * 2
        with code.unrolled(count, "piece") as at, code.when(turn == at):
            pieces = [
                one._replace(
                    first=one.first + at * width,
                    width=width,
                    registers=[code.nth(one.registers, at * words + w) for w in range(words)],
                )
                for one in strips
            ]
            others = [one for one in later.inputs if one is not self.fetched]
            loaded = epilogue.load(others, self.sums[0], self.tile, pieces[0][:3])
            if self.fetched:
                loaded[self.fetched.name] = epilogue.writer.take(strips[0].width, at * width, width)
            pin([word for piece in pieces for word in piece.registers])
            result = epilogue.finished(self.sums[0], self.tile, pieces, loaded)
            code.copy_registers(pieces[0].registers, result.registers)
            with code.when(at == count - 1):
                self._put(strips[:1], 0)

    def _put(self, part: list[Strip], turn: Value) -> None:
        for strip in part:
            self.epilogue.put(self.sums[0], self.tile, strip)


def _by_halves(step: Expr, dues: list[int], works: Iterator[_Work]) -> None:
    """Each test lies in another line of the instruction cache, so a step should pass few."""
    if len(dues) == 1:
        return next(works)(step - dues[0])
    middle = len(dues) // 2
    with code.when(step < dues[middle]):
        _by_halves(step, dues[:middle], works)
    with code.otherwise():
        _by_halves(step, dues[middle:], works)
