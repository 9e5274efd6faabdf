"""Lists the tiles worth trying for a GEMM, the quickest by the time model first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules.core.calibration import GEMM
from tirsched.schedules.core.hardware import (
    RESERVED_SHARED,
    Gpu,
)
from tirsched.schedules.products.gemm import hopper
from tirsched.schedules.products.gemm.legality import (
    fits,
)
from tirsched.schedules.products.gemm.problem import Config, Mma, Problem, Wgmma
from tirsched.schedules.products.gemm.resources import (
    has_room_to_stage,
    sides,
)
from tirsched.schedules.products.gemm.timing import estimate_us
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.fragment import BLOCK
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK

_PACKED_DEPTHS = (64, 128, 256)
_MOST_BOUNDED = 1024  # rows; a kernel for more may also serve any larger count
_LONG_ENOUGH = 8 * 64  # for every CTA of the widest split to have a step


@functools.cache
def candidates(problem: Problem, m: int, gpu: Gpu) -> list[Config]:
    # Many products share one list: beyond a few steps, plain weights' tiles ignore the length.
    alike = isinstance(problem.weights, Dense) and problem.k >= _LONG_ENOUGH
    k = GEMM.short_sum * (1 + (problem.k > GEMM.short_sum)) if alike else problem.k
    legal = _legal(dataclasses.replace(problem, m=0, n=0, k=k), m <= GEMM.streaming_rows, gpu)
    useful = [config for config in legal if _is_useful(problem, m, config, gpu)] or legal
    return sorted(useful, key=lambda config: estimate_us(problem, m, config, gpu))


def _is_useful(problem: Problem, m: int, config: Config, gpu: Gpu) -> bool:
    """Not if some of its rows or columns, its split or its deferred stores have nothing to do."""
    if not isinstance(config, Wgmma) or problem.weights.packed or problem.grouped:
        return True
    height, width = sides(problem, m, config)
    across = ceil_div(width, config.columns)
    tiles = ceil_div(height, config.rows) * across * problem.batch
    # Each part of a split sum stores whole blocks. Whole strips are the quickest to store.
    narrower, in_strips = config.columns - BLOCK * max(config.split, 2), config.columns % 64 == 0
    if problem.can_swap and not in_strips and across * narrower >= width:
        return False
    if config.defer and 0 < tiles <= gpu.sms and m <= _MOST_BOUNDED:
        return False
    has_rows = max(config.rows - wgmma.ROWS, config.rows * (config.cluster_rows - 1)) < height
    # Larger clusters strand some SMs, so they serve only a single wave that leaves those idle.
    is_spread = config.cluster <= 2 or tiles * config.split <= gpu.sms or config.split > 1
    return has_rows and is_spread and (config.split == 1 or tiles < gpu.sms)


@functools.cache
def _legal(problem: Problem, few_rows: bool, gpu: Gpu) -> list[Config]:
    by_tma = gpu.hopper and problem.tma
    tiles = _wgmma_tiles(problem, few_rows, gpu) if by_tma else _mma_tiles(problem)
    return [config for config in tiles if fits(problem, config, gpu)]


def _wgmma_tiles(problem: Problem, few_rows: bool, gpu: Gpu) -> Iterator[Wgmma]:
    clusters = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8)]
    if problem.bits == (16, 16) and not problem.grouped:
        clusters += [(4, 1, 1), (1, 4, 1), (4, 2, 1), (2, 4, 1)]
    shapes = [(64, 1), (128, 2), (192, 3), (256, 2)]
    fp8 = problem.dtype == FP8
    depths = (FP8_BLOCK,) if fp8 else _PACKED_DEPTHS if problem.weights.packed else (64,)
    for swap, (rows, warpgroups), columns, cluster, depth in itertools.product(
        range(1 + problem.can_swap), shapes, range(16, 257, 8), clusters, depths
    ):
        bare = Wgmma(rows, columns, warpgroups, 0, depth, *cluster, swap=swap)
        tile = _completed(problem, few_rows, bare, gpu)
        yield from (c for c in _endings(problem, tile) if has_room_to_stage(problem, c))


def _endings(problem: Problem, tile: Wgmma) -> list[Wgmma]:
    """The ways in which sums leave the tensor cores."""
    if problem.dtype != FP8:
        # A CTA of a large cluster has one tile, so no later one could hide its stores.
        at_once = problem.weights.packed or tile.cluster > 2
        return [tile] if at_once else [tile, dataclasses.replace(tile, defer=1)]
    in_turn = tile if has_room_to_stage(problem, tile) else dataclasses.replace(tile, pieces=2)
    return [in_turn, dataclasses.replace(tile, pieces=2, partials=2)]


def _completed(problem: Problem, few_rows: bool, bare: Wgmma, gpu: Gpu) -> Wgmma:
    """With the choices that follow from its tile."""
    (left, right), packed, fp8 = problem.bits, problem.weights.packed, problem.dtype == FP8
    fixed, stage = hopper.shared_bytes(problem, bare), hopper.stage_bytes(problem, bare)
    stages = (gpu.shared_per_cta - fixed) // stage
    # A CTA that takes half an SM lets the next kernel's set itself up meanwhile.
    in_half = (gpu.shared_per_sm // 2 - RESERVED_SHARED - fixed) // stage
    if fp8 and bare.warpgroups == 1 and in_half >= GEMM.enough_stages:
        stages = in_half
    # A wave reads least from memory when its tiles form a square.
    aspect = (bare.columns * right / (bare.rows * left)) ** (-1 if bare.swap else 1)
    band = max(2 ** int(math.log2(gpu.sms * aspect) / 2), 2)
    chosen = {"stages": min(stages, GEMM.most_stages), "band": band}
    if fp8:  # unrolling any further would make ptxas spill registers
        chosen["unrolled"] = 2 if packed else 4
    elif packed and bare.columns <= 64 and bare.rows == wgmma.ROWS * bare.warpgroups:
        chosen["at_once"] = bare.depth // 2  # a narrow product is too short to hide the unpacking
    weight_bits = bare.rows * left if problem.weights_left(bare) else bare.columns * right
    weight_bytes = weight_bits * bare.depth // 8
    streaming = few_rows and not problem.grouped
    if streaming and weight_bytes >= GEMM.least_prefetched_bytes:
        short = problem.k <= GEMM.short_sum and not packed
        chosen["prefetch"] = GEMM.short_prefetched_steps if short else GEMM.prefetched_steps
        if packed and bare.depth == _PACKED_DEPTHS[-1]:
            chosen |= {"stages": min(stages, GEMM.deep_stages), "prefetch": GEMM.deep_stages // 2}
    return Wgmma(**vars(bare) | chosen)


def _mma_tiles(problem: Problem) -> Iterator[Mma]:
    warp_tiles = [(64, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32)]
    # Warps down, across, and along the sum.
    warps = [(2, 4, 1), (4, 2, 1), (2, 2, 1), (1, 4, 1), (2, 2, 2), (1, 2, 2), (2, 1, 2)]
    warps += [(1, 1, 4), (1, 2, 4), (2, 1, 4)]
    if problem.weights.packed:  # taller grids, since warps side by side unpack the same weights
        warp_tiles, warps = [*warp_tiles, (16, 128)], [*warps, (4, 1, 1), (8, 1, 1)]
    for (rows, columns), (down, across, split), depth, stages in itertools.product(
        warp_tiles, warps, (32, 64), (3, 4)
    ):
        yield Mma(rows * down, columns * across, depth * split, down, across, stages, split)
