"""Lists a GEMM's legal tiles and ranks them by an estimate of their time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules._gemm import ampere, hopper, scales, zeros
from tirsched.schedules._gemm.problem import Mma, Problem, Wgmma
from tirsched.schedules._hardware import (
    MAX_THREAD_REGISTERS,
    RESERVED_SHARED,
    Gpu,
    Occupancy,
    ceil_div,
    round_up,
)
from tirsched.schedules._tiles import ring, wgmma
from tirsched.tir_kernels._quantize import FP8, FP8_BLOCK

Config = Wgmma | Mma

_TYPICAL_N, _TYPICAL_BATCH = 4096, 8  # stand in for symbolic sizes
_MAX_STAGES, _ENOUGH_STAGES = 12, 6
_INT4_DEPTHS = (64, 128, 256)
_DEEP_STAGES = 4  # unpacking sets the pace, and more requests at once only delay the first
_MOST_PRODUCER_REGISTERS = 88
_PREFETCHED_STEPS, _LEAST_PREFETCHED_BYTES = 5, 7 * 1024  # smaller boxes only delay the real loads
_STREAMING_ROWS = 256  # up to here, the weights' bytes set the time
_SHORT_SUM, _SHORT_PREFETCHED_STEPS = 2048, 2  # more of so short a sum costs more than it saves
_FEW_ROWS = 512  # up to here, CTAs that share activations only wait for each other
_SWITCHES = ("trim", "defer", "unpack", "prefetch")
_L2_BYTES_PER_CYCLE = 48  # of one SM, while all are reading
_SHARED_BYTES_PER_CYCLE = 128
_UNPACKED_PER_CYCLE = 40  # int4 weights to 16 bits, at four instructions for each pair
_NARROW_PRODUCT_CYCLES = 64  # a band of fp8 rows takes this long to read
_CYCLES_PER_US = 1700
_LATENCY_CYCLES = 1100  # of a load that misses L2


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: sums, operands, and addresses."""
    words = 2 * scales.row_words(problem, config.depth)  # of a band
    if isinstance(config, Mma):
        rows, columns = config.rows // config.warp_rows, config.columns // config.warp_columns
        ahead = ceil_div(config.depth, problem.int4_group) * 8 if problem.int4_group else 0
        return rows * columns // 32 + (rows + columns) // 2 + 56 + rows // 16 * ahead
    bands = config.rows // config.warpgroups // wgmma.ROWS
    sums = bands * config.columns // 2
    if problem.dtype == FP8:
        partials = config.partials * config.columns // config.pieces // 2
        if not problem.int4_group:
            return sums + partials + 24 + 8 * bands
        unpacked = 16 * min(config.partials, bands)
        return sums + partials + unpacked + 24 + 12 * bands + 4 * zeros.token_bands(problem, config)
    unpacked = bands * (config.at_once // 2 + words) if words else 0
    return unpacked + (sums * 3 // 2 + 40 if config.defer else sums + 56)


def _has_room_to_stage(problem: Problem, config: Wgmma) -> bool:
    wanted = scales.staging_registers(problem, config)
    left = ring.consumer_registers(config.warpgroups, wanted)
    return wanted <= _MOST_PRODUCER_REGISTERS and registers(problem, config) <= left


def producer_registers(problem: Problem, config: Wgmma) -> int:
    roomy = _has_room_to_stage(problem, config)
    return scales.staging_registers(problem, config) if roomy else ring.PRODUCER_REGISTERS


def _sides(problem: Problem, m: int) -> tuple[int, int]:
    """The lengths that a tile's rows and columns divide."""
    n = problem.n or _TYPICAL_N
    return (n, m) if problem.int4_group else (m, n)


def occupancy(problem: Problem, m: int, config: Config, gpu: Gpu) -> Occupancy:
    (height, width), batch = _sides(problem, m), problem.batch or _TYPICAL_BATCH
    down, across = ceil_div(height, config.rows), ceil_div(width, config.columns)
    if isinstance(config, Mma):
        return Occupancy(
            gpu,
            batch * down * across,
            config.threads,
            registers(problem, config),
            ampere.shared_bytes(problem, config),
        )
    ctas = batch * round_up(down, config.cluster_rows) * round_up(across, config.cluster_columns)
    # The launch takes a whole SM's registers, which the roles then trade.
    at_launch = min(65536 // config.threads // 8 * 8, MAX_THREAD_REGISTERS)
    return Occupancy(
        gpu,
        ctas * config.split,
        config.threads,
        at_launch,
        hopper.shared_bytes(problem, config),
        config.cluster,
    )


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    sizes = (v for name, v in dataclasses.asdict(config).items() if name not in _SWITCHES)
    if min(sizes) < 1:
        return False
    if isinstance(config, Wgmma):
        legal = _wgmma_fits(problem, config, gpu) and _format_fits(problem, config)
    else:
        legal = _mma_fits(problem, config) and problem.dtype != FP8
    return legal and config.stages >= 2 and occupancy(problem, 1, config, gpu).ctas_per_sm > 0


def _wgmma_fits(problem: Problem, config: Wgmma, gpu: Gpu) -> bool:
    partial_sums = config.rows * config.columns * 4
    return (
        gpu.hopper
        and problem.tma
        and config.warpgroups <= 3
        and config.rows % (wgmma.ROWS * config.warpgroups) == 0
        and max(config.rows, config.columns) <= 256
        and (problem.layout == "nk" or config.columns % 32 == 0)
        and config.columns % (_column_unit(problem) * config.split) == 0
        and config.depth in (64, 128, 256)
        and config.stages <= 32
        and max(config.cluster_rows, config.cluster_columns) <= 2
        and config.cluster in (1, 2, 4, 8)
        and registers(problem, config) <= ring.consumer_registers(config.warpgroups)
        and (
            config.split == 1
            or (
                config.split == config.cluster <= ceil_div(problem.k, config.depth)
                and partial_sums <= config.stages * problem.stage_bytes(config)
                and not config.defer
                and not problem.grouped  # a CTA without a tile would miss its cluster's barrier
            )
        )
    )


def _column_unit(problem: Problem) -> int:
    """Of the share that each part of a split sum stores. Two blocks make int4's transpose."""
    return 16 if problem.int4_group else 8


def _format_fits(problem: Problem, config: Wgmma) -> bool:
    if config.prefetch and problem.grouped:
        return False
    if problem.dtype != FP8:
        # Two sets of registers take turns, so a step needs an even number of products.
        in_turn = config.at_once % 16 == 0 and config.depth % (2 * config.at_once) == 0
        return in_turn and config.pieces == config.partials == 1
    products = config.rows // config.warpgroups // wgmma.ROWS * config.pieces
    return (
        config.depth == FP8_BLOCK
        and not config.defer
        and config.columns % (8 * config.pieces) == 0
        and config.partials <= min(products * (2 if problem.int4_group else 1), 2)
    )


def _mma_fits(problem: Problem, config: Mma) -> bool:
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
        and config.columns >= max(16, _column_unit(problem) * config.split) * config.warp_columns
        and config.depth >= 32 * config.split
    )


def _wgmma_tiles(problem: Problem, m: int, gpu: Gpu) -> Iterator[Wgmma]:
    clusters = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8)]
    shapes = [(64, 1), (128, 2), (192, 3), (256, 2)]
    fp8 = problem.dtype == FP8
    depths = (FP8_BLOCK,) if fp8 else _INT4_DEPTHS if problem.int4_group else (64,)
    for (rows, warpgroups), columns, cluster, depth in itertools.product(
        shapes, range(16, 257, 8), clusters, depths
    ):
        tile = _completed(problem, m, Wgmma(rows, columns, warpgroups, 0, depth, *cluster), gpu)
        yield from (c for c in _endings(problem, tile) if _has_room_to_stage(problem, c))


