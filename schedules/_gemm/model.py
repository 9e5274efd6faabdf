"""Lists a GEMM's legal tiles and ranks them by an estimate of their time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules._gemm import ampere, hopper
from tirsched.schedules._gemm.problem import Mma, Problem, Wgmma
from tirsched.schedules._hardware import MAX_THREAD_REGISTERS, Gpu, Occupancy, ceil_div, round_up
from tirsched.schedules._tiles import ring, wgmma

Config = Wgmma | Mma

_TYPICAL_N, _TYPICAL_BATCH = 4096, 8  # stand in for symbolic sizes
_MAX_STAGES = 12
_L2_BYTES_PER_CYCLE = 48  # of one SM, while all are reading
_SHARED_BYTES_PER_CYCLE = 128
_CYCLES_PER_US = 1700
_LATENCY_CYCLES = 1100  # of a load that misses L2


def registers(config: Config) -> int:
    """Of a thread that multiplies: sums, operands, and addresses."""
    if isinstance(config, Wgmma):
        sums = config.rows // config.warpgroups * config.columns // wgmma.WARPGROUP
        return sums * 3 // 2 + 40 if config.defer else sums + 56
    rows, columns = config.rows // config.warp_rows, config.columns // config.warp_columns
    return rows * columns // 32 + (rows + columns) // 2 + 56


def occupancy(problem: Problem, m: int, config: Config, gpu: Gpu) -> Occupancy:
    across = ceil_div(problem.n or _TYPICAL_N, config.columns)
    down, batch = ceil_div(m, config.rows), problem.batch or _TYPICAL_BATCH
    if isinstance(config, Mma):
        return Occupancy(
            gpu,
            batch * down * across,
            config.threads,
            registers(config),
            ampere.shared_bytes(config),
        )
    ctas = batch * round_up(down, config.cluster_rows) * round_up(across, config.cluster_columns)
    # The launch takes a whole SM's registers, which the roles then trade.
    at_launch = min(65536 // config.threads // 8 * 8, MAX_THREAD_REGISTERS)
    return Occupancy(
        gpu,
        ctas * config.split,
        config.threads,
        at_launch,
        hopper.shared_bytes(config),
        config.cluster,
    )


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if (
        min(v for name, v in dataclasses.asdict(config).items() if name not in ("trim", "defer"))
        < 1
    ):
        return False
    legal = _wgmma_fits(problem, config, gpu) if isinstance(config, Wgmma) else _mma_fits(config)
    return legal and config.stages >= 2 and occupancy(problem, 1, config, gpu).ctas_per_sm > 0


def _wgmma_fits(problem: Problem, config: Wgmma, gpu: Gpu) -> bool:
    column_unit = 32 if problem.layout == "kn" else 8
    partial_sums = config.rows * config.columns * 4
    return (
        gpu.hopper
        and problem.tma
        and config.warpgroups <= 3
        and config.rows % (wgmma.ROWS * config.warpgroups) == 0
        and max(config.rows, config.columns) <= 256
        and config.columns % column_unit == 0
        and config.columns % (8 * config.split) == 0
        and config.depth in (64, 128, 256)
        and config.stages <= 32
        and max(config.cluster_rows, config.cluster_columns) <= 2
        and config.cluster in (1, 2, 4, 8)
        and registers(config) <= ring.consumer_registers(config.warpgroups)
        and (
            config.split == 1
            or (
                config.split == config.cluster <= ceil_div(problem.k, config.depth)
                and partial_sums <= config.stages * hopper.stage_bytes(config)
                and not config.defer
                and not problem.grouped  # a CTA without a tile would miss its cluster's barrier
            )
        )
    )


def _mma_fits(config: Mma) -> bool:
    sizes = (
        config.rows,
        config.columns,
        config.depth,
        config.warp_rows,
        config.warp_columns,
        config.split,
    )
    return (
        all(size & (size - 1) == 0 for size in sizes)
        and 64 <= config.threads <= 512
        and config.rows >= 16 * config.warp_rows
        and config.columns >= max(16, 8 * config.split) * config.warp_columns
        and config.depth >= 32 * config.split
    )


def _wgmma_tiles(gpu: Gpu) -> Iterator[Wgmma]:
    clusters = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8)]
    shapes = [(64, 1), (128, 2), (192, 3), (256, 2)]
    for (rows, warpgroups), columns, cluster in itertools.product(
        shapes, range(16, 257, 8), clusters
    ):
        bare = Wgmma(rows, columns, warpgroups, 0, 64, *cluster)
        room = gpu.shared_per_cta - hopper.shared_bytes(bare) - ring.barrier_bytes(_MAX_STAGES)
        stages = min(room // hopper.stage_bytes(bare), _MAX_STAGES)
        # A wave reads least from memory when its tiles form a square.
        band = 2 ** int(math.log2(gpu.sms * columns / rows) / 2)
        for defer in (0, 1):
            yield dataclasses.replace(bare, stages=stages, band=max(band, 2), defer=defer)


def _mma_tiles() -> Iterator[Mma]:
    warp_tiles = [(64, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32)]
    warps = [
        (2, 4, 1),
        (4, 2, 1),
        (2, 2, 1),
        (1, 4, 1),
        (2, 2, 2),
        (1, 2, 2),
        (2, 1, 2),
        (1, 1, 4),
        (1, 2, 4),
        (2, 1, 4),
    ]
    for (rows, columns), (down, across, split), depth, stages in itertools.product(
        warp_tiles, warps, (32, 64), (3, 4)
    ):
        yield Mma(rows * down, columns * across, depth * split, down, across, stages, split)


def estimate_us(problem: Problem, m: int, config: Config, gpu: Gpu) -> float:
    """The constants are fitted to H100 measurements, for rank rather than for absolute time."""
    use = occupancy(problem, m, config, gpu)
    rows, columns, depth = config.rows, config.columns, config.depth
    cores = 2 * rows * columns * depth / gpu.flops_per_cycle
    present_rows = min(rows, m)  # rows past the edge are not fetched
    steps = ceil_div(problem.k, depth)
    if isinstance(config, Wgmma):
        fetched = present_rows / config.cluster_columns + columns / config.cluster_rows
        read = rows // wgmma.ROWS * (wgmma.ROWS + columns)
        steps, in_turn, at_once = ceil_div(steps, config.split), use.waves, 1
        step_overhead = 90.0 if config.warpgroups > 2 else 0.0
        finish = 300 + rows * columns / 48 / (use.waves if config.defer else 1)
        if config.split > 1:
            finish += 900 * config.split + rows * columns / 2
    else:
        fetched = present_rows + columns
        read = rows * config.warp_columns + columns * config.warp_rows
        in_turn = ceil_div(use.tiles, gpu.sms)
        at_once = min(use.ctas_per_sm, in_turn)
        step_overhead = 150 / at_once
        cores *= 1 + 2 / (config.threads // 32 * at_once)  # few warps leave gaps in the issue
        finish = (_LATENCY_CYCLES + 700 + rows * columns * config.split / 16) / at_once
    limits = [
        cores,
        (read + rows + columns) * depth * 2 / _SHARED_BYTES_PER_CYCLE,
        fetched * depth * 2 / _L2_BYTES_PER_CYCLE,
        _LATENCY_CYCLES / (config.stages - 1) / at_once,
    ]
    # The limits overlap, but not perfectly; and whatever moves costs power, and so clock speed.
    step = sum(limit**6 for limit in limits) ** (1 / 6) + step_overhead
    compute = in_turn * (steps * step + finish) / _CYCLES_PER_US
    n = problem.n or _TYPICAL_N
    moved = (problem.batch or _TYPICAL_BATCH) * 2 * (problem.k * (m + n) + m * n)
    return math.hypot(compute, moved / gpu.bytes_per_us)


@functools.cache
def candidates(problem: Problem, m: int, gpu: Gpu) -> list[Config]:
    tiles: list[Config] = [*(_wgmma_tiles(gpu) if gpu.hopper and problem.tma else _mma_tiles())]
    legal = [config for config in tiles if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, m, config, gpu))
