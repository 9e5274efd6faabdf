"""The operand transform for int4: nibbles in shared memory to left operands in registers.

The nibbles lie in the order of the sum, the lower of a byte first, so nothing needs repacking.
"""

import itertools

from tvm.tirx import Expr

from tirsched.schedules._expr import u32
from tirsched.schedules._tiles import code, halves, memory
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.shared import Cursor, SharedTile

PER_ITEM = 4  # nibbles in one of a shared tile's 16-bit items
_AND_XOR = 0x6A  # lop3's truth table for (a & b) ^ c
E4M3_ONES, E4M3_UNIT = 0x38383838, 2.0**-9


class NibbleReader:
    """A warp's rows from `first_row` on. Each call gives one instruction's four registers."""

    def __init__(
        self, tile: SharedTile, lane: Expr, first_row: Value, first_depth: Value = 0
    ) -> None:
        self._cursor = tile.cursor(first_row + lane // 4, first_depth // PER_ITEM)
        self._place = lane % 4

    def _words(self, offset: Value, row: int, depth: int) -> list[list[Expr]]:
        cursor = self._cursor.moved(offset)
        addresses = (cursor.address(row + down, depth // PER_ITEM) for down in (0, 8))
        return [memory.load_shared(address, 2) for address in addresses]

    def as_halves(
        self, dtype: str, offset: Value, row: int, step: int, excess: int | None = None
    ) -> list[Expr]:
        """16 of depth: signed nibbles, or unsigned ones less `excess`.

        As a mantissa, a nibble reads as a power of two plus itself. A signed one is flipped first,
        which adds 8.
        """
        flip, excess = (8, 8) if excess is None else (0, excess)
        power, rows = halves.NIBBLE_POWER[dtype], self._words(offset, row, 16 * step)
        own_byte = self._place * 0x101 + 0x400  # of the word, and of the word shifted by a nibble
        levels = []
        for word in (words[at] for at in (0, 1) for words in rows):
            spread = halves.permute(word, word >> u32(4), own_byte)
            base = halves.constant(dtype, power + flip)
            raised = code.computed("lop3.b32", "uint32", spread, u32(0x000F000F), base, _AND_XOR)
            one, less = (halves.constant(dtype, value) for value in (1, -power - excess))
            levels.append(halves.fma(dtype, raised, one, less))
        return levels

    def as_e4m3(self, offset: Value, row: int, step: int) -> list[Expr]:
        """32 of depth: `(nibble + 8) * E4M3_UNIT`, as e4m3's first 16 codes are evenly spaced."""
        own_word = self._cursor.offset + self._place // 2 * 4
        cursor, levels = Cursor(self._cursor.tile.moved(offset), own_word), []
        own_bytes = self._place % 2 * 0x2222 + 0x5140  # of the word and the shifted word, in turn
        for depth, down in itertools.product((32 * step, 32 * step + 16), (0, 8)):
            (word,) = memory.load_shared(cursor.address(row + down, depth // PER_ITEM), 1)
            spread = halves.permute(word, word >> u32(4), own_bytes)
            masks = u32(0x0F0F0F0F), u32(0x08080808)
            levels.append(code.computed("lop3.b32", "uint32", spread, *masks, _AND_XOR))
        return levels
