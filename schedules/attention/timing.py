"""The time model of attention. Its fitted numbers are in `core.calibration`."""

import math
from typing import NamedTuple

from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.resources import occupancy, splits
from tirsched.schedules.core.calibration import ATTENTION, Attention, overlapped
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles import wgmma
from tirsched.tir_kernels._integers import ceil_div

_FEW_TILES = 8  # up to here, rounding counts: to whole tiles, and to whole steps in each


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
        merged = min(config.rows, sizes.q_len * problem.group) * problem.v_width / config.threads
        merge += fit.cluster_cta_us * use.tiles / gpu.sms + merged / fit.cluster_merged_per_us
        parts = config.cluster
    scores, (mean, most) = config.rows * config.keys, _steps(problem, sizes, config)
    step = _Step(
        repeats=mean / parts,
        most=math.ceil(most / parts),
        core_cycles=gpu.tensor_cycles(2 * scores * (problem.width + problem.v_width)),
        exp_cycles=scores * (1 + problem.softcap) / chip.exps_per_cycle,  # a tanh costs one too
    )
    keys = sizes.batch * problem.kv_heads * min(sizes.kv_len, most * config.keys)
    row_items = problem.dim + (problem.v_dim or problem.dim)
    moved = row_items * (keys * problem.item_bytes + rows * 2)
    memory = gpu.memory_us(moved) * fit.traffic
    if isinstance(config, Wgmma):
        busy = overlapped(_hopper_us(problem, config, use, step), memory, power=fit.overlap)
        return fit.launch_us + busy
    return fit.mma_launch_us + _ampere_us(problem, config, use, step, memory) + merge


class _Step(NamedTuple):
    repeats: float  # in an average CTA
    most: int  # in the longest one
    core_cycles: float
    exp_cycles: float


def _steps(problem: Problem, sizes: Sizes, config: Config) -> tuple[float, int]:
    """Of an average tile, and of the longest."""
    queries = max(config.rows // (problem.group if isinstance(config, Mma) else 1), 1)
    queries, most = min(queries, sizes.q_len), ceil_div(sizes.kv_len, config.keys)
    if not problem.causal and not problem.window:
        return most, most
    if not problem.window and sizes.q_len <= _FEW_TILES * queries:
        ends = range(sizes.kv_len, sizes.kv_len - sizes.q_len, -queries)
        return sum(ceil_div(max(end, 1), config.keys) for end in ends) / len(ends), most
    seen = sizes.kv_len - problem.causal * min(sizes.q_len, sizes.kv_len) / 2
    seen = min(seen, problem.window * (2 - problem.causal) or seen) + queries / 2
    mean = seen / config.keys + (1 - math.gcd(queries, config.keys) / config.keys) / 2
    return mean, min(math.ceil(mean), most) if problem.window else most


def _turns(tiles: int, places: int, step: _Step, fit: Attention) -> float:
    """How many average tiles the busiest of `places` takes in turn."""
    mean = tiles / places
    if step.most - step.repeats < 1 and mean < _FEW_TILES:
        return ceil_div(tiles, places)
    return max(mean + fit.uneven_tiles, 1)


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
    between += config.rows * problem.v_width / fit.stored_per_cycle
    in_turn = _turns(use.tiles, use.gpu.sms, step, fit) * (step.repeats * cycles + between)
    return _microseconds(use.gpu, max(in_turn, step.most * cycles + between))


def _ampere_us(problem: Problem, config: Mma, use: Occupancy, step: _Step, memory: float) -> float:
    """The limits are an SM's throughput, the waits of one CTA after another, and memory."""
    gpu, keys, row_items = use.gpu, config.keys, problem.width + problem.v_width
    chip, fit = gpu.fit.chip, gpu.fit.attention
    at_once = min(use.ctas_per_sm, ceil_div(use.tiles, gpu.sms))
    block_bytes = keys * row_items * problem.item_bytes
    read = (2 * keys * config.warp_rows + config.rows * config.warp_keys + 2 * keys) * row_items
    products = step.core_cycles * (fit.mma_slowdown if gpu.hopper else 1)
    products += block_bytes * config.warp_rows / fit.widened_per_cycle * (problem.item_bytes == 1)
    softmax, warps = fit.exposed_exps * step.exp_cycles, config.threads // WARP
    moving = read / chip.shared_bytes_per_cycle, block_bytes / fit.fetched_per_cycle
    busy = overlapped(products + softmax / at_once, *moving, power=fit.overlap)
    busy *= 1 + 1 / (warps * at_once)  # few warps leave gaps in the issue
    busy += fit.barrier_cycles / at_once + (problem.page > 0) * keys / fit.paged_keys_per_cycle
    ends = config.rows * config.warp_keys * problem.v_width / fit.mma_stored_per_cycle
    turns = _turns(use.tiles, gpu.sms, step, fit)
    throughput = _microseconds(gpu, turns * (step.repeats * busy + ends))

    load_us = fit.load_us + fit.lookup_us * (problem.page > 0)
    step_us = 2 * load_us / (config.slots - fit.busy_slots)  # for keys, and for values
    step_us += _microseconds(gpu, fit.lone_warp_slowdown * (products + softmax) / warps)
    step_us += _microseconds(gpu, fit.paged_step_cycles * (problem.page > 0))
    cta_us = _microseconds(gpu, fit.cta_cycles)
    in_waves = _turns(use.tiles, use.slots, step, fit) * (step.repeats * step_us + cta_us)
    waiting = max(in_waves, step.most * step_us + cta_us)

    # An early launch piles its CTAs into the room that the previous kernel leaves, if not all fit.
    if gpu.hopper and not problem.page and use.tiles < use.slots < 2 * use.tiles:
        memory *= 1 + fit.crowding * (use.slots / use.tiles - 1)
    in_flight = min(use.tiles, use.slots) * min(config.slots / 2, step.most) * block_bytes
    drain = fit.paged_drain if problem.page else fit.drain
    idle = fit.wave_us * use.waves / at_once + drain * gpu.memory_us(in_flight)
    missed = abs(config.prefetch * at_once - ATTENTION.prefetched_keys) / ATTENTION.prefetched_keys
    if config.cluster > 1:  # so few keys are all fetched
        missed = not config.prefetch
    idle += fit.prefetch_us * (missed - 1)
    if problem.page:
        idle += fit.paged_start_us + fit.shares_us * (config.cluster == 1)
    return overlapped(throughput, waiting, memory, power=fit.mma_overlap) + idle


def _microseconds(gpu: Gpu, cycles: float) -> float:
    return cycles / (gpu.fit.chip.cycles_per_us * gpu.fit.attention.clock_share)
