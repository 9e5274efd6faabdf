"""Lists a GEMV's legal layouts and ranks them by an estimate of their time."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tirsched.schedules._gemv import diagonal, mma
from tirsched.schedules._gemv.problem import Diagonal, Lanes, Mma, Problem
from tirsched.schedules._hardware import STATIC_SHARED, WARP, Gpu, Occupancy, ceil_div

Config = Lanes | Mma | Diagonal

_TYPICAL_N, _TYPICAL_BATCH = 16384, 4  # stand in for symbolic sizes
_BURST_BYTES = 64
_LOAD_US = 0.39
_FINISH_US = 1.0
_FILLED_PAUSE_US = 2.4
_ISSUES_PER_US = 5500  # warp instructions in one SM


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
        threads, registers = diagonal.threads(problem), config.registers
        shared, columns = diagonal.shared_bytes(problem, config), config.columns
        steps, depth = config.turns, problem.k
        per_step, finish = 130 * config.ahead, 100
    elif isinstance(config, Mma):
        threads, registers = config.threads, config.registers
        shared, columns = mma.shared_bytes(problem, config), config.tiles * mma.TILE_ROWS
        depth = config.warps * config.unroll * mma.LANES_PER_ROW * vector
        steps, loads = ceil_div(problem.k, depth), 2 * config.tiles * config.unroll
        per_load, per_piece = (60, 20 + 24 * m) if problem.quantised else (3, 2)
        per_step, finish = per_load * loads + per_piece * config.unroll, 60 + 10 * config.tiles
    else:
        along_k, threads = problem.layout == "nk", config.threads
        outputs = m * config.repeat * (1 if along_k else vector)
        shared, columns = 4 * outputs * threads, config.rows * outputs // m
        depth = config.lanes * config.unroll * (vector if along_k else 1)
        steps, loads = ceil_div(problem.k, depth), config.repeat * config.unroll
        x_values = m * config.unroll * (vector if along_k else 1)
        registers = 20 + outputs + loads * min(ceil_div(vector, 2), 4) + ceil_div(x_values, 2)
        unpack = 8 if vector > 8 else 1
        per_step = loads * (2 + vector * (m + unpack)) + x_values + 6
        turns = ceil_div(outputs * config.rows, threads // WARP)
        finish = 40 + 2 * outputs + turns * (25 + 2 * config.lanes // WARP)
    ctas = (problem.batch or _TYPICAL_BATCH) * ceil_div(problem.n or _TYPICAL_N, columns)
    occupancy = Occupancy(gpu, ctas, threads, registers, shared)
    return Footprint(occupancy, columns, steps, depth, steps * per_step + finish)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if min(v for name, v in dataclasses.asdict(config).items() if name != "prefetch") < 1:
        return False
    if isinstance(config, Diagonal):
        legal = problem.m == 1 and problem.quantised
    elif isinstance(config, Mma):
        legal = problem.layout == "nk" and problem.weights != "other"
    else:
        # With a ragged last turn over the lanes' sums, TVM would need a barrier inside an `if`.
        legal = config.lanes % WARP == 0 and (config.threads * config.repeat).bit_count() == 1
    if not legal or (config.prefetch and not _can_prefetch(problem, gpu)):
        return False
    use = footprint(problem, config, gpu).occupancy
    return use.threads <= 1024 and use.shared <= STATIC_SHARED and use.ctas_per_sm > 0


def _can_prefetch(problem: Problem, gpu: Gpu) -> bool:
    # Which experts are wanted is known only once the previous kernel has ended.
    return gpu.hopper and problem.layout == "nk" and not problem.gathered


def _layouts(problem: Problem) -> Iterator[Config]:
    """The register caps are the lowest at which ptxas does not spill."""
    twos = [1, 2, 4, 8, 16, 32]
    for ahead, turns in itertools.product((1, 2), twos[:5]):
        yield from (Diagonal(turns, ahead, prefetch, 48 + 8 * ahead) for prefetch in (0, 1))
    for warps, tiles, unroll, prefetch in itertools.product(twos, twos[:3], twos[:4], (0, 1)):
        yield Mma(warps, tiles, unroll, prefetch, 32 + 16 * tiles * unroll + 8 * problem.quantised)
    unrolls = [u for u in twos if u * min(problem.vector, 8) <= 64]
    for rows, warps, repeat, unroll in itertools.product(twos, twos, twos[:4], unrolls):
        yield from (Lanes(rows, warps * WARP, repeat, unroll, prefetch) for prefetch in (0, 1))


def _fills_the_pause(problem: Problem, config: Config, cta: Footprint) -> bool:
    """Between kernels, prefetching gains most in small CTAs that issue all their loads at once."""
    if isinstance(config, Lanes):
        light = (problem.m, cta.columns, config.unroll, problem.quantised) == (1, 1, 2, False)
    else:
        light = isinstance(config, Diagonal) and config.ahead == 2
    at_once = cta.steps == 1 and problem.k > 0.75 * cta.step_depth
    return bool(config.prefetch) and light and at_once and 128 <= cta.occupancy.threads <= 256


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    """The constants are fitted to H100 measurements, for rank rather than for absolute time."""
    cta = footprint(problem, config, gpu)
    use = cta.occupancy
    weight_us = (0.5625 if problem.vector > 8 else 2) / gpu.bytes_per_us
    memory = 1.1 * use.tiles * cta.columns * problem.k * weight_us
    if problem.layout == "kn":  # a CTA reads a narrow strip, and memory sends 64 bytes at least
        memory *= max(_BURST_BYTES / (2 * cta.columns), 1)
    latency = max(use.tiles / use.slots, 1) * (cta.steps * _LOAD_US + _FINISH_US)
    busiest_warps = ceil_div(use.tiles, gpu.sms) * use.threads / WARP
    issue = busiest_warps * cta.instructions / _ISSUES_PER_US
    steady = (memory**6 + latency**6 + issue**6) ** (1 / 6)

    # Memory idles while the last CTAs end: longer, the more each does and has in flight.
    rows_in_flight = 2 * config.ahead if isinstance(config, Diagonal) else cta.columns
    in_flight = min(use.tiles, use.slots) * rows_in_flight * min(cta.step_depth, problem.k)
    tail = 0.14 * cta.steps + cta.instructions / 940 + 0.38 * in_flight * weight_us
    tail += 0.02 * gpu.sms * cta.columns * problem.k * weight_us
    between_waves = 0.67 * use.waves / use.ctas_per_sm  # other resident CTAs hide a CTA's start
    head_start = 0.1 * min(in_flight * weight_us, 1.5) * bool(config.prefetch)
    if _fills_the_pause(problem, config, cta):
        head_start += _FILLED_PAUSE_US
    return float(steady + tail + between_waves - head_start)


@functools.cache
def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    """The families take turns, since the model ranks best within one."""
    legal = [config for config in _layouts(problem) if fits(problem, config, gpu)]
    legal.sort(key=lambda config: estimate_us(problem, config, gpu))
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(legal, key=lambda config: next(turns[config.kind]))
