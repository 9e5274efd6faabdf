"""The running softmax of a fragment's rows."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.score import Score
from tirsched.schedules.core import code
from tirsched.schedules.core.code import kept
from tirsched.schedules.tiles import shuffles
from tirsched.schedules.tiles.fragment import Fragment, across_row, fold
from tirsched.tir_kernels._attention.loops import LOWEST

_LOG2_E = math.log2(math.e)
_HEADROOM = 8.0  # weights may reach 2 to this power before the sums are rescaled
_HUGE = 2.0**26  # below it, float32 rounds an exponent by at most 2
_FRACTION = 2**23 - 1  # a float32's bits below its exponent


@dataclass(frozen=True)
class Softmax:
    """A score's weight is `exp2((score * gain - reference) * unit)`.

    Usually `gain` holds all the constants, and a weight costs one FMA and one exp2. A bias may be
    as low as its type allows, so it stays unscaled until the reference is subtracted.
    """

    gain: float | Expr
    unit: float
    references: list[Expr]  # of each line; near its largest score so far
    totals: list[Expr]  # of this lane's weights

    @staticmethod
    def start(score: Score, lines: int) -> "Softmax":
        return Softmax(
            *((1.0, _LOG2_E) if score.gain is None else (score.gain * _LOG2_E, 1.0)),
            code.registers("reference", lines, "float32", LOWEST),
            code.registers("total", lines, "float32", 0.0),
        )

    def take_over(self, other: "Softmax") -> None:
        """Copies `other`, which starts afresh."""
        for mine, theirs, fresh in (
            (self.references, other.references, LOWEST),
            (self.totals, other.totals, 0.0),
        ):
            for target, source in zip(mine, theirs, strict=True):
                code.assign(target, source)
                code.assign(source, fresh)

    def weigh(self, scores: Fragment, offsets: list[Expr] | None = None) -> list[Expr]:
        """Turns scores into weights. Returns each line's factor for its earlier sums.

        `offsets` has what must still be added to all the scores that this lane holds of each line.
        """
        factors = []
        for index, line in enumerate(scores.lines):
            old, total = self.references[index], self.totals[index]
            own = fold(line.values, tirx.max)
            top = across_row(kept(own + offsets[index]) if offsets else own, tirx.max)
            gain = self._gain_near(top)
            largest = top * gain
            grown = largest - old > _HEADROOM / self.unit
            factors.append(self.move(index, code.variable("new", tirx.Select(grown, largest, old))))
            shift = kept(old - offsets[index] * gain) if offsets else old
            for value in line.values:
                code.assign(value, tirx.exp2((value * gain - shift) * self.unit))
            code.assign(total, total + fold(line.values, tirx.Add))
        return factors

    def _gain_near(self, top: Expr) -> float | Expr:
        """The FMA does not round `score * gain`, but the reference is rounded.

        With huge scores that gap alone overflows a weight. They take a power of two for their
        gain, which rounds nothing; their own rounding is by then as large as the change.
        """
        if self._exact_gain is None:
            return self.gain
        huge = tirx.abs(top * self.gain) >= _HUGE
        return code.variable("gain", tirx.Select(huge, self._exact_gain, self.gain))

    @property
    def _exact_gain(self) -> float | Expr | None:
        """The next power of two, unless `gain` is one. A larger gain keeps the scores' order."""
        if isinstance(self.gain, float):
            power = 2.0 ** math.ceil(math.log2(self.gain))
            return None if power == self.gain else power
        bits = tirx.reinterpret("int32", self.gain)
        return tirx.reinterpret("float32", bits + _FRACTION & ~_FRACTION)

    def move(self, line: int, reference: Expr) -> Expr:
        """Raises a line's reference. Returns the factor for what was summed under the old one."""
        factor = code.variable("factor", self.factor(self.references[line], reference))
        code.assign(self.references[line], reference)
        code.assign(self.totals[line], self.totals[line] * factor)
        return factor

    def factor(self, old: Expr, new: Expr) -> Expr:
        return tirx.exp2((old - new) * self.unit)

    def add_sink(self, line: int, total: Expr, logit: Expr) -> tuple[Expr, Expr]:
        """Returns the factor for the line's sums, and its new total."""
        total, sink = kept(total), kept(tirx.max(logit * (_LOG2_E / self.unit), LOWEST))
        factor = self.move(line, kept(tirx.max(self.references[line], sink)))
        weight = tirx.Select(logit > -math.inf, self.factor(sink, self.references[line]), 0.0)
        return factor, kept(total * factor + weight)

    def log_sum(self, line: int, total: Expr) -> Expr:
        reference = self.references[line]
        if self._exact_gain is not None:
            true = reference * (self.gain / self._exact_gain)
            reference = tirx.Select(tirx.abs(reference) >= _HUGE, true, reference)
        return reference * (self.unit / _LOG2_E) + tirx.log(total)


def rescale_if_needed(sums: Fragment, factors: list[Expr]) -> None:
    """After the first few blocks a reference seldom moves."""
    with code.when(shuffles.ballot(fold(factors, tirx.min, 1) < 1) != 0):
        sums.scale_rows(factors)


def inverse(total: Expr) -> Expr:
    """0 for a row that saw no key."""
    return code.variable("inverse", tirx.Select(total > 0, 1 / total, tirx.const(0, "float32")))
