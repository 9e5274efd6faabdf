"""A tile for the sizes of one call of a PyTorch operator, which builds each kernel on first use."""

import functools
from dataclasses import replace

from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.dispatch import LAST_BOUND, RUN
from tirsched.schedules.products.gemm.problem import Config, Problem, Wgmma
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.tir_kernels._integers import power_of_two, round_up

_MANY_ROWS = (4200, 4700, 5400, 6500, 7800, 10000, 16384)
_TINY_SUM, _TINY_PRODUCTS = 1024, 1 << 27  # terms of one output, and of all


def best_at(problem: Problem, m: int, batch: int, gpu: Gpu) -> Config | None:
    """`None` where `dispatch` has chosen as well."""
    if problem.grouped:
        return None
    is_dense, batch = isinstance(problem.weights, Dense), problem.batch or power_of_two(batch)
    if is_dense and problem.batch == 1 and m > LAST_BOUND:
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
