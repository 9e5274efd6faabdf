"""The time model of attention. Its fitted numbers are in `core.calibration`."""

import math
from typing import NamedTuple

from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.resources import occupancy, splits
from tirsched.schedules.core.calibration import ATTENTION, overlapped
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles import wgmma
from tirsched.tir_kernels._integers import ceil_div


def estimate_us(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> float:
    chip, fit = gpu.fit.chip, gpu.fit.attention
    use, parts = occupancy(problem, sizes, config, gpu), splits(problem, sizes, config, gpu)
    rows = sizes.batch * sizes.q_len * problem.heads
    # `merge_us` was measured with one query, and so covers its records.
    partial_bytes = 4 * rows * parts * problem.v_width * (sizes.q_len > 1)
    merge = fit.merge_us + fit.merge_part_us * parts + partial_bytes / fit.partial_bytes_per_us
    merge *= parts > 1
    if isinstance(config, Mma) and config.cluster > 1:
        merge = fit.cluster_merge_us + fit.eight_warps_us * (config.warp_keys > 4)
        parts = config.cluster
    scores = config.rows * config.keys
    step = _Step(
        repeats=_steps(problem, sizes, config) / parts,
        core_cycles=gpu.tensor_cycles(2 * scores * (problem.width + problem.v_width)),
        exp_cycles=scores * (1 + problem.softcap) / chip.exps_per_cycle,  # a tanh costs one too
    )
    keys = sizes.batch * problem.kv_heads * min(sizes.kv_len, parts * step.repeats * config.keys)
    row_items = problem.dim + (problem.v_dim or problem.dim)
    key_bytes, query_bytes = keys * row_items * problem.item_bytes, rows * row_items * 2
    if isinstance(config, Wgmma):
        memory = gpu.memory_us(key_bytes + query_bytes)
        return fit.launch_us + max(_hopper_us(problem, config, use, step), memory)
    own = _ampere_us(problem, config, use, step, key_bytes)
    return fit.mma_launch_us + own + fit.exposed_queries * gpu.memory_us(query_bytes) + merge


class _Step(NamedTuple):
    repeats: float  # in an average CTA
    core_cycles: float
    exp_cycles: float


def _steps(problem: Problem, sizes: Sizes, config: Config) -> float:
    """Of an average tile."""
    queries = min(config.rows // (problem.group if isinstance(config, Mma) else 1), sizes.q_len)
    if not problem.causal and not problem.window:
        return ceil_div(sizes.kv_len, config.keys)
    seen = sizes.kv_len - problem.causal * min(sizes.q_len, sizes.kv_len) / 2
    seen = min(seen, problem.window * (2 - problem.causal) or seen) + queries / 2
    return seen / config.keys + (1 - math.gcd(queries, config.keys) / config.keys) / 2


def _hopper_us(problem: Problem, config: Wgmma, use: Occupancy, step: _Step) -> float:
    chip, fit = use.gpu.fit.chip, use.gpu.fit.attention
    queries = wgmma.ROWS * (1 - config.q_in_registers)
    items = (config.keys + queries) * problem.width + config.keys * problem.v_width
    read = config.warpgroups * items * 2 / chip.shared_bytes_per_cycle
    own = (step.core_cycles / 2 + fit.softmax_per_exp * step.exp_cycles) / config.warpgroups
    limits = step.core_cycles, step.exp_cycles, read, own + fit.own_step_cycles
    cycles = overlapped(*limits, power=fit.overlap) * fit.step_scale
    between = fit.tile_cycles + fit.one_store_slot_cycles * (config.store_slots < 2)
    between += fit.one_q_stage_cycles * (config.q_stages + config.q_in_registers < 2)
    tiles = max(use.tiles / use.gpu.sms + fit.uneven_tiles, 1)
    return _microseconds(use.gpu, tiles * (step.repeats * cycles + between))


def _ampere_us(problem: Problem, config: Mma, use: Occupancy, step: _Step, moved: float) -> float:
    gpu, keys, row_bytes = use.gpu, config.keys, problem.width + problem.v_width
    chip, fit = gpu.fit.chip, gpu.fit.attention
    in_turn = ceil_div(use.tiles, gpu.sms)
    at_once = min(use.ctas_per_sm, in_turn)
    read = (2 * keys * config.warp_rows + config.rows * config.warp_keys + 2 * keys) * row_bytes
    math_cycles = step.core_cycles * (fit.mma_slowdown if gpu.hopper else 1)
    math_cycles += fit.exposed_exps * step.exp_cycles / at_once
    busy = overlapped(math_cycles, read / chip.shared_bytes_per_cycle, power=fit.overlap)
    busy *= 1 + 1 / (config.threads // WARP * at_once)  # few warps leave gaps in the issue
    busy += fit.barrier_cycles / at_once
    compute = _microseconds(gpu, in_turn * (step.repeats * busy + fit.cta_cycles / at_once))
    in_flight = min(use.tiles, use.slots) * (config.slots - fit.busy_slots) * keys * row_bytes
    in_flight *= problem.item_bytes / 2
    latency = moved / in_flight * fit.load_us
    memory = overlapped(gpu.memory_us(moved), latency, power=fit.overlap)
    if not problem.page and in_turn > 1:  # a cache's keys are shared out evenly
        tile_bytes, last = moved / use.tiles, use.tiles - (in_turn - 1) * gpu.sms
        alone = tile_bytes / fit.sm_bytes_per_us
        memory += max(alone - gpu.memory_us(last * tile_bytes), 0)
    # A CTA's start and end are idle time, and so is the draining of what is in flight.
    ends = fit.wave_us * use.waves / at_once + fit.drain * gpu.memory_us(in_flight)
    missed = abs(config.prefetch * at_once - ATTENTION.prefetched_keys) / ATTENTION.prefetched_keys
    if config.cluster > 1:  # so few keys are all fetched
        missed = not config.prefetch
    ends += fit.prefetch_us * (missed - 1)
    return overlapped(compute, memory, power=fit.overlap) + ends


def _microseconds(gpu: Gpu, cycles: float) -> float:
    return cycles / (gpu.fit.chip.cycles_per_us * gpu.fit.attention.clock_share)
