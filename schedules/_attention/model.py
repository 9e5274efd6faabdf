"""Lists attention's legal blocks, and ranks them by an estimate of their time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tirsched.schedules._attention import ampere, hopper
from tirsched.schedules._attention.problem import Mma, Problem, Wgmma
from tirsched.schedules._attention.splits import LEAST_KEYS
from tirsched.schedules._hardware import MAX_THREAD_REGISTERS, WARP, Gpu, Occupancy, ceil_div
from tirsched.schedules._tiles import ring, wgmma
from tirsched.tir_kernels._attention import SPLIT_UNIT

Config = Wgmma | Mma

FEW_QUERIES = 32  # up to here a fixed split size applies; longer runs of queries are never split
MOST_SPREAD = 4
_CYCLES_PER_US = 1650
_EXPS_PER_CYCLE = 16  # of one SM
_SHARED_BYTES_PER_CYCLE = 128
_LOAD_US = 0.75  # of a load from memory, while all SMs are reading
_MERGE_US, _PART_US = 2.5, 0.06
_PREFETCHED_KEYS = 128  # of one SM; more would keep the previous kernel from ending


class Sizes(NamedTuple):
    """The lengths that blocks are ranked for."""

    batch: int
    q_len: int
    kv_len: int


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: scores, weights, sums, and addresses."""
    width = problem.width
    if isinstance(config, Wgmma):
        words = config.keys * 3 // 2 + width + config.q_in_registers * width // 2
        extra = 26 + 6 * (problem.mask or bool(problem.bias) or problem.packed)
        return config.rows // config.warpgroups * words // wgmma.WARPGROUP + extra
    words = config.keys // config.warp_keys + width
    lookups = problem.mask or problem.bias or problem.packed or problem.page
    return config.rows // config.warp_rows * words // WARP + (80 if lookups else 56)


def _tiles(problem: Problem, sizes: Sizes, config: Config) -> int:
    fan = problem.group if isinstance(config, Mma) else 1
    return sizes.batch * problem.heads // fan * ceil_div(sizes.q_len * fan, config.rows)


