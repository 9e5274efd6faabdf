"""The time model of the Hopper form on 16-bit weights. Its numbers are in `core.calibration`."""

import math

from tirsched.schedules.core.calibration import overlapped
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.products.gemm.problem import Problem, Wgmma
from tirsched.schedules.products.gemm.resources import TYPICAL_BATCH, sides
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.epilogue_store import strips
from tirsched.schedules.tiles.shared import ITEM
from tirsched.tir_kernels._integers import ceil_div

_LEAST_MOVED = wgmma.ROWS / 128 + wgmma.ROWS / 256  # by the largest tile


def plain_us(problem: Problem, m: int, config: Wgmma, use: Occupancy, epilogue: float) -> float:
    """`epilogue` is what the user's element-wise work adds to each tile's cycles."""
    chip, fit = use.gpu.fit.chip, use.gpu.fit.plain_gemm
    steps = ceil_div(ceil_div(problem.k, config.depth), config.split)
    tile = steps * _step_cycles(m, config, use) + _finish_cycles(problem, config, use) + epilogue
    cores_us = use.waves * tile / chip.cycles_per_us
    if use.waves > 1:  # power then sets the clock, and each operand that is moved takes some
        moved = wgmma.ROWS / config.rows + wgmma.ROWS / config.columns - _LEAST_MOVED
        cores_us *= 1 + fit.moving_power * moved * (1 - 1 / use.waves)
        cores_us *= 1 - fit.multicast_gain * (config.cluster > config.split)

    height, width = sides(problem, m, config)
    item_us = use.gpu.memory_us((problem.batch or TYPICAL_BATCH) * ITEM)
    memory_us = (problem.k * (height + width) + height * width) * item_us * fit.traffic
    extents = config.rows * config.cluster_rows, config.columns * config.cluster_columns
    (tokens, weights), few = extents[::-1] if config.swap else extents, use.gpu.fit.gemm.few_rows
    if tokens < m <= few:
        memory_us *= 1 + fit.repeated_weights
    # Clusters side by side take as long as if each fetched activations that L2 cannot hold.
    cold = (problem.batch or 1) * m * problem.k * ITEM > fit.cached_bytes
    if cold and config.cluster > 1 and weights < problem.n <= few:
        memory_us += m * problem.k * item_us * fit.traffic
    # No loads hide the last wave's stores, so narrower tiles in more waves end sooner.
    ends_us = fit.last_stores * height * width / use.waves * item_us
    ends_us += fit.start_us + fit.cluster_us * (use.cluster > 1)
    return math.hypot(cores_us, memory_us) + ends_us


def _step_cycles(m: int, config: Wgmma, use: Occupancy) -> float:
    gpu, fit, line = use.gpu, use.gpu.fit.plain_gemm, config.depth * ITEM
    # Each side's lines that are fetched, and the CTAs that share them by multicast.
    left, right = (config.rows, config.cluster_columns), (config.columns, config.cluster_rows)
    (tokens, token_ctas), (weights, weight_ctas) = (right, left) if config.swap else (left, right)
    token_share = fit.coalesced_activations if use.cluster == 1 else 1 / token_ctas
    fetched = min(tokens, m) * token_share + weights / weight_ctas
    read = config.rows // wgmma.ROWS * (wgmma.ROWS + config.columns)
    through_shared = read * fit.shared_reads + (config.rows + config.columns) * fit.shared_writes
    only_tokens = token_ctas > 1 and weight_ctas == 1 and use.waves == 1
    waits = fit.third_warpgroup_cycles * (config.warpgroups > 2)
    waits += fit.idle_multicast_cycles * only_tokens
    reading = use.tiles / gpu.sms * (fit.packed_clusters if config.split > 2 else 1)
    return waits + overlapped(
        gpu.tensor_cycles(2 * config.rows * config.columns * config.depth),
        through_shared * line / gpu.fit.chip.shared_bytes_per_cycle,
        fetched * line / fit.l2_bytes_per_cycle * min(reading, 1),
        fit.load_cycles / (config.stages - 1),
        power=fit.overlap,
    )


def _finish_cycles(problem: Problem, config: Wgmma, use: Occupancy) -> float:
    fit, outputs = use.gpu.fit.plain_gemm, config.rows * config.columns
    bands = config.rows // config.warpgroups // wgmma.ROWS
    storing = outputs / fit.stored_per_cycle
    storing += fit.strip_cycles * bands * len([*strips(config.columns)])
    hidden = config.defer or problem.k <= fit.undeferred_sum
    cycles = fit.finish_cycles + storing / (use.waves if hidden else 1)
    cycles += fit.odd_store_cycles * outputs * (config.columns % 16 > 0 and not config.swap)
    if config.split > 1:
        cycles += fit.split_cycles * config.split + outputs / fit.reduced_per_cycle
    return cycles
