"""A warp loads whole rows from global memory, and turns them into a left operand in registers.

Loading in the operand's own layout would touch eight lines with each word.
"""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import halves, launch, memory, shuffles
from tirsched.schedules.tiles.cp_async import PIECE, GlobalTile, Pieces
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.mma import Slice, SliceReader
from tirsched.schedules.tiles.shared import SharedTile

Strip = list[list[Expr]]  # each of a lane's pieces, as it lay in memory


class OperandLoad:
    """For strips of 16 rows and up to 64 columns. The warp's epilogue may use the same `slot`."""

    def __init__(self, slot: Expr, lane: Expr, dtype: str) -> None:
        self._slot, self._lane, self._dtype = slot, lane, dtype

    def start(self, source: GlobalTile, columns: int) -> Strip:
        """What lies outside `source` becomes zero."""
        strip = []
        for row, column, _ in self._pieces(columns).each():
            wide = ex.dtype_of(source.element(row, column)) == "float32"
            piece = code.registers("piece", 4 << wide, "float32" if wide else "uint32", 0)
            with code.when(source.has(row, column)):
                for first in range(0, len(piece), 4):
                    memory.load_global(
                        piece[first : first + 4], source.element(row, column + first)
                    )
            strip.append(piece)
        return strip

    def operand(self, strip: Strip) -> Slice:
        """float32 is rounded."""
        pieces = self._pieces(len(strip) * PIECE * WARP // BAND)
        launch.sync_warp()
        for (_, _, address), piece in zip(pieces.each(), strip, strict=True):
            if len(piece) == PIECE:
                piece = [halves.pack(self._dtype, *piece[at : at + 2]) for at in range(0, PIECE, 2)]
            memory.store_shared(address, piece)
        launch.sync_warp()
        reader = SliceReader(pieces.tile, "a", self._lane, 0, BAND)
        return [reader.read(step)[0] for step in range(pieces.tile.columns // 16)]

    def _pieces(self, columns: int) -> Pieces:
        return Pieces(SharedTile.at(self._slot, BAND, columns), self._lane, WARP)

    def afresh(self) -> "OperandLoad":
        """For use in a loop: the shuffle stops ptxas from holding the addresses in registers."""
        return OperandLoad(self._slot, shuffles.exchange(self._lane, 0) % WARP, self._dtype)
