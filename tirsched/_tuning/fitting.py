"""Fits the time models' constants to measured times."""

import itertools
import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tirsched.schedules.core.calibration import Fit, calibration_text, numbers_of
from tirsched.schedules.core.case import Case

_STEPS = (2, 1.4, 1.4, 1.15, 1.15, 1.05)  # the factor that each pass tries on each constant
_DOUBT = 0.02  # estimates this near to each other are about as likely to be chosen
_ORDER, _LEVEL = 1, 0.1  # what errors between candidates count, and those common to them all
_INERTIA = 1e-3  # the price of changing a constant by a factor of e
_FOLDS, _LEAST_GAIN = 2, 0.002
_STANDARD_ERRORS = 2  # a smaller gain may be luck
# These set a model's form, and are not fitted.
_FIXED = {
    "gemv.overlap",
    "gemm.overlap",
    "plain_gemm.overlap",
    "attention.overlap",
    "attention.mma_overlap",
    "attention.busy_slots",
}
Numbers = Mapping[str, float]


class Sample(NamedTuple):
    case: Case[Any]
    times_us: list[tuple[Any, float]]  # of its configurations

    def estimates(self, calibration: str) -> list[float]:
        gpu = replace(self.case.gpu, calibration=calibration)
        return [self.case.estimate_us(config, gpu) for config, _ in self.times_us]


class Calibration(NamedTuple):
    """How much slower the model's first choice is than the best candidate that was measured."""

    before: float
    after: float  # each sample's by a fit to the others alone
    constants: dict[str, float]  # those that replace built-in ones


def calibration_of(samples: Sequence[Sample]) -> Calibration:
    """A model's constants change only if they then choose better for samples left out of a fit.

    It starts from the calibration that the samples were planned with, which its result replaces.
    """
    (present,) = {one.case.gpu.calibration for one in samples}
    numbers, regrets = numbers_of(present), [_regret(one, present) for one in samples]
    before = statistics.geometric_mean(regrets) - 1
    for group in Fit._fields:
        start = Fit().numbers() | numbers
        free = {name: start[name] for name in start.keys() - _FIXED if name.startswith(f"{group}.")}
        doubled = numbers | {name: 2 * value for name, value in free.items()}
        texts = calibration_text(numbers), calibration_text(doubled)
        places = [at for at, one in enumerate(samples) if operator.ne(*map(one.estimates, texts))]
        if len(places) < _FOLDS:
            continue
        held_out: dict[int, float] = {}
        for unseen in (places[fold::_FOLDS] for fold in range(_FOLDS)):
            seen = [samples[at] for at in places if at not in unseen]
            text = calibration_text(_fitted(seen, numbers, free))
            held_out |= {at: _regret(samples[at], text) for at in unseen}
        gains = [math.log(regrets[at] / held_out[at]) for at in places]
        luck = _STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))
        if statistics.fmean(gains) > max(_LEAST_GAIN, luck):
            numbers = _fitted([samples[at] for at in places], numbers, free)
            regrets = [held_out.get(at, old) for at, old in enumerate(regrets)]
    return Calibration(before, statistics.geometric_mean(regrets) - 1, numbers)


def _regret(sample: Sample, calibration: str) -> float:
    """The time of the model's first choice over that of the best."""
    times = [us for _, us in sample.times_us]
    estimates = sample.estimates(calibration)
    return times[estimates.index(min(estimates))] / min(times)


def _fitted(samples: Sequence[Sample], fixed: Numbers, free: Numbers) -> dict[str, float]:
    """`fixed`, and those of `free` that change in a descent along one at a time."""
    numbers = dict[str, float]()

    def cost(tried: Numbers) -> float:
        moved = sum(math.log(value / free[name]) ** 2 for name, value in tried.items())
        text = calibration_text({**fixed, **tried})
        return statistics.fmean(_misfit(one, text) for one in samples) + _INERTIA * moved

    least = cost(numbers)
    for step, name in itertools.product(_STEPS, sorted(free)):
        for factor in (step, 1 / step):
            value = float(f"{numbers.get(name, free[name]) * factor:.3g}")
            if (own := cost(numbers | {name: value})) < least:
                least, numbers[name] = own, value
                break
    return {**fixed, **numbers}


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
