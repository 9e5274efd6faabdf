"""The tile product on Ampere: `ldmatrix` into registers, then a warp's `mma.sync`."""

import itertools
from collections.abc import Sequence

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import u32
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.schedules.tiles.tensor_cores import OPERAND_TYPES, instruction_depth

Slice = list[list[Expr]]  # 16 of depth: four registers for every 16 rows or columns


def mma(dtype: str, c: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """`c[16,8] += a b^T` over 32 bytes of depth, from four, four and two registers of each lane."""
    kinds = OPERAND_TYPES[dtype].suffix
    name = f"mma.sync.aligned.m16n8k{instruction_depth(dtype)}.row.col.{kinds}.{kinds[:3]}"
    code.ptx(name, *c, *a, *b, *c)


def multiply(dtype: str, c: Fragment, a: Slice, b: Slice) -> None:
    blocks = [pair[half : half + 2] for pair in b for half in (0, 2)]
    for block, right in enumerate(blocks):
        # Back and forth, so that each instruction shares an operand with the one before.
        for band in range(len(a))[:: -1 if block % 2 else 1]:
            mma(dtype, c.block(band, block), a[band], right)


def multiply_pieces(
    dtype: str, upper: list[Expr], lower: list[Expr], blocks: list[tuple[list[Expr], list[Expr]]]
) -> None:
    """Four pairs of two lines, times the four pairs of each of some `(sums, activations)`."""
    for (sums, x), pair in itertools.product(blocks, (0, 2)):
        mma(
            dtype,
            sums,
            [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]],
            x[pair : pair + 2],
        )


class SliceReader:
    """Reads `count` rows of the left operand, or columns of the right, from `first` on.

    `side` is "a" or "b" for a tile whose rows run along the depth, else "a_transposed" or
    "b_transposed".
    """

    def __init__(
        self,
        tile: SharedTile,
        side: str,
        lane: Expr,
        first: Value,
        count: int,
        first_depth: Value = 0,
    ) -> None:
        self.count, self.transposed = count, side.endswith("transposed")
        # Each eight lanes give the rows of one 8x8 matrix.
        if side in ("b", "a_transposed"):
            row, column = lane % 8 + lane // 16 * 8, lane // 8 % 2 * 8
        else:
            row, column = lane % 16, lane // 16 * 8
        origin = (first_depth, first) if self.transposed else (first, first_depth)
        self.lane, self.origin = lane, origin
        self.cursor = tile.cursor(origin[0] + row, origin[1] + column)

    def empty(self) -> Slice:
        return [code.registers("slice", 4) for _ in range(self.count // BAND)]

    def read(self, step: Value, offset: Value = 0, into: Slice | None = None) -> Slice:
        """Depths `16 * step` onward, of the tile that lies `offset` bytes further."""
        registers, cursor = into or self.empty(), self.cursor.moved(offset)
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"
        for index, group in enumerate(registers):
            place = (16 * step, BAND * index) if self.transposed else (BAND * index, 16 * step)
            code.ptx(name, *group, u32(cursor.address(*place)))
        return registers

    def write(self, step: int, words: Sequence[Expr], hopper: bool) -> None:
        """The reverse of `read`, for 16 rows of a left operand."""
        place = (16 * step, 0) if self.transposed else (0, 16 * step)
        if hopper:
            name = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"
            return code.ptx(name, u32(self.cursor.address(*place)), *words)
        row, column = self.origin
        cursor = self.cursor.tile.cursor(row + self.lane // 4, column + self.lane % 4 * 2)
        for index, word in enumerate(words):
            down, across = index % 2 * 8, index // 2 * 8
            if self.transposed:
                word = code.computed("movmatrix.sync.aligned.m8n8.trans.b16", "uint32", word)
                down, across = across, down
            memory.store_shared(cursor.address(place[0] + down, place[1] + across), [word])
