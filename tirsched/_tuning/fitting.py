"""Fits the time models' constants to measured times."""

import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tirsched.schedules.core.calibration import Fit, calibration_text
from tirsched.schedules.core.case import Case

_STEPS = (2, 1.4, 1.4, 1.15, 1.15, 1.05)  # the factor that each pass tries on each constant
_DOUBT = 0.02  # estimates this near to each other are about as likely to be chosen
_ORDER, _LEVEL = 1, 0.1  # what errors between candidates count, and those common to them all
_INERTIA = 1e-3  # the price of changing a constant by a factor of e
# These set a model's form, and are not fitted.
_FIXED = {
    "gemv.overlap",
    "gemm.overlap",
    "plain_gemm.overlap",
    "attention.overlap",
    "attention.busy_slots",
}
Numbers = Mapping[str, float]


class Sample(NamedTuple):
    case: Case[Any]
    times_us: list[tuple[Any, float]]  # of its configurations

    def estimates(self, calibration: str) -> list[float]:
        gpu = replace(self.case.gpu, calibration=calibration)
        return [self.case.estimate_us(config, gpu) for config, _ in self.times_us]


def regret(samples: Sequence[Sample], numbers: Numbers) -> float:
    """How much slower than the best measured candidate the model's first is, on average."""
    text, ratios = calibration_text(numbers), []
    for sample in samples:
        times = [us for _, us in sample.times_us]
        ratios.append(
            min(zip(sample.estimates(text), times, strict=True), key=lambda p: p[0])[1] / min(times)
        )
    return statistics.geometric_mean(ratios) - 1


def fitted(samples: Sequence[Sample]) -> dict[str, float]:
    """The constants that change, by a descent along one at a time."""
    start, numbers = Fit().numbers(), dict[str, float]()

    def cost(tried: Numbers) -> float:
        moved = sum(math.log(value / start[name]) ** 2 for name, value in tried.items())
        text = calibration_text(tried)
        return statistics.fmean(_misfit(one, text) for one in samples) + _INERTIA * moved

    least = cost(numbers)
    for step in _STEPS:
        for name in (name for name in start if name not in _FIXED):
            for factor in (step, 1 / step):
                value = float(f"{numbers.get(name, start[name]) * factor:.4g}")
                if (own := cost(numbers | {name: value})) < least:
                    least, numbers[name] = own, value
                    break
    return numbers


def _misfit(sample: Sample, calibration: str) -> float:
    """Mostly the regret of a choice among the model's favourites, which changes smoothly."""
    estimates = [math.log(max(us, 1e-3)) for us in sample.estimates(calibration)]
    times = [math.log(us) for _, us in sample.times_us]
    favour = [math.exp((min(estimates) - own) / _DOUBT) for own in estimates]
    errors = [own - time for own, time in zip(estimates, times, strict=True)]
    chosen = sum(map(operator.mul, favour, times)) / sum(favour)
    mean = statistics.fmean(errors)
    spread = statistics.fmean((error - mean) ** 2 for error in errors)
    return chosen - min(times) + _ORDER * spread + _LEVEL * mean**2
