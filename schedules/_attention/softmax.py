"""The running softmax of a fragment's rows."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules._tiles import code, launch
from tirsched.schedules._tiles.fragment import Fragment, across_row, fold
from tirsched.tir_kernels._attention_loops import LOWEST
from tirsched.tir_kernels._attention_meaning import Attention

_LOG2_E = math.log2(math.e)
_HEADROOM = 8.0  # weights may reach 2 to this power before the sums are rescaled


@dataclass(frozen=True)
class Softmax:
    """A score's weight is `exp2((score * gain - reference) * unit)`.

    Without a bias, `gain` holds all the constants, and a weight costs one FMA and one exp2. A bias
    may be as low as its type allows, so it stays unscaled until the reference is subtracted.
    """

    gain: float | Expr
    unit: float
    references: list[Expr]  # of each line; near its largest score so far
    totals: list[Expr]  # of this lane's weights

    @staticmethod
    def start(attention: Attention, lines: int) -> "Softmax":
        scaled = (attention.softcap or attention.scale) * _LOG2_E, 1.0
        return Softmax(
            *((1.0, _LOG2_E) if "bias" in attention else scaled),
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

    def weigh(self, scores: Fragment) -> list[Expr]:
        """Turns scores into weights. Returns each line's factor for its earlier sums."""
        factors = []
        for index, line in enumerate(scores.lines):
            old, total = self.references[index], self.totals[index]
            largest = across_row(fold(line.values, tirx.max), tirx.max) * self.gain
            grown = largest - old > _HEADROOM / self.unit
            factors.append(self.move(index, code.variable("new", tirx.Select(grown, largest, old))))
            for value in line.values:
                code.assign(value, tirx.exp2((value * self.gain - old) * self.unit))
            code.assign(total, total + fold(line.values, tirx.Add))
        return factors

    def move(self, line: int, reference: Expr) -> Expr:
        """Raises a line's reference. Returns the factor for what was summed under the old one."""
        factor = code.variable("factor", self.factor(self.references[line], reference))
        code.assign(self.references[line], reference)
        code.assign(self.totals[line], self.totals[line] * factor)
        return factor

    def factor(self, old: Expr, new: Expr) -> Expr:
        return tirx.exp2((old - new) * self.unit)

    def log_sum(self, line: int, total: Expr) -> Expr:
        return self.references[line] * (self.unit / _LOG2_E) + tirx.log(total)


def rescale(sums: Fragment, factors: list[Expr]) -> None:
    for line, factor in zip(sums.lines, factors, strict=True):
        for value in line.values:
            code.assign(value, value * factor)


def rescale_if_needed(sums: Fragment, factors: list[Expr]) -> None:
    """After the first few blocks a reference seldom moves."""
    with code.when(launch.ballot(fold(factors, tirx.min, 1) < 1) != 0):
        rescale(sums, factors)


def inverse(total: Expr) -> Expr:
    """0 for a row that saw no key."""
    return code.variable("inverse", tirx.Select(total > 0, 1 / total, tirx.const(0, "float32")))
