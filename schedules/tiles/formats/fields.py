"""Weights that are `(level - zero) * scale`, where a level is some bits of a 32-bit word."""

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.tiles import halves
from tirsched.schedules.tiles.formats.format import Piece
from tirsched.tir_kernels._options import HALF_DTYPES, MAX_SIZE


class Field(NamedTuple):
    words: ir.TensorLoad
    shift: Expr
    mask: int

    def lies_at(self, axis: Var, bits: int, places: Sequence[int]) -> bool:
        """Whether a word holds successive levels along `axis` as its fields number `places`."""
        analyzer, word = tvm.sym.Analyzer(), Var("word", "int64")
        analyzer.bind(word, ir.Range.from_min_extent(ex.i64(0), ex.i64(MAX_SIZE // 32)))
        shifts = (
            ex.static(analyzer.simplify(ex.substitute(self.shift, {axis: word * len(places) + at})))
            for at in range(len(places))
        )
        return self.mask == 2**bits - 1 and [*shifts] == [place * bits for place in places]


def scaled_field(value: Expr, dtype: str) -> tuple[Field, Field | int, ir.TensorLoad] | None:
    """The level, the zero and the scale."""
    if not isinstance(value, tirx.Mul) or not ex.dtype_of(value) == dtype in HALF_DTYPES:
        return None
    centred, scale = (value.a, value.b)[:: -1 if isinstance(value.a, ir.TensorLoad) else 1]
    if not isinstance(centred, tirx.Sub) or not isinstance(scale, ir.TensorLoad):
        return None
    level, excess = _field(centred.a), ex.simplify(centred.b)
    whole = level and isinstance(excess, tirx.FloatImm) and excess.value in range(level.mask + 1)
    zero = int(excess.value) if whole else _field(centred.b)
    return None if level is None or zero is None else (level, zero, scale)


def _field(level: Expr) -> Field | None:
    masked = level.value if isinstance(level, tirx.Cast) else None
    if not isinstance(masked, tirx.BitwiseAnd) or not isinstance(masked.a, tirx.RShift):
        return None
    words, mask = masked.a.a, ex.static(ex.simplify(masked.b))
    known = isinstance(words, ir.TensorLoad) and ex.dtype_of(words) == "uint32"
    return Field(words, masked.a.b, mask) if known and mask else None


def scaled(dtype: str, piece: Piece, levels: list[Expr]) -> list[Expr]:
    both, nothing = halves.permute(piece.scale, piece.scale, 0x1010), halves.constant(dtype, -0.0)
    return [halves.fma(dtype, level, both, nothing) for level in levels]


def with_the_fourth_after(index: int) -> list[tuple[int, int]]:
    """As the nibbles of a word's two halves pair up."""
    return [(8 * index + at, 8 * index + at + 4) for at in range(4)]
