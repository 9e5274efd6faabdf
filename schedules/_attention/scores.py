"""From a block's products to its scores: the softcap, the bias, and the keys that are hidden."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._attention.mask import WORD, MaskSummary
from tirsched.schedules._attention.work import Tile, Work
from tirsched.schedules._tiles import code, halves, memory, mma
from tirsched.schedules._tiles.code import kept
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.shared import SharedTile


@dataclass(frozen=True)
class Scores:
    work: Work
    tile: Tile
    fragment: Fragment
    block: Expr
    keys: int

    def cap(self) -> None:
        attention = self.work.attention
        if attention.softcap:
            inner = attention.scale / attention.softcap
            self.fragment.update(lambda row, column, value: tirx.tanh(value * inner))

    def _add(self, value: Expr, bias: Expr) -> None:
        attention = self.work.attention
        code.assign(
            value, value * (attention.softcap or attention.scale) + ex.cast("float32", bias)
        )

    def _add_pair(self, values: list[Expr], word: Expr) -> None:
        for half, value in enumerate(values):
            self._add(value, halves.unpack(self.work.attention.dtype, word, half))

    def add_staged_bias(self, bias: SharedTile) -> None:
        """`ldmatrix` delivers the layout that the scores have."""
        fragment = self.fragment
        for band, values in enumerate(fragment.bands):
            reader = mma.SliceReader(bias, "a", fragment.lane, fragment.band_row(band), BAND)
            for step in range(fragment.columns // 16):
                for at, word in enumerate(reader.read(step)[0], 4 * step):
                    self._add_pair(values[2 * at : 2 * at + 2], word)

    def add_bias(self, in_pairs: bool) -> None:
        attention, steps = self.work.attention, self.fragment.column_steps
        first = kept(self.block * self.keys + self.fragment.lane_column)
        room = kept(ex.i32(attention.capacity) - first)
        for query, head, values in self._lines():
            for at in range(0, len(steps), 1 + in_pairs):
                key = ex.i64(first) + steps[at]
                bias = attention.of_score("bias", self.tile.sequence.b, head, query, key)
                if in_pairs:
                    word = code.registers("bias", 1, fill=0)
                    with code.when(room > steps[at]):
                        memory.load_global(word, bias)
                    self._add_pair(values[at : at + 2], word[0])
                else:
                    nothing = ex.cast(attention.dtype, 0)
                    self._add(values[at], tirx.if_then_else(room > steps[at], bias, nothing))

    def hide(self, summary: MaskSummary | None) -> None:
        """By selection, so that a NaN among the hidden scores is dropped too."""
        attention, fragment, sequence = self.work.attention, self.fragment, self.tile.sequence
        origin = kept(self.block * self.keys + fragment.lane_column)
        for query, head, values in self._lines():
            first, end = (kept(limit - origin) for limit in attention.visible(sequence, query))
            bits = self._bits(summary, query, head) if summary else []
            for step, value in zip(fragment.column_steps, values, strict=True):
                seen = [end > step, first <= step if attention.window else True]
                if bits:
                    seen.append((bits[step // WORD] & 1 << step % WORD) != 0)
                code.assign(value, tirx.Select(ex.all_of(seen), value, -math.inf))

    def _bits(self, summary: MaskSummary, query: Expr, head: Expr) -> list[Expr]:
        """Shifted, so that a lane's columns lie at constant places."""
        column = self.fragment.lane_column
        word = summary.words_of(self.tile.sequence.b, query, head, self.block)
        return [
            kept(tirx.reinterpret("int32", word(column // WORD + at)) >> column % WORD)
            for at in range(math.ceil(self.fragment.columns / WORD))
        ]

    def _lines(self) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        for line in self.fragment.lines:
            yield *self.work.nearest(self.tile, line.row), line.values
