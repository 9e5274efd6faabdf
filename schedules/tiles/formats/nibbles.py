"""Formats of four bits, and their way from shared memory into left operands in registers.

The nibbles lie in the order of the sum, the lower of a byte first, so nothing needs repacking.
"""

import itertools
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import u32
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.formats.format import Format, Levels
from tirsched.schedules.tiles.shared import Cursor, SharedTile
from tirsched.tir_kernels._products.quantize import FP8

PER_ITEM = 4  # nibbles in one of a shared tile's 16-bit items
_AND_XOR = 0x6A  # lop3's truth table for (a & b) ^ c
E4M3_ONES, E4M3_EXCESS = 0x38383838, 8
# What a bit pattern from 0 to 255 means, once it is combined with `bits`: `start + pattern * step`.
_PATTERNS = {"float16": (0x6400, 1024.0, 1.0), "bfloat16": (0, 0.0, 2.0**-133)}


def unit(dtype: str) -> float:
    """What a nibble of 1 is read as. In bfloat16, no finite factor would make it 1."""
    return {"float16": 1.0, "bfloat16": 2.0**-6}.get(dtype, 2.0**-9)


@dataclass(frozen=True)
class NibbleFormat(Format):
    bits, packed = 4, True

    scale_dtype: str = "float16"
    excess: int | None = None  # a level is the unsigned nibble less this, or else the signed one

    def _adjusted(self, scales: list[Expr], dtype: str) -> list[Expr]:
        """They undo the unit, and for fp8 the excess, with which the readers deliver levels."""
        for at in range(0, len(scales), self.scales_per_group):
            if dtype == FP8:
                scales[at + 1] -= E4M3_EXCESS * scales[at]
            scales[at] *= 1 / unit(dtype)
        return scales

    def levels(self, tile: SharedTile, lane: Expr, row: Value, depth: Value, dtype: str) -> Levels:
        return HalfReader(tile, lane, row, depth, dtype, self.excess)

    def dequantised(self, dtype: str, levels: Expr, *scales: Expr) -> Expr:
        if self.scale_dtype == dtype:
            return halves.fma(dtype, levels, *(*scales, halves.constant(dtype, -0.0))[:2])
        pair = (ex.cast("float32", halves.unpack(dtype, levels, half)) for half in (0, 1))
        scale, zero = (tirx.reinterpret("float32", term) for term in scales)
        return halves.pack(dtype, *(level * scale + zero for level in pair))


class NibbleReader:
    """A warp's rows from `first_row` on. Each call gives one instruction's four registers."""

    def __init__(
        self, tile: SharedTile, lane: Expr, first_row: Value, first_depth: Value = 0
    ) -> None:
        self._cursor = tile.cursor(first_row + lane // 4, first_depth // PER_ITEM)
        self._place = lane % 4

    def _own_words(self, offset: Value, row: int, step: int) -> list[Expr]:
        """The words that hold a lane's part of 16 of depth, in the order of the registers."""
        cursor, column = self._cursor.moved(offset), 16 * step // PER_ITEM
        rows = [memory.load_shared(cursor.address(row + down, column), 2) for down in (0, 8)]
        return [words[at] for at in (0, 1) for words in rows]

    def as_e4m3(self, offset: Value, row: int, step: int) -> list[Expr]:
        """32 of depth: `(nibble + E4M3_EXCESS) * unit`, as e4m3's first codes are evenly spaced."""
        own_word = self._cursor.offset + self._place // 2 * 4
        cursor, words = Cursor(self._cursor.tile.moved(offset), own_word), []
        own_bytes = self._place % 2 * 0x2222 + 0x5140  # of the word and the shifted word, in turn
        for depth, down in itertools.product((32 * step, 32 * step + 16), (0, 8)):
            (word,) = memory.load_shared(cursor.address(row + down, depth // PER_ITEM), 1)
            spread = halves.permute(word, word >> u32(4), own_bytes)
            masks = u32(0x0F0F0F0F), u32(0x08080808)
            words.append(code.computed("lop3.b32", "uint32", spread, *masks, _AND_XOR))
        return words


class HalfReader(NibbleReader):
    """Reads signed nibbles, or unsigned ones less `excess`, as 16-bit numbers of `unit`s.

    Both halves of a register take a byte and keep one nibble where it lies, so the second is 16
    times too large. A signed nibble is flipped first, which adds 8.
    """

    def __init__(
        self,
        tile: SharedTile,
        lane: Expr,
        first_row: Value,
        first_depth: Value,
        dtype: str,
        excess: int | None,
    ) -> None:
        super().__init__(tile, lane, first_row, first_depth)
        flip, excess = (0x00800008, 8) if excess is None else (0, excess)
        bits, start, pace = _PATTERNS[dtype]
        factors = [unit(dtype) / pace / weight for weight in (1, 16)]
        self._dtype, self._bits = dtype, u32(bits * 0x10001 | flip)
        self._less = halves.constant(dtype, *(-start * f - excess * unit(dtype) for f in factors))
        # An instruction holds one constant, and ptxas would load a known second one at each use.
        # It cannot tell that an offset in shared memory has no high bits.
        self._factors = code.kept(halves.constant(dtype, *factors) | u32(self._cursor.offset >> 24))

    def read(self, offset: Value, row: int, step: int) -> list[Expr]:
        levels = []
        for word in self._own_words(offset, row, step):
            spread = halves.permute(word, word, self._place * 0x101)
            raised = code.computed(
                "lop3.b32", "uint32", spread, u32(0xF0000F), self._bits, _AND_XOR
            )
            levels.append(halves.fma(self._dtype, raised, self._factors, self._less))
        return levels
