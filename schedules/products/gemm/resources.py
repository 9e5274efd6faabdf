"""The registers, shared memory and CTAs that a GEMM's configuration takes."""

from tirsched.schedules.core.calibration import GEMM
from tirsched.schedules.core.hardware import WARP, Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.products.gemm import ampere, hopper, scales, zeros
from tirsched.schedules.products.gemm.problem import Config, Mma, Problem, Wgmma
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.roles import PRODUCER_REGISTERS, consumer_registers
from tirsched.tir_kernels._integers import ceil_div, round_up
from tirsched.tir_kernels._products.quantize import FP8

_TYPICAL_N, TYPICAL_BATCH = 16384, 8  # stand in for symbolic sizes
_MOST_PRODUCER_REGISTERS = 88


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: sums, operands, scales, addresses and the epilogue's values."""
    return _plain_registers(problem, config) + problem.fusion.registers * isinstance(config, Wgmma)


def _plain_registers(problem: Problem, config: Config) -> int:
    weights = problem.weights
    scale_words = 2 * weights.scale_words(config.depth)  # of a band's two lines
    if isinstance(config, Mma):
        rows, columns = config.rows // config.warp_rows, config.columns // config.warp_columns
        # This step's scales and the next one's, with room for a zero in every format.
        ahead = ceil_div(config.depth, weights.group) * 8 if weights.group else 0
        operands = (rows + columns) // 2 + rows // BAND * ahead
        return rows * columns // WARP + operands + GEMM.spare_registers
    bands = config.rows // config.warpgroups // wgmma.ROWS
    sums = bands * config.columns // 2
    if problem.dtype == FP8:
        partials = config.partials * config.columns // config.pieces // 2
        spare = GEMM.fp8_spare_registers + bands * GEMM.fp8_band_registers[weights.packed]
        unpacked = 16 * min(config.partials, bands) * weights.packed  # one block, for each band
        return sums + partials + unpacked + spare + 4 * zeros.token_bands(problem, config)
    unpacked = bands * (weights.operand_registers(config.at_once) + scale_words)
    if config.defer:  # the tile before waits in 16 bits
        return unpacked + sums * 3 // 2 + GEMM.deferred_spare_registers
    return unpacked + sums + GEMM.spare_registers


def has_room_to_stage(problem: Problem, config: Wgmma) -> bool:
    wanted = scales.staging_registers(problem, config)
    left = consumer_registers(config.warpgroups, wanted)
    return wanted <= _MOST_PRODUCER_REGISTERS and registers(problem, config) <= left


def producer_registers(problem: Problem, config: Wgmma) -> int:
    roomy = has_room_to_stage(problem, config)
    return scales.staging_registers(problem, config) if roomy else PRODUCER_REGISTERS


def sides(problem: Problem, m: int, config: Config) -> tuple[int, int]:
    """The lengths that a tile's rows and columns divide."""
    n = problem.n or _TYPICAL_N
    return (n, m) if problem.weights_left(config) else (m, n)


def occupancy(problem: Problem, m: int, config: Config, gpu: Gpu) -> Occupancy:
    (height, width), batch = sides(problem, m, config), problem.batch or TYPICAL_BATCH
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
    return Occupancy(
        gpu,
        ctas * config.split,
        config.threads,
        registers_at_launch(config.threads),
        hopper.shared_bytes(problem, config),
        config.cluster,
    )
