"""A few kernels that together serve all sizes well, where each is built on first use.

The default for symbolic lengths suits long sequences. Short ones would fill little of its tile, and
a few of them would leave most SMs idle. A call that all of these kernels serve badly gets its own.
"""

import functools
import math
from dataclasses import replace

from tirsched.schedules.attention.candidates import candidates, fits, samples
from tirsched.schedules.attention.problem import Config, Problem, Sizes
from tirsched.schedules.attention.timing import estimate_us
from tirsched.schedules.core.hardware import Gpu
from tirsched.tir_kernels._integers import power_of_two, roughly

_MOST_KERNELS = 8
_LEAST_SAVING = 0.03  # for another kernel than the default
_OWN_SAVING, _OWN_SAVED_US = 0.08, 1.5  # for one more build, of a kernel outside the few
_STEPS = 8  # into which the power of two above a size is cut


def best_at(problem: Problem, typical: Sizes, sizes: Sizes, gpu: Gpu) -> Config:
    default, *others = _kernels(problem, typical, gpu)
    times = {one: estimate_us(problem, sizes, one, gpu) for one in (default, *others)}
    best = min(times, key=times.__getitem__)
    # Ranking all candidates is slow, so calls of about the same sizes share a ranking.
    near = Sizes(*(roughly(size, _STEPS) for size in sizes))
    own, wanted = _own(problem, near, gpu), max(_OWN_SAVING * times[best], _OWN_SAVED_US)
    if own and estimate_us(problem, sizes, own, gpu) < times[best] - wanted:
        return own
    return best if times[best] < (1 - _LEAST_SAVING) * times[default] else default


@functools.cache
def _own(problem: Problem, sizes: Sizes, gpu: Gpu) -> Config | None:
    """The default of a function with these fixed sizes, as far as it fits symbolic ones."""
    batch, q_len, kv_len = map(power_of_two, sizes)
    fixed = replace(problem, batch=batch, q_len=q_len, kv_len=kv_len)
    return next((one for one in candidates(fixed, sizes, gpu) if fits(problem, one, gpu)), None)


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
