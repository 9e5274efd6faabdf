"""MLC-LLM's q3f16_1, its formats that lie [k, n], and AWQ. Only GEMV reads them as they are."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.expr import u32
from tirsched.schedules.core.runs import is_constant_over
from tirsched.schedules.tiles import halves, memory
from tirsched.schedules.tiles.formats.fields import scaled, scaled_field, with_the_fourth_after
from tirsched.schedules.tiles.formats.format import Factor, Format, Piece, bits_of

_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # of a word's eight columns, among its nibbles


@dataclass(frozen=True)
class _Words(Format):
    """Levels along the sum share a word. If `turned`, the words lie [k, n]."""

    packed = True
    excess: int = 0
    turned: bool = False

    def __str__(self) -> str:
        return f"q{self.bits}g{self.group}" + "kn" * self.turned

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        parts, each = scaled_field(value, dtype), 32 // cls.bits
        if parts is None or len(depth.extents) != 1:
            return None
        (level, excess, scale), (k,), piece = parts, depth.extents, 4 * each
        if not isinstance(excess, int):
            return None
        turned = bool(ex.used(list(level.words.indices)[:-1], [k]))
        along, words = -2 if turned else -1, level.words
        in_order = (
            len(words.indices) == 2
            and ex.same(words.indices[along], k // each)
            and (not turned or _is_plain_column(words, 1, k, 4))
            and words.source.data_alignment % 16 == 0
        )
        count = ex.static(words.source.shape[along]) if in_order else None
        if not count or count % 4 or count * each < int(depth.size):
            return None
        groups = [
            size for size in (piece, 2 * piece, 4 * piece) if is_constant_over(scale, depth, size)
        ]
        if not groups or not level.lies_at(k, cls.bits, range(each)):
            return None
        return Factor(cls(groups[-1], excess, turned), words, (scale,))

    @property
    def piece(self) -> int:
        return 4 * (32 // self.bits)

    @property
    def lane_columns(self) -> int:
        return 4 if self.turned else 1

    def load_pieces(self, pieces: list[Piece], at: Callable[[int, int], list[Expr]]) -> None:
        if not self.turned:
            return super().load_pieces(pieces, at)
        for word in range(4):
            row = at(0, word * self.piece // 4)[0]
            memory.load_global([piece.words[word] for piece in pieces], row, streaming=True)
        for column, piece in enumerate(pieces):
            code.assign(piece.scale, bits_of(at(column, 0)[1]))


class TurnedQ4(_Words):
    """q4f16_0. Where the words lie [n, k], `Q4` comes first."""

    bits = 4

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        return scaled(dtype, piece, halves.nibble_pairs(dtype, piece.words[index], self.excess))

    def paired(self, index: int) -> list[tuple[int, int]]:
        return with_the_fourth_after(index)


class Q3(_Words):
    """Ten levels in a word. With its upper five moved up one bit, each half has five."""

    bits = 3

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        places = [divmod(low, 10) for low, _ in self.paired(index)]
        even = {
            word: halves.permute(piece.words[word], piece.words[word] << u32(1), 0x7610)
            for word in dict(places)
        }
        levels = [halves.field_pair(dtype, even[w], 3, at, self.excess) for w, at in places]
        return scaled(dtype, piece, levels)

    def paired(self, index: int) -> list[tuple[int, int]]:
        lows = (pair // 5 * 10 + pair % 5 for pair in range(4 * index, 4 * index + 4))
        return [(low, low + 5) for low in lows]


@dataclass(frozen=True)
class Awq(Format):
    """`words[k, n/8]`, with zeros that are nibbles too. A lane turns its words into pieces."""

    bits, packed, lane_columns = 4, True, 8

    def __str__(self) -> str:
        return f"awqg{self.group}"

    @classmethod
    def match(cls, value: Expr, depth: Axes, dtype: str) -> Factor | None:
        parts = scaled_field(value, dtype)
        if parts is None or int(depth.size) % 32 or len(parts[0].words.indices) != 2:
            return None
        (level, zero, scale), (k,) = parts, depth.extents
        row, word = level.words.indices
        if (
            isinstance(zero, int)
            or not row.same_as(k)
            or not _is_plain_column(level.words, 8, k, 1)
        ):
            return None
        terms = [zero.words, scale]
        groups = [
            size for size in (32, 64, 128) if all(is_constant_over(t, depth, size) for t in terms)
        ]
        alike = ex.same(zero.words.indices[-1], word) and not ex.used(
            list(zero.words.indices)[:-1], [word.a]
        )
        if (
            not groups
            or not alike
            or not all(f.lies_at(word.a, 4, _AWQ_PLACES) for f in (level, zero))
        ):
            return None
        return Factor(cls(groups[-1]), level.words, (zero.words, scale))

    def load_pieces(self, pieces: list[Piece], at: Callable[[int, int], list[Expr]]) -> None:
        """A piece's `scale` has the zero in its upper half."""
        rows, zeros = code.registers("rows", self.piece), code.kept(at(0, 0)[1])
        for depth, row in enumerate(rows):
            memory.load_global([row], at(0, depth)[0], streaming=True)
        for column, (piece, place) in enumerate(zip(pieces, _AWQ_PLACES, strict=True)):
            zero = zeros >> u32(4 * place) & u32(15)
            code.assign(piece.scale, u32(bits_of(at(column, 0)[2])) | zero << u32(16))
        for word in range(4):
            turned = _transposed(rows[8 * word : 8 * word + 8])
            for piece, place in zip(pieces, _AWQ_PLACES, strict=True):
                code.assign(piece.words[word], turned[place])

    def vector_pairs(self, dtype: str, piece: Piece, index: int) -> list[Expr]:
        power, less = halves.NIBBLE_POWER[dtype], halves.constant(dtype, -1)
        raised = halves.permute(piece.scale, piece.scale, 0x3232) | halves.constant(dtype, power)
        # Both hold their nibble above that power of two, which the difference loses.
        words = (piece.words[index] >> u32(4 * at) for at in range(4))
        levels = (halves.raised_field(dtype, word, 0xF) for word in words)
        return scaled(dtype, piece, [halves.fma(dtype, raised, less, level) for level in levels])

    def paired(self, index: int) -> list[tuple[int, int]]:
        return with_the_fourth_after(index)


def _is_plain_column(words: ir.TensorLoad, each: int, k: Var, unit: int) -> bool:
    """Whether the last index is a column over `each`, in rows of whole `unit`s of words."""
    last = words.indices[-1]
    column = last.a if each > 1 and isinstance(last, tirx.FloorDiv) else last
    plain = isinstance(column, Var) and not column.same_as(k) and ex.same(last, column // each)
    return plain and ex.static(words.source.shape[-1] % unit) == 0


def _transposed(words: list[Expr]) -> list[Expr]:
    """An 8 x 8 matrix of nibbles, by swapping ever smaller blocks."""
    words = list(words)
    for distance, selectors in ((4, (0x5410, 0x7632)), (2, (0x6240, 0x7351))):
        for at in (at for at in range(8) if not at & distance):
            pair = words[at], words[at + distance]
            words[at], words[at + distance] = (halves.permute(*pair, one) for one in selectors)
    low, high = u32(0x0F0F0F0F), u32(0xF0F0F0F0)
    for at in range(0, 8, 2):
        a, b = words[at : at + 2]
        words[at : at + 2] = a & low | b << u32(4) & high, a >> u32(4) & low | b & high
    return words
