"""Which of a mixture's configurations are legal, and how they rank."""

import dataclasses
import itertools
import math
from statistics import NormalDist

from tirsched.schedules.core.calibration import CHIP, MIXTURE, overlapped
from tirsched.schedules.core.hardware import REGISTERS_PER_SM, WARP, Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.moe import direct, hopper, pieces, scheduler
from tirsched.schedules.moe.problem import Config, Direct, Problem, Tiles
from tirsched.schedules.tiles import epilogue_store, pipeline
from tirsched.schedules.tiles.roles import consumer_registers
from tirsched.tir_kernels._integers import ceil_div

_TOKENS, _MOST_STAGES = (16, 32, 48, 64, 96, 128, 144), 8


def shared_bytes(problem: Problem, config: Tiles) -> int:
    storing = 4 * config.warpgroups * epilogue_store.SLOT_BYTES + pipeline.barrier_bytes(
        config.stages
    )
    stages = config.stages * config.stage_bytes(problem.weights)
    return stages + storing * config.tma + scheduler.shared_bytes(problem.experts)


def _registers(problem: Problem, config: Tiles) -> int:
    """Of a thread that multiplies."""
    weights, depth = problem.weights, config.depth
    scales = 12 + 5 * weights.scale_words(depth) if weights.packed else 0
    if config.tma:
        return config.tokens + 24 + scales + hopper.at_once(config) * 3 // 4 * weights.packed
    copies = config.stage_bytes(weights) // 16 // config.threads
    return config.tokens * 5 // 4 + 56 + scales + 2 * copies


def occupancy(problem: Problem, config: Config, gpu: Gpu) -> Occupancy:
    """Of the first product."""
    if isinstance(config, Direct):
        ctas, shared = problem.pairs * problem.inner // 8, 64 * config.warps
        return Occupancy(gpu, ctas, config.warps * WARP, direct.registers(config), shared)
    rows = problem.hidden if problem.alone else 2 * problem.inner
    tiles = math.ceil(_runs(problem, config)) * ceil_div(rows, config.rows)
    registers = _registers(problem, config)
    if config.tma and config.warpgroups > 1:
        registers = registers_at_launch(config.threads)
    resources = config.threads, registers, shared_bytes(problem, config)
    return Occupancy(gpu, tiles * config.cluster, *resources, config.cluster)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if isinstance(config, Direct):
        warps = config.warps, config.split * problem.top_k
        room = REGISTERS_PER_SM // (max(*warps, 1) * WARP) >= direct.registers(config)
        within = all(1 <= count <= WARP for count in warps) and 1 <= config.unroll <= 8
        return within and room and not problem.alone
    legal = (
        config.tokens in _TOKENS
        and config.warpgroups in (1, 2)
        and config.depth in (64, 128, 256)
        and 2 <= config.stages <= _MOST_STAGES
        and config.tma <= gpu.hopper
        and 1 <= config.cluster <= 1 + config.tma
        and config.narrower <= 2 * config.tma
        and 8 * config.narrower < config.tokens
    )
    if not legal:
        return False
    limit = consumer_registers(config.warpgroups, hopper.PRODUCER_REGISTERS) if config.tma else 255
    return _registers(problem, config) <= limit and occupancy(problem, config, gpu).ctas_per_sm > 0


def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    configs: list[Config] = [
        Direct(*choice) for choice in itertools.product((4, 8, 2), (2, 1, 4), (4, 6, 1))
    ]
    depths = (128, 256, 64) if problem.weights.packed else (64,)
    forms = [(0, 1), *[(1, 1), (1, 2)] * gpu.hopper]
    for tokens, warpgroups, depth, form in itertools.product(_TOKENS, (2, 1), depths, forms):
        if not form[0] and depth > 128:  # too few such CTAs fit in an SM
            continue
        if form[1] > 1 and tokens < 128:  # a wider tile shares the weights more cheaply
            continue
        narrower = 2 * (tokens > 96 and not problem.weights.packed)
        shape = Tiles(tokens, warpgroups, depth, 2, *form, narrower=narrower * form[0])
        # More stages would leave L1 no room for the scales.
        most = _MOST_STAGES if shape.tma else 3 if problem.weights.packed else 4
        staged = (dataclasses.replace(shape, stages=stages) for stages in range(most, 1, -1))
        configs += [config for config in staged if fits(problem, config, gpu)][: 2 - shape.tma]
    legal = [config for config in configs if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, config, gpu))


def _used(problem: Problem) -> float:
    """The experts that get a token, if routing is even."""
    return float(problem.experts * (1 - (1 - 1 / problem.experts) ** problem.pairs))


def _runs(problem: Problem, config: Tiles) -> float:
    """The experts' tiles along their rows, likewise."""
    mean, each = problem.pairs / _used(problem), config.tokens * config.cluster
    if mean > 8 * each:
        return _used(problem) * (mean / each + 0.5)
    rows = NormalDist(mean, math.sqrt(mean))
    return _used(problem) * (1 + sum(1 - rows.cdf(count * each + 0.5) for count in range(1, 12)))


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    weights, products = problem.weights, 1 if problem.alone else 3
    each = products * problem.hidden * problem.inner
    read_us = each * weights.bits / 8 / gpu.bytes_per_us * MIXTURE.traffic
    if isinstance(config, Direct):
        return problem.pairs * read_us + 2 * MIXTURE.launch_us
    use, runs = occupancy(problem, config, gpu), _runs(problem, config)
    width = config.tokens - 4 * config.narrower
    width = max(width, MIXTURE.least_wgmma_tokens * config.tma * weights.packed)
    cycles = 2 * width / gpu.flops_per_cycle * (1 if config.tma else MIXTURE.mma_sync[gpu.hopper])
    cycles += weights.packed * MIXTURE.unpacking_cycles[pieces.suits(weights, config)]
    fetched = weights.bits / 8 / config.cluster + 2 * config.tokens / config.rows
    busy = overlapped(cycles, fetched / CHIP.l2_bytes_per_cycle, power=4)
    warps = 4 * config.warpgroups * use.ctas_per_sm
    busy *= 1 + MIXTURE.idle_warps / warps
    work_us = runs * config.cluster * each * busy / gpu.sms / CHIP.cycles_per_us
    in_flight = (config.stages - 1) * config.stage_bytes(weights) * use.ctas_per_sm
    memory_us = _used(problem) * read_us * (1 + MIXTURE.latency_bytes / in_flight)
    # Too few tiles leave SMs without work.
    spread = max(1, min(gpu.sms / use.tiles, 4))
    return overlapped(work_us * spread, memory_us, power=3) + 4 * MIXTURE.launch_us
