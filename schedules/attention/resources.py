"""The registers, shared memory and CTAs that a configuration of attention takes."""

from tirsched.schedules.attention import ampere, hopper
from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.core.calibration import ATTENTION
from tirsched.schedules.core.hardware import WARP, Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles import wgmma
from tirsched.tir_kernels._attention.workspace import LEAST_KEYS
from tirsched.tir_kernels._integers import ceil_div


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: scores, weights, sums, and addresses."""
    width = problem.width
    if isinstance(config, Wgmma):
        words = config.keys * 3 // 2 + width + config.q_in_registers * width // 2
        extra = ATTENTION.wgmma_spare_registers[
            problem.mask or bool(problem.bias) or problem.packed
        ]
        return config.rows // config.warpgroups * words // wgmma.WARPGROUP + extra
    words = config.keys // config.warp_keys + width
    lookups = problem.mask or problem.bias or problem.packed or problem.page
    return (
        config.rows // config.warp_rows * words // WARP
        + ATTENTION.mma_spare_registers[bool(lookups)]
    )


def _tiles(problem: Problem, sizes: Sizes, config: Config) -> int:
    packed_heads = problem.group if isinstance(config, Mma) else 1
    return (
        sizes.batch
        * problem.heads
        // packed_heads
        * ceil_div(sizes.q_len * packed_heads, config.rows)
    )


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
        at_launch = registers_at_launch(config.threads)
        return Occupancy(
            gpu, tiles, config.threads, at_launch, hopper.shared_bytes(problem, config)
        )
    size = ampere.shared_bytes(problem, config)
    return Occupancy(gpu, tiles, config.threads, registers(problem, config), size)
