"""Packed weights times a few tokens, where unpacking is most of the work.

As in a GEMV, a lane takes 16 bytes of a row with their scale, and orders the activations to match.
That saves a shuffle for each scale, and a permutation for each pair of weights.
"""

import functools
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.moe.description import Weights
from tirsched.schedules.moe.problem import Tiles
from tirsched.schedules.moe.scheduler import Tile
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.formats.format import Format, Piece, bits_of
from tirsched.schedules.tiles.fragment import BLOCK, Fragment
from tirsched.schedules.tiles.mma import multiply_pieces
from tirsched.schedules.tiles.shared import SharedTile

_LANES = 4  # of a row
_MOST_TOKENS = 32  # with more, ordering the activations costs more than it saves


def suits(weights: Format, config: Tiles) -> bool:
    whole = config.depth % (_LANES * weights.piece) == 0
    return weights.packed and whole and not config.tma and config.tokens <= _MOST_TOKENS


class PieceProducts:
    """Steps come in order, since each loads the next one's scales."""

    def __init__(
        self, weights: Weights, sums: Fragment, tile: Tile, left: SharedTile, right: SharedTile
    ) -> None:
        self._weights, self._expert, self._depth = weights, tile.expert, right.columns
        self._own = sums.lane % _LANES * weights.format.piece
        self._firsts = range(0, right.columns, _LANES * weights.format.piece)
        self._left = left.cursor(sums.first_row + sums.lane // _LANES, weights.items(self._own))
        self._right = right.cursor(sums.lane // _LANES, self._own)
        self._rows = [code.kept(weights.tile_row(tile.column, line.row)) for line in sums.lines]
        self._coming = [code.variable("coming", load) for load in self._scales(0)]

    def _scales(self, start: Value) -> list[Expr]:
        weights = self._weights
        depths = (code.kept(tirx.min(start + at + self._own, weights.k - 1)) for at in self._firsts)
        return [bits_of(weights.scale(self._expert, row, k)) for k in depths for row in self._rows]

    def multiply(self, sums: Fragment, step: Expr, offset: Expr) -> None:
        weights, left, right = self._weights, self._left.moved(offset), self._right.moved(offset)
        scales = iter([code.variable("scale", one, "uint32") for one in self._coming])
        for register, load in zip(
            self._coming, self._scales((step + 1) * self._depth), strict=True
        ):
            code.assign(register, load)

        def eights(token: int, first: int) -> Callable[[int], list[Expr]]:
            return functools.cache(
                lambda at: memory.load_shared(right.address(token, first + 8 * at), 4)
            )

        for first in self._firsts:
            rows = [band * sums.band_stride + half for band in (0, 1) for half in (0, 8)]
            words = (memory.load_shared(left.address(row, weights.items(first)), 4) for row in rows)
            pieces = [Piece(own, next(scales)) for own in words]
            tokens = [eights(token, first) for token in range(0, sums.columns, BLOCK)]
            for word in range(weights.format.piece // 8):
                x = [weights.format.activation_pairs(eight, word) for eight in tokens]
                for band, lines in enumerate((pieces[:2], pieces[2:])):
                    upper, lower = (
                        weights.format.vector_pairs(weights.dtype, one, word) for one in lines
                    )
                    blocks = [(sums.block(band, block), own) for block, own in enumerate(x)]
                    multiply_pieces(weights.dtype, upper, lower, blocks)
