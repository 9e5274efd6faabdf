"""From a block's products to its scores: the softcap, the bias, and the keys that are hidden."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.attention.mask import MaskSummary
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.tiles import halves, memory, mma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._attention.workspace import WORD


@dataclass(frozen=True)
class Scores:
    scheduler: TileScheduler
    tile: Tile
    fragment: Fragment
    block: Expr
    keys: int

    def cap(self) -> None:
        attention = self.scheduler.attention
        if attention.softcap:
            inner = attention.scale / attention.softcap
            self.fragment.update(lambda row, column, value: tirx.tanh(value * inner))

    def _add(self, value: Expr, bias: Expr) -> None:
        attention = self.scheduler.attention
        code.assign(
            value, value * (attention.softcap or attention.scale) + ex.cast("float32", bias)
        )

    def _add_pair(self, values: list[Expr], word: Expr) -> None:
        for half, value in enumerate(values):
            self._add(value, halves.unpack(self.scheduler.attention.dtype, word, half))

    def add_staged_bias(self, bias: SharedTile) -> None:
        """`ldmatrix` delivers the layout that the scores have."""
        fragment = self.fragment
        for band, values in enumerate(fragment.bands):
            reader = mma.SliceReader(bias, "a", fragment.lane, fragment.band_row(band), BAND)
            for step in range(fragment.columns // 16):
                for at, word in enumerate(reader.read(step)[0], 4 * step):
                    self._add_pair(values[2 * at : 2 * at + 2], word)

    def add_bias(self, in_pairs: bool) -> None:
        attention, steps = self.scheduler.attention, self.fragment.column_steps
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
        attention, fragment, sequence = self.scheduler.attention, self.fragment, self.tile.sequence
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
            yield *self.scheduler.nearest(self.tile, line.row), line.values
