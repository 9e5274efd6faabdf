"""Latent attention's legal configurations, and their time by a small model."""

import functools
import itertools

from tirsched.schedules.attention.latent import ampere, hopper
from tirsched.schedules.attention.latent.problem import Halves, packed_heads, width_of
from tirsched.schedules.attention.problem import Mma, Problem, Sizes
from tirsched.schedules.core.calibration import CHIP, LATENT, overlapped
from tirsched.schedules.core.hardware import Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles import shared
from tirsched.schedules.tiles.fragment import BAND
from tirsched.tir_kernels._attention.workspace import LEAST_LATENT_KEYS
from tirsched.tir_kernels._integers import ceil_div

Config = Halves | Mma


def occupancy(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> Occupancy:
    tiles = sizes.batch * ceil_div(sizes.q_len * problem.heads, config.rows)
    if isinstance(config, Halves):
        registers, size = registers_at_launch(config.threads), hopper.shared_bytes(problem, config)
    else:
        held = problem.v_width // 8 + width_of(problem) // 16 + config.keys
        registers, size = held + LATENT.spare_registers, ampere.shared_bytes(problem, config)
    return Occupancy(gpu, tiles, config.threads, registers, size)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if isinstance(config, Halves):
        groups = problem.heads // packed_heads(problem.heads, config.rows)
        legal = gpu.hopper and problem.tma and config.keys in (32, 64) and 2 <= config.stages <= 8
        legal = legal and config.cluster in (1, 2 - groups % 2)
    else:
        legal = config.warp_rows in (1, 2) and config.rows == BAND * config.warp_rows
        legal = legal and config.warp_keys == ampere.QUARTERS and config.keys in (16, 32, 64)
        legal = legal and 2 <= config.slots <= 16 and config.spread == config.cluster == 1
        legal = legal and (gpu.hopper or not config.prefetch)
    return legal and occupancy(problem, Sizes(1, 1, 1), config, gpu).ctas_per_sm > 0


def estimate_us(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> float:
    use, block = occupancy(problem, sizes, config, gpu), shared.tile_bytes(config.keys, problem.dim)
    ctas = min(use.slots, use.tiles * max(sizes.kv_len // LEAST_LATENT_KEYS, 1))
    steps = use.tiles * ceil_div(sizes.kv_len, config.keys) / min(ctas, gpu.sms)
    cores = 2 * config.rows * config.keys * (problem.dim + problem.v_dim) / gpu.flops_per_cycle
    if isinstance(config, Halves):
        cycles = cores + LATENT.wgmma_step_cycles
        ahead, copies = config.stages - 1 + config.prefetch, 1 / config.cluster
    else:
        cycles = cores * LATENT.mma_slowdown + LATENT.mma_step_cycles / use.ctas_per_sm
        ahead, copies = (config.slots - 1) * use.ctas_per_sm, 1
    step = overlapped(
        cycles,
        block * copies / CHIP.l2_bytes_per_cycle,
        (LATENT.load_cycles + block / CHIP.l2_bytes_per_cycle) / ahead,
        power=LATENT.overlap,
    )
    # Only tiles that run side by side find each other's keys in L2.
    reads = use.tiles * packed_heads(problem.heads, config.rows) / problem.heads
    memory = reads * sizes.kv_len / config.keys * block / gpu.bytes_per_us
    start = LATENT.row_us * config.rows - LATENT.prefetch_us * bool(config.prefetch)
    return overlapped(steps * step / CHIP.cycles_per_us, memory, power=LATENT.overlap) + start


@functools.cache
def candidates(problem: Problem, sizes: Sizes, gpu: Gpu) -> list[Config]:
    configs: list[Config] = [
        Halves(*values) for values in itertools.product((64, 32), (2, 3, 4, 6), (1, 2), (0, 1))
    ]
    for bands, keys, slots, prefetch in itertools.product(
        (1, 2), (16, 32, 64), (2, 3, 4, 5, 8), (0, 32)
    ):
        configs.append(Mma(BAND * bands, keys, bands, ampere.QUARTERS, slots, 1, prefetch))
    legal = [config for config in configs if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, sizes, config, gpu))
