"""A finished tile waits in registers, and leaves while the next one's products run."""

from tvm.tirx import Expr

from tirsched.schedules._gemm.epilogue import Epilogue, Strip, strip_places
from tirsched.schedules._tiles import code
from tirsched.schedules._tiles.fragment import BLOCK, Fragment
from tirsched.schedules._tiles.order import Tile


class Deferred:
    """It leaves in parts, each of which fills the outlet's slots once and so never waits."""

    def __init__(self, epilogue: Epilogue, sums: Fragment) -> None:
        self.epilogue, self.sums = epilogue, sums
        self.place = code.registers("waiting", 4, "int32", -1)
        self.strips = [
            Strip(band, first, [code.registers("held", 2, fill=0) for _ in range(width // BLOCK)])
            for band, first, width in strip_places(sums)
        ]

    def hold(self, tile: Tile) -> None:
        for held, strip in zip(self.strips, self.epilogue.strips(self.sums, tile), strict=True):
            for targets, words in zip(held.blocks, strip.blocks, strict=True):
                for target, word in zip(targets, words, strict=True):
                    code.assign(target, word)
        for target, value in zip(
            self.place, (tile.b, tile.row, tile.column, tile.row_end), strict=True
        ):
            code.assign(target, value)

    def leave_at(self, step: Expr | int, onward: bool = False) -> None:
        """Stores the part that is due at `step`, or `onward` from it every part."""
        tile, slots = Tile(*self.place), self.epilogue.outlet.slots
        for part, first in enumerate(range(0, len(self.strips), slots)):
            with code.when(step <= part if onward else step == part), code.when(tile.b >= 0):
                self.epilogue.outlet.begin_tile()
                for strip in self.strips[first : first + slots]:
                    self.epilogue.put(self.sums, tile, strip)
