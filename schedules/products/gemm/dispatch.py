"""Which tile each row count gets, where that is symbolic and no record decides.

One tile for all counts up to a power of two would waste most of a wave at many of them. So the
kernels are chosen as a set, and the host looks up the best of them for each run of 64 rows.
"""

import math

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.problem import Config, Problem
from tirsched.schedules.products.gemm.timing import estimate_us

RUN = 64
_LAST_RUN = 63  # it has no end
_SHORTLIST = 4  # tiles of each row count that is ranked
_LEAST_SAVING, _LEAST_SAVED_US = 0.03, 0.2  # at some row count, for one more kernel


def runs_between(above: int, most: int | None) -> range:
    return range(above // RUN, _LAST_RUN + 1 if most is None else most // RUN)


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
