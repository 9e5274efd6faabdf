"""The time model of a GEMM. Its fitted numbers are in `core.calibration`."""

import math
from typing import NamedTuple

from tirsched.schedules.core.calibration import GEMM, Gemm, overlapped
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.products.gemm import zeros
from tirsched.schedules.products.gemm.plain_timing import plain_us
from tirsched.schedules.products.gemm.problem import Config, Mma, Problem, Wgmma
from tirsched.schedules.products.gemm.resources import (
    TYPICAL_BATCH,
    occupancy,
    sides,
)
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.epilogue_store import strips
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK


class _Tile(NamedTuple):
    """What one of the two forms makes of a tile. Traffic is in 16-bit items for each of `depth`."""

    core_cycles: float  # of a step
    fetched: float  # from L2
    read: float  # from shared memory
    steps: int
    step_cycles: float  # that no overlap hides
    finish_cycles: float
    in_turn: int  # tiles that each SM takes
    at_once: int  # of those, the ones that are resident together


def estimate_us(problem: Problem, m: int, config: Config, gpu: Gpu) -> float:
    chip, fit = gpu.fit.chip, gpu.fit.gemm
    use, (height, width) = occupancy(problem, m, config, gpu), sides(problem, m, config)
    left, right = (bits / 16 for bits in problem.bits)
    if isinstance(config, Wgmma) and problem.bits == (16, 16):
        hidden = fit.hidden_epilogue * (1 - 1 / use.waves) * config.defer
        return plain_us(problem, m, config, use, _epilogue_cycles(fit, problem, config, hidden))
    if isinstance(config, Wgmma):
        tile = _on_hopper(problem, m, config, use)
    else:
        tile = _on_ampere(problem, m, config, use)
    through_shared = tile.read + config.rows * left + config.columns * right
    step = overlapped(
        tile.core_cycles,
        _unpacking_cycles(fit, problem, config),
        through_shared * config.depth * 2 / chip.shared_bytes_per_cycle,
        tile.fetched * config.depth * 2 / chip.l2_bytes_per_cycle,
        fit.load_cycles / (config.stages - 1) / tile.at_once,
        power=fit.overlap,
    )
    cycles = tile.in_turn * (tile.steps * (step + tile.step_cycles) + tile.finish_cycles)
    items = problem.k * (height * left + width * right) + height * width
    item_us = gpu.memory_us((problem.batch or TYPICAL_BATCH) * 2)
    # No loads hide the last wave's stores, so narrower tiles in more waves end sooner. With packed
    # weights, they would unpack more.
    exposed = isinstance(config, Wgmma) and m <= GEMM.streaming_rows and not problem.weights.packed
    last_stores = fit.last_stores * height * width / use.waves if exposed else 0
    busy = math.hypot(cycles / chip.cycles_per_us, items * item_us)
    return fit.start_us + fit.cluster_us * (use.cluster > 1) + busy + last_stores * item_us


def _on_hopper(problem: Problem, m: int, config: Wgmma, use: Occupancy) -> _Tile:
    """With fp8 or packed weights."""
    fit = use.gpu.fit.gemm
    (left, right), packed = (bits / 16 for bits in problem.bits), problem.weights.packed
    cores, unpacking = (
        _core_cycles(problem, config, use.gpu),
        _unpacking_cycles(fit, problem, config),
    )
    few = m * (problem.batch or TYPICAL_BATCH) <= GEMM.few_rows and not packed
    multicast = 1 if few else config.cluster_columns
    exposed = (
        fit.third_warpgroup_cycles * (config.warpgroups > 2) + unpacking * fit.exposed_unpacking
    )
    exposed += fit.idle_multicast_cycles * (config.cluster_columns - multicast)
    if problem.dtype == FP8:
        cores += (
            _zeros_cycles(fit, problem, config, cores)
            + _promotion_cycles(fit, problem, config)
            + unpacking
        )
    else:
        exposed += fit.register_product_cycles * config.depth / config.at_once / config.warpgroups
    outputs = config.rows * config.columns
    storing = outputs / fit.stored_per_cycle
    bands = config.rows // config.warpgroups // wgmma.ROWS
    storing += fit.strip_cycles * bands * len([*strips(config.columns)])
    storing += fit.odd_store_cycles * outputs * (config.columns % 16 > 0)
    finish = fit.wgmma_finish_cycles + storing + _epilogue_cycles(fit, problem, config, 0)
    if config.split > 1:
        finish += fit.split_cycles * config.split + outputs / fit.reduced_per_cycle
    # Rows past the edge are not fetched.
    present_rows = min(config.rows, sides(problem, m, config)[0])
    return _Tile(
        cores,
        fetched=present_rows * left / multicast + config.columns * right / config.cluster_rows,
        read=config.rows
        // wgmma.ROWS
        * (wgmma.ROWS * left * config.pieces + config.columns * right),
        steps=ceil_div(ceil_div(problem.k, config.depth), config.split),
        step_cycles=exposed,
        finish_cycles=finish,
        in_turn=use.waves,
        at_once=1,
    )


