"""Which tile each row count gets, where that is symbolic and no record decides.

One tile for all counts up to a power of two would waste most of a wave at many of them. So the
kernels are chosen as a set, and the host looks up the best of them for each run of 64 rows.
"""

import functools
import math
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.problem import Config, Problem, Wgmma
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.tir_kernels._integers import power_of_two, round_up

RUN = 64
_LAST_RUN = 63  # it has no end
_SHORTLIST = 4  # tiles of each row count that is ranked
_LEAST_SAVING, _LEAST_SAVED_US = 0.03, 0.2  # at some row count, for one more kernel

_MANY_ROWS = (4200, 4700, 5400, 6500, 7800, 10000, 16384)
_TINY_SUM, _TINY_PRODUCTS = 1024, 1 << 27  # terms of one output, and of all


def runs_between(above: int, most: int | None) -> range:
    return range(above // RUN, _LAST_RUN + 1 if most is None else most // RUN)


def finer_counts(runs: range) -> list[int]:
    """Row counts about an eighth apart."""
    return [(run + 1) * RUN for run in runs if run % (run // 8 + 1) == 0]


def dealt(
    problem: Problem, runs: range, last: Config, ranked: list[int], most: int, gpu: Gpu
) -> dict[Config, list[int]]:
    """The runs of at most `most` tiles, from the best for the `ranked` row counts.

    `last` keeps the last run.
    """
    pool = {c: None for rows in ranked for c in candidates(problem, rows, gpu)[:_SHORTLIST]}
    times = {
        config: [estimate_us(problem, (run + 1) * RUN, config, gpu) for run in runs[:-1]]
        for config in (last, *pool)
    }
    owners, best = [last] * len(runs), [*times[last]]

    def saves(config: Config, at: int) -> bool:
        return best[at] - times[config][at] > max(_LEAST_SAVING * best[at], _LEAST_SAVED_US)

    def gain(config: Config) -> float:
        """Each doubling of the rows counts alike."""
        better = (at for at in range(len(best)) if saves(config, at))
        return sum(math.log(best[at] / times[config][at]) / (runs[at] + 1) for at in better)

    while len({*owners}) < most and gain(config := max(times, key=gain)):
        for at in (at for at, own in enumerate(times[config]) if own < best[at]):
            owners[at], best[at] = config, times[config][at]
    owned: dict[Config, list[int]] = {}
    for run, owner in zip(runs, owners, strict=True):
        owned.setdefault(owner, []).append(run)
    return owned


def among(rows: Expr, runs: list[int]) -> Expr:
    firsts, lasts = ([run for run in runs if run + step not in runs] for step in (-1, 1))
    spans = zip(firsts, lasts, strict=True)
    return tirx.any(*(tirx.all(rows > a * RUN, rows <= (b + 1) * RUN) for a, b in spans))


def best_at(problem: Problem, m: int, batch: int, gpu: Gpu) -> Config | None:
    """For one call of a PyTorch operator; `None` where `dealt` has chosen as well."""
    if problem.grouped:
        return None
    is_dense, batch = isinstance(problem.weights, Dense), problem.batch or power_of_two(batch)
    if is_dense and problem.batch == 1 and m > (_LAST_RUN + 1) * RUN:
        return min(_for_many_rows(problem, gpu), key=lambda one: estimate_us(problem, m, one, gpu))
    m = round_up(m, max(RUN, power_of_two(m) // 4))
    is_tiny = is_dense and problem.k <= _TINY_SUM
    is_tiny = is_tiny and batch * m * problem.n * problem.k <= _TINY_PRODUCTS
    return _best(replace(problem, batch=batch), m, is_tiny, gpu) if is_tiny or batch > 1 else None


@functools.cache
def _for_many_rows(problem: Problem, gpu: Gpu) -> list[Config]:
    """With a narrow output, even so many rows make few waves, and no one tile fills the last."""
    return [candidates(problem, m, gpu)[0] for m in _MANY_ROWS]


@functools.cache
def _best(problem: Problem, m: int, is_tiny: bool, gpu: Gpu) -> Config:
    """A kernel of PyTorch's comes before it, and hides none of the Hopper form's longer start."""

    def time_us(config: Config) -> float:
        start = gpu.fit.gemm.exposed_start_us * isinstance(config, Wgmma)
        return estimate_us(problem, m, config, gpu) + start

    forms = [problem, *[replace(problem, tma=False)] * is_tiny]
    return min((candidates(form, m, gpu)[0] for form in forms), key=time_us)
