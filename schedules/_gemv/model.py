"""Lists a GEMV's legal layouts and ranks them by an estimate of their time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tirsched.schedules._gemv import diagonal, mma
from tirsched.schedules._gemv.problem import Diagonal, Lanes, Mma, Problem
from tirsched.schedules._hardware import STATIC_SHARED, WARP, Gpu, Occupancy, ceil_div

Config = Lanes | Mma | Diagonal

_TYPICAL_N, _TYPICAL_BATCH = 16384, 4  # stand in for symbolic sizes
_LOAD_LATENCY_US = 0.6
_FINISH_US = 0.4
_ISSUES_PER_US = 4 * 1700  # warp instructions in one SM


@dataclass(frozen=True)
class Footprint:
    """What one CTA of a layout does and takes."""

    occupancy: Occupancy
    columns: int
    steps: int
    step_depth: int
    instructions: float  # of each thread


def footprint(problem: Problem, config: Config, gpu: Gpu) -> Footprint:
    m, vector = problem.m, problem.vector
    if isinstance(config, Diagonal):
        ctas = (problem.batch or _TYPICAL_BATCH) * ceil_div(problem.n or _TYPICAL_N, config.columns)
        occupancy = Occupancy(
            gpu,
            ctas,
            diagonal.threads(problem),
            config.registers,
            diagonal.shared_bytes(problem, config),
        )
        return Footprint(
            occupancy, config.columns, config.turns, problem.k, 100 + 65 * config.columns
        )
    if isinstance(config, Mma):
        columns = config.tiles * mma.TILE_ROWS
        depth = config.warps * config.unroll * mma.LANES_PER_ROW * vector
        loads, shared = 2 * config.tiles * config.unroll, mma.shared_bytes(problem, config)
        if problem.quantised:
            registers = 28 + 8 * config.tiles + 6 * loads
            per_step = 60 * loads + 20 * config.unroll
        else:
            registers = 20 + 8 * config.tiles + 4 * (loads + config.unroll)
            per_step = 3 * loads + 2 * config.unroll
        finish = 60 + 10 * config.tiles
        registers = config.registers if registers <= config.registers else 999
    else:
        along_k = problem.layout == "nk"
        outputs = m * config.repeat * (1 if along_k else vector)
        columns = config.rows * outputs // m
        depth = config.lanes * config.unroll * (vector if along_k else 1)
        loads, shared = config.repeat * config.unroll, 4 * outputs * config.threads
        x_values = m * config.unroll * (vector if along_k else 1)
        registers = 20 + outputs + loads * min(ceil_div(vector, 2), 4) + ceil_div(x_values, 2)
        unpack = 8 if vector > 8 else 1
        per_step = loads * (2 + vector * (m + unpack)) + x_values + 6
        turns = ceil_div(outputs * config.rows, config.threads // WARP)
        finish = 40 + 2 * outputs + turns * (25 + 2 * config.lanes // WARP)
    ctas = (problem.batch or _TYPICAL_BATCH) * ceil_div(problem.n or _TYPICAL_N, columns)
    steps = ceil_div(problem.k, depth)
    occupancy = Occupancy(gpu, ctas, config.threads, registers, shared)
    return Footprint(occupancy, columns, steps, depth, steps * per_step + finish)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if isinstance(config, Diagonal):
        return (
            problem.m == 1
            and problem.quantised
            and diagonal.threads(problem) <= 1024
            and (not config.prefetch or gpu.hopper)
            and footprint(problem, config, gpu).occupancy.ctas_per_sm > 0
        )
    if isinstance(config, Mma):
        sizes = [config.warps, config.tiles, config.unroll]
        legal = problem.layout == "nk" and problem.weights != "other"
    else:
        sizes = [config.rows, config.lanes, config.repeat, config.unroll]
        legal = config.lanes % WARP == 0
    if not legal or min(sizes) < 1 or config.threads > 1024:
        return False
    if config.prefetch and not _can_prefetch(problem, gpu):
        return False
    occupancy = footprint(problem, config, gpu).occupancy
    return occupancy.shared <= STATIC_SHARED and occupancy.ctas_per_sm > 0


def _can_prefetch(problem: Problem, gpu: Gpu) -> bool:
    # Which experts are wanted is known only once the previous kernel has ended.
    return gpu.hopper and problem.layout == "nk" and not problem.gathered


def _layouts(problem: Problem) -> Iterator[Config]:
    twos = [1, 2, 4, 8, 16, 32]
    for warps, tiles, unroll in itertools.product(twos, twos[:3], twos[:4]):
        for registers in (48, 64, 96, 128):
            yield Mma(warps, tiles, unroll, 0, registers)
    unrolls = [u for u in twos if u * min(problem.vector, 8) <= 64]
    for rows, warps, repeat, unroll in itertools.product(twos, twos, twos[:4], unrolls):
        yield Lanes(rows, warps * WARP, repeat, unroll, 0)


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    cta = footprint(problem, config, gpu)
    occupancy = cta.occupancy
    weight_bytes = 0.5625 if problem.vector > 8 else 2
    memory = occupancy.tiles * cta.columns * problem.k * weight_bytes / gpu.bytes_per_us
    latency = max(occupancy.tiles / occupancy.slots, 1) * (
        cta.steps * _LOAD_LATENCY_US + _FINISH_US
    )
    busiest_warps = ceil_div(occupancy.tiles, gpu.sms) * config.threads / WARP
    issue = busiest_warps * cta.instructions / _ISSUES_PER_US
    return float((memory**3 + latency**3 + issue**3) ** (1 / 3))


def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    legal = [config for config in _layouts(problem) if fits(problem, config, gpu)]
    legal.sort(key=lambda config: estimate_us(problem, config, gpu))
    return legal
