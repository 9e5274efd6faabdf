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
    merge = _merge_us(problem, sizes, config, use, parts)
    parts = max(parts, getattr(config, "cluster", 1))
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


def _merge_us(problem: Problem, sizes: Sizes, config: Config, use: Occupancy, parts: int) -> float:
    fit = use.gpu.fit.attention
    if isinstance(config, Mma) and config.cluster > 1:
        merged = min(config.rows, sizes.q_len * problem.group) * problem.v_width / config.threads
        own = merged / fit.cluster_merged_per_us + fit.eight_warps_us * (config.warp_keys > 4)
        return fit.cluster_merge_us + fit.cluster_cta_us * use.tiles / use.gpu.sms + own
    # `merge_us` was measured with one query, and so covers its records.
    rows = sizes.batch * sizes.q_len * problem.heads * (sizes.q_len > 1)
    each = fit.merge_part_us + 4 * rows * problem.v_width / fit.partial_bytes_per_us
    return (fit.merge_us + each * parts) * (parts > 1)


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
    between: float = fit.tile_cycles + fit.one_store_slot_cycles * (config.store_slots < 2)
    between += fit.one_q_stage_cycles * (config.q_stages + config.q_in_registers < 2)
    between += config.rows * problem.v_width / fit.stored_per_cycle
    in_turn = _turns(use.tiles, use.gpu.sms, step, fit) * (step.repeats * cycles + between)
    return _microseconds(use.gpu, max(in_turn, step.most * cycles + between))


def _ampere_us(problem: Problem, config: Mma, use: Occupancy, step: _Step, memory: float) -> float:
    fit = use.gpu.fit.attention
    # An early launch piles its CTAs into the room that the previous kernel leaves, if not all fit.
    if use.gpu.hopper and not problem.page and use.tiles < use.slots < 2 * use.tiles:
        memory *= 1 + fit.crowding * (use.slots / use.tiles - 1)
    cta = _Cta(problem, config, use, step)
    limits = cta.throughput_us(), cta.waiting_us(), memory
    return overlapped(*limits, power=fit.mma_overlap) + cta.idle_us()


class _Cta:
    """Of the Ampere form."""

    def __init__(self, problem: Problem, config: Mma, use: Occupancy, step: _Step) -> None:
        self.problem, self.config, self.use, self.step = problem, config, use, step
        self.fit = fit = use.gpu.fit.attention
        self.at_once = min(use.ctas_per_sm, ceil_div(use.tiles, use.gpu.sms))
        self.block_bytes = config.keys * (problem.width + problem.v_width) * problem.item_bytes
        widened = self.block_bytes * config.warp_rows * (problem.item_bytes == 1)
        self.product_cycles = step.core_cycles * (fit.mma_slowdown if use.gpu.hopper else 1)
        self.product_cycles += widened / fit.widened_per_cycle
        self.softmax_cycles = fit.exposed_exps * step.exp_cycles

    def throughput_us(self) -> float:
        """The work of the busiest SM."""
        problem, config, gpu, fit = self.problem, self.config, self.use.gpu, self.fit
        lines = 2 * config.keys * (config.warp_rows + 1) + config.rows * config.warp_keys
        busy = overlapped(
            self.product_cycles + self.softmax_cycles / self.at_once,
            lines * (problem.width + problem.v_width) / gpu.fit.chip.shared_bytes_per_cycle,
            self.block_bytes / fit.fetched_per_cycle,
            power=fit.overlap,
        )
        busy *= 1 + WARP / (config.threads * self.at_once)  # few warps leave gaps in the issue
        busy += fit.barrier_cycles / self.at_once
        busy += config.keys / fit.paged_keys_per_cycle * (problem.page > 0)
        stores = config.rows * config.warp_keys * problem.v_width / fit.mma_stored_per_cycle
        turns = _turns(self.use.tiles, gpu.sms, self.step, fit)
        return _microseconds(gpu, turns * (self.step.repeats * busy + stores))

    def waiting_us(self) -> float:
        """The time of one CTA after another, if they had their SM to themselves."""
        config, use, step, fit = self.config, self.use, self.step, self.fit
        paged = self.problem.page > 0
        own = (self.product_cycles + self.softmax_cycles) * WARP / config.threads
        own = own * fit.lone_warp_slowdown + fit.paged_step_cycles * paged
        loads_us = 2 * (fit.load_us + fit.lookup_us * paged)  # of keys, and of values
        step_us = _microseconds(use.gpu, own) + loads_us / (config.slots - fit.busy_slots)
        ends_us = _microseconds(use.gpu, fit.cta_cycles)
        in_waves = _turns(use.tiles, use.slots, step, fit) * (step.repeats * step_us + ends_us)
        return max(in_waves, step.most * step_us + ends_us)

    def idle_us(self) -> float:
        """Between waves, and while the loads in flight drain; less what a prefetch saves."""
        config, use, fit, paged = self.config, self.use, self.fit, self.problem.page > 0
        blocks = min(use.tiles, use.slots) * min(config.slots / 2, self.step.most)
        idle = fit.wave_us * use.waves / self.at_once
        drain = fit.paged_drain if paged else fit.drain
        idle += drain * use.gpu.memory_us(blocks * self.block_bytes)
        idle += (fit.paged_start_us + fit.shares_us * (config.cluster == 1)) * paged
        missed = abs(config.prefetch * self.at_once / ATTENTION.prefetched_keys - 1)
        if config.cluster > 1:  # so few keys are all fetched
            missed = not config.prefetch
        return idle - fit.prefetch_us * (1 - missed)


def _microseconds(gpu: Gpu, cycles: float) -> float:
    return cycles / (gpu.fit.chip.cycles_per_us * gpu.fit.attention.clock_share)
