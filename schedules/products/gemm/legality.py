"""Which configurations a GEMM's kernels can run. One from a log may be any numbers at all."""

from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm.problem import Config, Mma, Problem, Wgmma
from tirsched.schedules.products.gemm.resources import (
    occupancy,
    registers,
)
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.roles import consumer_registers
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK

_MAY_BE_ZERO = ("trim", "defer", "prefetch", "swap")


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    sizes = (v for name, v in vars(config).items() if name not in _MAY_BE_ZERO)
    if min(sizes) < 1:
        return False
    if isinstance(config, Wgmma):
        legal = _wgmma_fits(problem, config, gpu) and _format_fits(problem, config)
    else:
        legal = _mma_fits(problem, config) and problem.dtype != FP8
    legal = legal and _fusion_fits(problem, config)
    return legal and config.stages >= 2 and occupancy(problem, 1, config, gpu).ctas_per_sm > 0


def _fusion_fits(problem: Problem, config: Config) -> bool:
    fusion, warps = problem.fusion, getattr(config, "warp_columns", 1)
    if fusion.sums == 1:
        return fusion.grain % config.columns == 0
    # Each half is whole panels of shared memory, and a split sum would part a gate from its value.
    unit = max(64 if problem.layout == "kn" else 16, 16 * warps)
    return config.columns % (2 * unit) == 0 and config.split == 1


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
        and (problem.can_swap or not config.swap)
        and max(config.cluster_rows, config.cluster_columns) <= 4
        and config.cluster in (1, 2, 4, 8)
        and registers(problem, config) <= consumer_registers(config.warpgroups)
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
    """Of the columns that each part of a split sum stores. Scales come for two blocks."""
    return 16 if problem.weights.packed else 8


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
        and config.partials <= min(products * (2 if problem.weights.packed else 1), 2)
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