def _on_ampere(problem: Problem, m: int, config: Mma, use: Occupancy) -> _Tile:
    fit = use.gpu.fit.gemm
    left, right = (bits / 16 for bits in problem.bits)
    cores, in_turn = _core_cycles(problem, config, use.gpu), ceil_div(use.tiles, use.gpu.sms)
    at_once = min(use.ctas_per_sm, in_turn)
    if problem.weights.packed:  # each warp loads its own scales, and unpacks between its products
        unpacking = _unpacking_cycles(fit, problem, config)
        cores += (unpacking + config.rows * config.split) * config.warp_columns
    storing = config.rows * config.columns * config.split / fit.mma_stored_per_cycle
    storing += _epilogue_cycles(fit, problem, config, 0)
    return _Tile(
        cores * (1 + fit.issue_gap_warps / (config.threads // WARP * at_once)),
        fetched=min(config.rows, sides(problem, m, config)[0]) * left + config.columns * right,
        read=config.rows * left * config.warp_columns + config.columns * config.warp_rows,
        steps=ceil_div(problem.k, config.depth),
        step_cycles=fit.barrier_cycles / at_once,
        finish_cycles=(fit.load_cycles + fit.mma_finish_cycles + storing) / at_once,
        in_turn=in_turn,
        at_once=at_once,
    )


def _epilogue_cycles(fit: Gemm, problem: Problem, config: Config, hidden: float) -> float:
    fusion = problem.fusion
    outputs = config.rows * config.columns / fusion.sums / getattr(config, "split", 1)
    return (
        outputs
        * (fusion.first_work + fusion.later_work * (1 - hidden))
        / fit.instructions_per_cycle
    )


def _core_cycles(problem: Problem, config: Config, gpu: Gpu) -> float:
    flops = 2 * config.rows * config.columns * config.depth
    return gpu.tensor_cycles(flops) * (problem.bits[1] / 16)


def _unpacking_cycles(fit: Gemm, problem: Problem, config: Config) -> float:
    weights = config.rows * config.depth * problem.weights.packed
    return weights * (problem.bits[1] / 16) / fit.unpacked_per_cycle


def _zeros_cycles(fit: Gemm, problem: Problem, config: Wgmma, products: float) -> float:
    if bands := zeros.token_bands(problem, config):
        return bands * config.warpgroups * fit.narrow_product_cycles + products / zeros.PERIOD
    return products if problem.weights.packed else 0


def _promotion_cycles(fit: Gemm, problem: Problem, config: Wgmma) -> float:
    """What promoting the pieces adds to a step. It hides only behind another product."""
    # A tile that may begin inside a block of scales selects between two, once for each grain.
    grain = math.gcd(config.columns, FP8_BLOCK)
    selecting = problem.has_column_scales and grain < min(config.columns, FP8_BLOCK)
    bands = config.rows // config.warpgroups // wgmma.ROWS
    work = bands * config.columns * (1 + selecting * fit.scale_select_columns / grain)
    exposed = work / (2 if config.warpgroups > 1 else config.partials)
    return fit.promotion_cycles + exposed + fit.second_partial_cycles * (config.partials - 1)
