"""A few kernels that together serve all sizes well, where each is built on first use.

The default for symbolic lengths suits long sequences. Short ones would fill little of its tile, and
a few of them would leave most SMs idle.
"""

import functools
import itertools
import math

from tirsched.schedules.attention.candidates import candidates
from tirsched.schedules.attention.problem import Config, Problem, Sizes
from tirsched.schedules.attention.timing import estimate_us
from tirsched.schedules.core.hardware import Gpu
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES

_MOST_KERNELS = 8
_LEAST_SAVING = 0.06  # for another kernel than the default


def best_at(problem: Problem, typical: Sizes, sizes: Sizes, gpu: Gpu) -> Config:
    default, *others = _kernels(problem, typical, gpu)
    times = {one: estimate_us(problem, sizes, one, gpu) for one in (default, *others)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < (1 - _LEAST_SAVING) * times[default] else default


def _samples(problem: Problem, typical: Sizes) -> list[Sizes]:
    """Ragged, since every tile suits a power of two."""
    if typical.q_len <= FEW_QUERIES:
        lengths = [(typical.q_len, keys) for keys in (300, 1500, 7000)]
    else:
        prompts = [(length, length) for length in (50, 90, 120, 230, 370, 600, 1100)]
        lengths = [*prompts, *itertools.product((45, 140), (900, 5000))]
    batches = [problem.batch] if problem.batch else [3, 9, 20, 45]
    return [Sizes(batch, *pair) for batch in batches for pair in lengths]


@functools.cache
def _kernels(problem: Problem, typical: Sizes, gpu: Gpu) -> list[Config]:
    """The default, and then whichever gains most over those before it."""
    samples, (default, *others) = _samples(problem, typical), candidates(problem, typical, gpu)
    others = [one for one in others if getattr(one, "cluster", 1) == 1]  # for short keys alone
    times = {
        one: [math.log(estimate_us(problem, sizes, one, gpu)) for sizes in samples]
        for one in (default, *others)
    }
    chosen, best = [default], times[default]

    def gain(config: Config) -> float:
        saved = (old - new for old, new in zip(best, times[config], strict=True))
        return sum(part for part in saved if part > _LEAST_SAVING)

    while len(chosen) < _MOST_KERNELS and gain(config := max(times, key=gain)):
        chosen, best = [*chosen, config], [*map(min, best, times[config])]
    return chosen
