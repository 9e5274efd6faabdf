"""A tile for the sizes of one call of a PyTorch operator, which builds each kernel on first use."""

import functools
from dataclasses import replace

from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.problem import Config, Problem, Wgmma
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.fragment import BLOCK
from tirsched.tir_kernels._integers import roughly

# Past these, the Ampere form's loads and stores lose what its quick start gains.
_TINY_SUM, _TINY_OUTPUTS = 64, 1 << 21
_STEPS = (1, 4, 8, 16, 32, 64, 128)  # into which the power of two above a size is cut
_LEAST_SAVING, _LEAST_SAVED_US = 0.025, 0.1  # for one more kernel


def best_at(problem: Problem, m: int, batch: int, gpu: Gpu) -> Config:
    """That of the roundest sizes whose tile is about as quick, so that calls share kernels."""
    calls = [
        (
            replace(problem, m=0, batch=problem.batch or roughly(batch, steps)),
            roughly(m, steps, BLOCK),
        )
        for steps in _STEPS
    ]
    tiles = [_best(*call, gpu) for call in calls]
    times = [_time_us(*calls[-1], tile, gpu) for tile in tiles]
    allowed = min(times) + max(_LEAST_SAVING * min(times), _LEAST_SAVED_US)
    return next(tile for tile, us in zip(tiles, times, strict=True) if us <= allowed)


@functools.cache
def _best(problem: Problem, m: int, gpu: Gpu) -> Config:
    is_tiny = isinstance(problem.weights, Dense) and problem.k <= _TINY_SUM
    is_tiny = is_tiny and problem.batch * m * problem.n <= _TINY_OUTPUTS
    forms = [problem, *[replace(problem, tma=False)] * is_tiny]
    firsts = (candidates(form, m, gpu)[0] for form in forms)
    best = min(firsts, key=lambda config: _time_us(problem, m, config, gpu))
    # With no kernel to overlap, a prefetch of some plain weights only delays the others' loads.
    if isinstance(best, Wgmma) and isinstance(problem.weights, Dense):
        return best if problem.k <= best.prefetch * best.depth else replace(best, prefetch=0)
    return best


def _time_us(problem: Problem, m: int, config: Config, gpu: Gpu) -> float:
    """A kernel of PyTorch's comes before it, and hides none of the Hopper form's longer start."""
    start = gpu.fit.gemm.exposed_start_us * isinstance(config, Wgmma)
    return estimate_us(problem, m, config, gpu) + start
