"""From a block's products to its scores: the variant's expression, and the keys that are hidden."""

import math
from functools import partial

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.places import KEY, PRODUCT, placed
from tirsched.schedules.analysis.attention.score import row_terms
from tirsched.schedules.attention.mask_summary import MaskSummary
from tirsched.schedules.attention.scheduler import Tile, TileScheduler
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value, kept
from tirsched.schedules.tiles import halves, memory, mma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._attention.workspace import WORD


class Scores:
    """Of one tile. It holds the score's row terms in registers, for all of the tile's blocks.

    `tiled` says that the score's matrix comes in tiles or in pairs, and not by elements.
    """

    def __init__(
        self, scheduler: TileScheduler, tile: Tile, fragment: Fragment, keys: int, tiled: bool
    ) -> None:
        self.scheduler, self.tile, self.fragment, self.keys = scheduler, tile, fragment, keys
        score = scheduler.variant.score
        self.matrix = score.matrix if tiled else None
        element, self.is_plain = score.element, score.element.same_as(PRODUCT)
        if self.matrix is not None:
            self.entry = Var("entry", ex.dtype_of(self.matrix))
            element = ex.replace_load(element, self.matrix, self.entry)
        self.elements, *self.ramp_and_slope = self._by_line(
            [element, *score.parts[1:]], score.parts
        )

    def _by_line(self, parts: list[Expr], costly: object = None) -> list[list[Expr]]:
        """Each part for each line, with the row terms of `costly` in registers."""
        names = {term: Var("row_term", ex.dtype_of(term)) for term in row_terms(costly or parts)}
        at_row, lines = partial(self.scheduler.at_row, tile=self.tile), self.fragment.lines
        held = [
            {v: kept(at_row(term, offset=line.row)) for term, v in names.items()} for line in lines
        ]
        return [
            [
                ex.substitute(at_row(part, offset=line.row), own)
                for line, own in zip(lines, held, strict=True)
            ]
            for part in ex.replace_equal(parts, names)
        ]

    def _origin(self, block: Expr) -> Expr:
        """The first key of which this lane holds a score."""
        return kept(block * self.keys + self.fragment.lane_column)

    def modify(self, block: Expr, staged: SharedTile | None = None) -> None:
        """Each product becomes its score's `element`. `staged` holds the matrix's tile."""
        if self.is_plain:
            return
        fragment, origin, elements = self.fragment, self._origin(block), self.elements

        def update(line: int, step: Value, value: Expr, entry: dict[Var, Expr]) -> None:
            values = {PRODUCT: value, KEY: ex.i64(kept(origin + step)), **entry}
            code.assign(value, ex.substitute(elements[line], values))

        def update_pair(line: int, at: int, word: Expr) -> None:
            for half, value in enumerate(fragment.lines[line].values[at : at + 2]):
                entry = halves.unpack(ex.dtype_of(self.entry), word, half)
                update(line, fragment.column_steps[at + half], value, {self.entry: entry})

        if self.matrix is None:
            for line, step, value in fragment.by_columns():
                update(line, step, value, {})
        elif staged:  # `ldmatrix` delivers the layout that the scores have
            for band in range(len(fragment.bands)):
                reader = mma.SliceReader(staged, "a", fragment.lane, fragment.band_row(band), BAND)
                for step in range(fragment.columns // 16):
                    for at, word in enumerate(reader.read(step)[0], 4 * step):
                        update_pair(2 * band + at % 2, at // 2 * 2, word)
        else:
            scheduler, columns = self.scheduler, self.matrix.source.shape[-1]
            others = [
                c for c in scheduler.variant.ranges.doubts(self.matrix) if not ex.used(c, [KEY])
            ]
            for line, row in enumerate(one.row for one in fragment.lines):
                load = placed(self.matrix, self.tile.sequence, *scheduler.nearest(self.tile, row))
                exists = scheduler.at_row(ex.all_of(others), self.tile, row) if others else True
                room = kept(code.select(exists, ex.i32(columns) - origin, 0))
                for at, step in list(enumerate(fragment.column_steps))[::2]:
                    word = code.registers("pair", 1, fill=0)
                    with code.when(room > step):
                        memory.load_global(word, ex.substitute(load, {KEY: ex.i64(origin) + step}))
                    update_pair(line, at, word[0])

    def tilt(self, block: Expr) -> list[Expr] | None:
        """Adds the ramp, less its value at each line's first key, which the softmax takes."""
        if not self.ramp_and_slope:
            return None
        ramps, slopes = self.ramp_and_slope
        for line, step, value in self.fragment.by_columns():
            code.assign(value, value + slopes[line] * ex.cast("float32", step))
        origin = ex.i64(self._origin(block))
        return [kept(ex.substitute(ramp, {KEY: origin})) for ramp in ramps]

    def hide(self, block: Expr, summary: MaskSummary | None) -> None:
        """By selection, so that a NaN among the hidden scores is dropped too."""
        fragment, mask, origin = self.fragment, self.scheduler.variant.mask, self._origin(block)
        limits = zip(*self._by_line([mask.first, mask.end]), strict=True)
        for line, limit in zip(fragment.lines, limits, strict=True):
            first, end = (kept(one - origin) for one in limit)
            bits = self._bits(summary, line.row, block) if summary else []
            for step, value in zip(fragment.column_steps, line.values, strict=True):
                seen = [end > step, not mask.starts_late or first <= step]
                if bits:
                    seen.append((bits[step // WORD] & 1 << step % WORD) != 0)
                code.assign(value, tirx.Select(ex.all_of(seen), value, -math.inf))
        if mask.by_index is not None:
            (conditions,) = self._by_line([mask.by_index])
            for at, column, value in fragment.by_columns():
                holds = ex.substitute(conditions[at], {KEY: ex.i64(kept(origin + column))})
                code.assign(value, tirx.Select(holds, value, -math.inf))

    def _bits(self, summary: MaskSummary, row: Expr, block: Expr) -> list[Expr]:
        """Shifted, so that a lane's columns lie at constant places."""
        column, place = self.fragment.lane_column, self.scheduler.nearest(self.tile, row)
        word = summary.words_of(self.tile.sequence.b, *place, block)
        return [
            kept(tirx.reinterpret("int32", word(column // WORD + at)) >> column % WORD)
            for at in range(math.ceil(self.fragment.columns / WORD))
        ]