def splits(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> int:
    if isinstance(config, Wgmma) or not config.spread:
        return 1
    if problem.split:
        return ceil_div(sizes.kv_len, problem.split)
    wanted = gpu.sms * config.spread // _tiles(problem, sizes, config)
    return max(min(wanted, sizes.kv_len // LEAST_KEYS), 1)


def occupancy(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> Occupancy:
    tiles = _tiles(problem, sizes, config) * splits(problem, sizes, config, gpu)
    if isinstance(config, Wgmma):
        at_launch = min(65536 // config.threads // 8 * 8, MAX_THREAD_REGISTERS)
        return Occupancy(
            gpu, tiles, config.threads, at_launch, hopper.shared_bytes(problem, config)
        )
    size = ampere.shared_bytes(problem, config)
    return Occupancy(gpu, tiles, config.threads, registers(problem, config), size)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    fixed = bool(problem.split) and problem.q_len <= FEW_QUERIES
    if config.keys not in range(32, 257, 32 if problem.mask else 16) or config.rows < 1:
        return False
    if isinstance(config, Wgmma):
        legal = gpu.hopper and problem.tma and not fixed and _wgmma_fits(problem, config)
    else:
        legal = not config.prefetch or (gpu.hopper and problem.page > 0 and not problem.mask)
        legal = (
            legal
            and _mma_fits(problem, config)
            and not (problem.split and fixed != bool(config.spread))
        )
    return legal and occupancy(problem, Sizes(1, 1, 1), config, gpu).ctas_per_sm > 0


def _wgmma_fits(problem: Problem, config: Wgmma) -> bool:
    return (
        config.warpgroups in (2, 3)
        and config.rows == wgmma.ROWS * config.warpgroups
        and 2 <= config.stages <= 8
        and {config.q_stages, config.bias_stages, config.outlet_slots} <= {1, 2}
        and registers(problem, config)
        <= ring.consumer_registers(config.warpgroups, hopper.producer_registers(config))
    )


def _mma_fits(problem: Problem, config: Mma) -> bool:
    sizes = (config.rows, config.keys, config.warp_rows, config.warp_keys)
    return (
        all(size > 0 and size & (size - 1) == 0 for size in sizes)
        and 64 <= config.threads <= 256
        and config.rows >= 16 * config.warp_rows
        and 16 * config.warp_keys <= config.keys <= SPLIT_UNIT
        and problem.width % (8 * config.warp_keys) == 0
        and 2 <= config.slots <= 16
        and config.spread <= MOST_SPREAD
    )


def _wgmma_blocks(problem: Problem, gpu: Gpu) -> Iterator[Wgmma]:
    """Each block with the deepest buffers that fit, giving up the least useful first."""
    bias_stages = (2, 1) if problem.bias == "tiles" else (1,)
    for groups, keys, held in itertools.product((2, 3), range(64, 257, 16), (0, 1)):
        q_stages = (1,) if held else (2, 1)
        buffers = [(3, q_stages[0], 2), *((2, q, slots) for slots in (2, 1) for q in q_stages)]
        options = (
            Wgmma(wgmma.ROWS * groups, keys, groups, stages, q, held, slots, bias)
            for stages, q, slots in buffers
            for bias in bias_stages
        )
        yield from itertools.islice((one for one in options if fits(problem, one, gpu)), 1)


def _mma_blocks() -> Iterator[Mma]:
    warps = [(16, 1, 2), (16, 1, 4), (16, 1, 8), (32, 2, 2), (32, 2, 4), (64, 4, 1), (64, 4, 2)]
    warps += [(128, 4, 1), (128, 8, 1), (256, 8, 1)]
    for (rows, down, across), keys, slots, spread in itertools.product(
        warps, (32, 64, 128), (2, 3, 4, 6, 8), range(MOST_SPREAD + 1)
    ):
        for prefetch in (0, 32, 64, 128) if rows <= 32 else (0,):
            yield Mma(rows, keys, down, across, slots, spread, prefetch)


def _steps(problem: Problem, sizes: Sizes, config: Config) -> float:
    """Of an average tile."""
    queries = min(config.rows // (problem.group if isinstance(config, Mma) else 1), sizes.q_len)
    if not problem.causal and not problem.window:
        return ceil_div(sizes.kv_len, config.keys)
    seen = sizes.kv_len - problem.causal * min(sizes.q_len, sizes.kv_len) / 2
    seen = min(seen, problem.window * (2 - problem.causal) or seen) + queries / 2
    return seen / config.keys + (1 - math.gcd(queries, config.keys) / config.keys) / 2


def _soft_max(*limits: float) -> float:
    """The limits overlap, but not perfectly."""
    return float(sum(limit**3 for limit in limits) ** (1 / 3))


def estimate_us(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> float:
    """The constants are fitted to H100 measurements, for rank rather than for absolute time."""
    use, parts = occupancy(problem, sizes, config, gpu), splits(problem, sizes, config, gpu)
    rows, keys, width = config.rows, config.keys, problem.width
    steps = _steps(problem, sizes, config) / parts
    cores = 4 * rows * keys * width / gpu.flops_per_cycle
    exps = rows * keys * (1 + problem.softcap) / _EXPS_PER_CYCLE
    if isinstance(config, Wgmma):
        read = rows // 64 * (2 * keys + 64 * (1 - config.q_in_registers)) * width * 2
        own_turn = (cores / 2 + 1.9 * exps) / config.warpgroups + 600
        step = _soft_max(cores, exps, read / _SHARED_BYTES_PER_CYCLE, own_turn) * 0.94
        starved = config.q_stages + config.q_in_registers < 2
        between = 1800 + 330 * (config.outlet_slots < 2) + 1000 * starved
        return max(use.tiles / gpu.sms + 0.3, 1) * (steps * step + between) / _CYCLES_PER_US + 3
    in_turn = ceil_div(use.tiles, gpu.sms)
    at_once = min(use.ctas_per_sm, in_turn)
    read = (2 * keys * config.warp_rows + rows * config.warp_keys + 2 * keys) * width * 2
    cores *= 1.5 if gpu.hopper else 1  # mma.sync reaches two thirds of wgmma's rate
    busy = _soft_max(cores + 1.5 * exps / at_once, read / _SHARED_BYTES_PER_CYCLE)
    busy = busy * (1 + 1 / (config.threads // WARP * at_once)) + 150 / at_once
    compute = in_turn * (steps * busy + 2000 / at_once) / _CYCLES_PER_US
    moved = (
        sizes.batch * problem.kv_heads * min(sizes.kv_len, parts * steps * keys) * 4 * problem.dim
    )
    in_flight = min(use.tiles, use.slots) * (config.slots - 1.5) * keys * width * 2
    memory = _soft_max(moved / gpu.bytes_per_us, moved / in_flight * _LOAD_US)
    # A CTA's start and end are idle time, and so is the draining of what is in flight.
    ends = 0.5 * use.waves / at_once + 0.33 * in_flight / gpu.bytes_per_us
    ends += abs(config.prefetch * at_once - _PREFETCHED_KEYS) / _PREFETCHED_KEYS - 1
    return _soft_max(compute, memory) + ends + (_MERGE_US + _PART_US * parts) * (parts > 1)


@functools.cache
def candidates(problem: Problem, sizes: Sizes, gpu: Gpu) -> list[Config]:
    """Of those that differ only in a `spread` which changes nothing here, one is kept."""
    blocks: list[Config] = [*_wgmma_blocks(problem, gpu), *_mma_blocks()]
    distinct: dict[tuple[Config, int], Config] = {}
    for config in blocks:
        if not fits(problem, config, gpu):
            continue
        if isinstance(config, Mma):
            if config.spread > occupancy(problem, sizes, config, gpu).ctas_per_sm:
                continue
            # With a symbolic batch the count of splits is not known, so splitting stays possible.
            effect = splits(problem, sizes, config, gpu) if problem.batch else config.spread
            if config.spread or problem.batch or problem.q_len > FEW_QUERIES:
                distinct.setdefault((dataclasses.replace(config, spread=0), effect), config)
        else:
            distinct[config, 1] = config
    return sorted(distinct.values(), key=lambda one: estimate_us(problem, sizes, one, gpu))
