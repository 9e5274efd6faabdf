"""A few kernels that together serve all sizes well, where each is built on first use.

The default for symbolic lengths suits long sequences. Short ones would fill little of its tile, and
a few of them would leave most SMs idle.
"""

import functools
import math

from tirsched.schedules.attention.candidates import candidates, samples
from tirsched.schedules.attention.problem import Config, Problem, Sizes
from tirsched.schedules.attention.timing import estimate_us
from tirsched.schedules.core.hardware import Gpu

_MOST_KERNELS = 8
_LEAST_SAVING = 0.03  # for another kernel than the default


def best_at(problem: Problem, typical: Sizes, sizes: Sizes, gpu: Gpu) -> Config:
    default, *others = _kernels(problem, typical, gpu)
    times = {one: estimate_us(problem, sizes, one, gpu) for one in (default, *others)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < (1 - _LEAST_SAVING) * times[default] else default


@functools.cache
def _kernels(problem: Problem, typical: Sizes, gpu: Gpu) -> list[Config]:
    """The default, and then whichever gains most over those before it."""
    calls, (default, *others) = samples(problem, typical), candidates(problem, typical, gpu)
    others = [one for one in others if getattr(one, "cluster", 1) == 1]  # for short keys alone
    times = {
        one: [math.log(estimate_us(problem, sizes, one, gpu)) for sizes in calls]
        for one in (default, *others)
    }
    chosen, best = [default], times[default]

    def gain(config: Config) -> float:
        saved = (old - new for old, new in zip(best, times[config], strict=True))
        return sum(part for part in saved if part > _LEAST_SAVING)

    while len(chosen) < _MOST_KERNELS and gain(config := max(times, key=gain)):
        chosen, best = [*chosen, config], [*map(min, best, times[config])]
    return chosen