def _endings(problem: Problem, tile: Wgmma) -> list[Wgmma]:
    """The ways in which sums leave the tensor cores."""
    if problem.dtype != FP8:
        return [tile] if problem.int4_group else [tile, dataclasses.replace(tile, defer=1)]
    in_turn = tile if _has_room_to_stage(problem, tile) else dataclasses.replace(tile, pieces=2)
    return [in_turn, dataclasses.replace(tile, pieces=2, partials=2)]


def _completed(problem: Problem, m: int, bare: Wgmma, gpu: Gpu) -> Wgmma:
    """With the choices that follow from its tile."""
    fixed, (left, right) = hopper.shared_bytes(problem, bare), problem.bits
    stage = hopper.shared_bytes(problem, dataclasses.replace(bare, stages=1)) - fixed
    stages = (gpu.shared_per_cta - fixed) // stage
    # A CTA that takes half an SM lets the next kernel's set itself up meanwhile.
    in_half = (gpu.shared_per_sm // 2 - RESERVED_SHARED - fixed) // stage
    if problem.dtype == FP8 and bare.warpgroups == 1 and in_half >= _ENOUGH_STAGES:
        stages = in_half
    # A wave reads least from memory when its tiles form a square.
    band = max(2 ** int(math.log2(gpu.sms * bare.columns * right / (bare.rows * left)) / 2), 2)
    config = dataclasses.replace(bare, stages=min(stages, _MAX_STAGES), band=band)
    if problem.dtype == FP8:
        config = dataclasses.replace(config, unrolled=2 if problem.int4_group else 4)  # more spill
    elif problem.int4_group and bare.columns <= 64 and bare.rows == wgmma.ROWS * bare.warpgroups:
        config = dataclasses.replace(config, at_once=bare.depth // 2)  # short products hide little
    weights = (bare.rows * left if problem.int4_group else bare.columns * right) * bare.depth // 8
    streaming = m <= _STREAMING_ROWS and not problem.grouped and weights >= _LEAST_PREFETCHED_BYTES
    if streaming and problem.int4_group and bare.depth == _INT4_DEPTHS[-1]:
        stages = min(stages, _DEEP_STAGES)
        return dataclasses.replace(config, stages=stages, prefetch=_DEEP_STAGES // 2)
    short = problem.k <= _SHORT_SUM and not problem.int4_group
    prefetched = _SHORT_PREFETCHED_STEPS if short else _PREFETCHED_STEPS
    return dataclasses.replace(config, prefetch=prefetched * streaming)


def _mma_tiles(problem: Problem) -> Iterator[Mma]:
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
    if problem.int4_group:  # warps that are side by side unpack the same weights
        warp_tiles, warps = [*warp_tiles, (16, 128)], [*warps, (4, 1, 1), (8, 1, 1)]
    for (rows, columns), (down, across, split), depth, stages in itertools.product(
        warp_tiles, warps, (32, 64), (3, 4)
    ):
        yield Mma(rows * down, columns * across, depth * split, down, across, stages, split)


def _zeros_cycles(problem: Problem, config: Wgmma, products: float) -> float:
    if bands := zeros.token_bands(problem, config):
        return bands * config.warpgroups * _NARROW_PRODUCT_CYCLES + products / zeros.PERIOD
    return products if problem.int4_group else 0


def _promotion_cycles(problem: Problem, config: Wgmma) -> float:
    """What promoting the pieces adds to a step. It hides only behind another product."""
    # A tile that may begin inside a block of scales selects between two, once for each grain.
    grain = math.gcd(config.columns, FP8_BLOCK)
    selecting = problem.block_scales and grain < min(config.columns, FP8_BLOCK)
    bands = config.rows // config.warpgroups // wgmma.ROWS
    work = bands * config.columns * (1 + selecting * 32 / grain)
    return (
        150 + work / (2 if config.warpgroups > 1 else config.partials) + 40 * (config.partials - 1)
    )


def estimate_us(problem: Problem, m: int, config: Config, gpu: Gpu) -> float:
    """For rank, not absolute time. The constants are fitted to an H100."""
    use = occupancy(problem, m, config, gpu)
    rows, columns, depth = config.rows, config.columns, config.depth
    cores = 2 * rows * columns * depth / gpu.flops_per_cycle
    # Traffic counts 16-bit items. Rows past the edge are not fetched.
    left, right = (bits / 16 for bits in problem.bits)
    present_rows, cores = min(rows, _sides(problem, m)[0]) * left, cores * right
    unpacking = rows * depth * right / _UNPACKED_PER_CYCLE if problem.int4_group else 0
    steps = ceil_div(problem.k, depth)
    if isinstance(config, Wgmma):
        few = m * (problem.batch or _TYPICAL_BATCH) <= _FEW_ROWS and not problem.int4_group
        sharing = 1 if few else config.cluster_columns
        fetched = present_rows / sharing + columns * right / config.cluster_rows
        read = rows // wgmma.ROWS * (wgmma.ROWS * left * config.pieces + columns * right)
        steps, in_turn, at_once = ceil_div(steps, config.split), use.waves, 1
        step_overhead = 90 * (config.warpgroups > 2) + unpacking / 4
        step_overhead += 20 * (config.cluster_columns - sharing)
        if problem.int4_group and problem.dtype != FP8:
            step_overhead += 40 * depth / config.at_once / config.warpgroups
        if problem.dtype == FP8:
            cores += (
                _zeros_cycles(problem, config, cores)
                + _promotion_cycles(problem, config)
                + unpacking
            )
        finish = 300 + rows * columns / 48 / (use.waves if config.defer else 1)
        if config.split > 1:
            finish += 900 * config.split + rows * columns / 2
    else:
        fetched = present_rows + columns * right
        read = rows * left * config.warp_columns + columns * config.warp_rows
        if problem.int4_group:  # each warp loads its own scales, and unpacks between its products
            cores += (unpacking + rows * config.split) * config.warp_columns
        in_turn = ceil_div(use.tiles, gpu.sms)
        at_once = min(use.ctas_per_sm, in_turn)
        step_overhead = 150 / at_once
        cores *= 1 + 2 / (config.threads // 32 * at_once)  # few warps leave gaps in the issue
        finish = (_LATENCY_CYCLES + 700 + rows * columns * config.split / 16) / at_once
    limits = [
        cores,
        unpacking,
        (read + rows * left + columns * right) * depth * 2 / _SHARED_BYTES_PER_CYCLE,
        fetched * depth * 2 / _L2_BYTES_PER_CYCLE,
        _LATENCY_CYCLES / (config.stages - 1) / at_once,
    ]
    # The limits overlap, but not perfectly; and whatever moves costs power, and so clock speed.
    step = sum(limit**6 for limit in limits) ** (1 / 6) + step_overhead
    compute = in_turn * (steps * step + finish) / _CYCLES_PER_US
    height, width = _sides(problem, m)
    items = problem.k * (height * left + width * right) + height * width
    item_us = (problem.batch or _TYPICAL_BATCH) * 2 / gpu.bytes_per_us
    # No loads hide the last wave's stores, so narrower tiles in more waves end sooner. In int4,
    # they would unpack more.
    exposed = isinstance(config, Wgmma) and m <= _STREAMING_ROWS and not problem.int4_group
    last_stores = 1.5 * height * width / use.waves if exposed else 0
    return math.hypot(compute, items * item_us) + last_stores * item_us


@functools.cache
def candidates(problem: Problem, m: int, gpu: Gpu) -> list[Config]:
    tiles: list[Config] = [
        *(_wgmma_tiles(problem, m, gpu) if gpu.hopper and problem.tma else _mma_tiles(problem))
    ]
    legal = [config for config in tiles if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, m, config, gpu))
