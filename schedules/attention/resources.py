"""The registers, shared memory and CTAs that a configuration of attention takes."""

from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.attention import ampere, hopper
from tirsched.schedules.attention.problem import Config, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import ATTENTION
from tirsched.schedules.core.hardware import WARP, Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles.fragment import BAND
from tirsched.tir_kernels._attention.workspace import LEAST_KEYS
from tirsched.tir_kernels._integers import ceil_div


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: scores, weights, sums, and addresses."""
    if isinstance(config, Wgmma):
        words = config.keys * 3 // 2 + problem.v_width + config.q_in_registers * problem.width // 2
        lookups = problem.mask or bool(problem.bias) or problem.packed
        rows, spare = BAND, ATTENTION.wgmma_spare_registers[lookups]
    else:
        words = config.keys // config.warp_keys + problem.v_width
        lookups = problem.mask or bool(problem.bias) or problem.packed or problem.page > 0
        rows, spare = config.rows // config.warp_rows, ATTENTION.mma_spare_registers[lookups]
    # A thread has a part of one in eight of its warp's rows.
    return (
        rows * words // WARP + rows // 8 * problem.line_registers + spare + problem.spare_registers
    )


def expression_registers(variant: Variant) -> tuple[int, int]:
    """For each of a thread's rows, and besides. The usual paths are within the spare ones."""
    score, mask = variant.score, variant.mask
    held = sum(-(-ex.item_bytes(ex.dtype_of(term)) // 4) for term in score.row_terms)
    parts = [score.element, mask.by_index, variant.result]
    sizes = (len(ex.find(variant.ranges.for_gpu(p), Expr)) for p in parts if p is not None)
    size = max(max(sizes) - ATTENTION.free_nodes, 0)
    spare = min(size // ATTENTION.nodes_per_register, ATTENTION.most_expression_registers)
    return held + (score.ramp is not None), spare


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
