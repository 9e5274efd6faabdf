"""The registers, shared memory and CTAs that a configuration of attention takes."""

from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.analysis.attention.places import KEY
from tirsched.schedules.analysis.attention.score import row_terms
from tirsched.schedules.attention import ampere, hopper
from tirsched.schedules.attention.problem import Config, ExtraRegisters, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import ATTENTION
from tirsched.schedules.core.hardware import MAX_THREAD_REGISTERS, WARP, Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.roles import consumer_registers
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES, LEAST_KEYS
from tirsched.tir_kernels._integers import ceil_div

_BUSY_PRODUCER = 56  # registers


def registers(problem: Problem, config: Config) -> int:
    """Of a thread that multiplies: scores, weights, sums, and addresses."""
    if isinstance(config, Wgmma):
        words = config.keys * 3 // 2 + problem.v_width + config.q_in_registers * problem.width // 2
        lookups = problem.mask or bool(problem.bias) or problem.packed
        rows, spare = BAND, ATTENTION.wgmma_spare_registers[lookups]
    else:
        words = config.keys // config.warp_keys + problem.v_width
        lookups = problem.mask or bool(problem.bias) or problem.packed or problem.page > 0
        lookups |= problem.extra.besides > 0
        rows, spare = config.rows // config.warp_rows, ATTENTION.mma_spare_registers[lookups]
        spare += ATTENTION.fp8_registers * (problem.item_bytes == 1)
    extra, lines = problem.extra, rows // 8  # a thread has a part of one row in eight
    words += extra.per_score * config.keys // getattr(config, "warp_keys", 1)
    wanted = rows * words // WARP + lines * extra.per_line + spare + extra.besides
    # Where even the smallest tile is short of registers, a spill is better than no kernel.
    smallest = isinstance(config, Mma) and rows == config.keys // config.warp_keys == BAND
    return min(wanted, MAX_THREAD_REGISTERS) if smallest else wanted


def extra_registers(variant: Variant) -> ExtraRegisters:
    """The usual paths need none beyond the spare ones."""
    score, mask = variant.score, variant.mask
    held = sum(-(-ex.item_bytes(ex.dtype_of(term)) // 4) for term in row_terms(score.parts))
    parts = [part for part in (score.element, mask.by_index, variant.result) if part is not None]
    size = max(len(ex.find(variant.ranges.for_gpu(part), Expr)) for part in parts)
    temporaries = max(size - ATTENTION.free_nodes, 0) // ATTENTION.nodes_per_register
    # ptxas starts all loads at once, where each has an address of its own.
    along_keys = (load for load in ex.loads(parts) if ex.used(load, [KEY]))
    gathers = any(not load.indices[-1].same_as(KEY) for load in along_keys)
    return ExtraRegisters(
        per_line=held + (score.ramp is not None),
        per_score=int(gathers),
        besides=min(temporaries, ATTENTION.most_temporaries)
        + ATTENTION.interval_registers * (mask.by_index is not None),
    )


def producer_registers(problem: Problem, config: Wgmma) -> int:
    """More than the least, if it has much to keep track of and the consumers can spare them."""
    more = _is_producer_busy(problem) and registers(problem, config) <= consumer_registers(
        config.warpgroups, _BUSY_PRODUCER
    )
    return _BUSY_PRODUCER if more else 32 if config.warpgroups > 2 else 40


def starves_producer(problem: Problem, config: Wgmma) -> bool:
    """Whether it is likely to spill. Such a block is legal, but no candidate."""
    return (
        config.warpgroups > 2
        and _is_producer_busy(problem)
        and producer_registers(problem, config) < _BUSY_PRODUCER
    )


def _is_producer_busy(problem: Problem) -> bool:
    return problem.page > 0 or (problem.packed and problem.window > 0) or problem.extra.besides > 0


def _tiles(problem: Problem, sizes: Sizes, config: Config) -> int:
    packed_heads = problem.group if isinstance(config, Mma) else 1
    return (
        sizes.batch
        * problem.heads
        // packed_heads
        * ceil_div(sizes.q_len * packed_heads, config.rows)
    )


def in_shares(problem: Problem, config: Config, attention: Operands) -> bool:
    """Whether the keys are divided by their actual lengths. Many queries make tiles enough."""
    few = isinstance(config, Mma) and config.cluster == 1 and problem.q_len <= FEW_QUERIES
    return few and attention.keys.is_ragged and not problem.split


def splits(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> int:
    if isinstance(config, Wgmma) or not config.spread:
        return 1
    if problem.split:
        return ceil_div(sizes.kv_len, problem.split)
    wanted = gpu.sms * config.spread // _tiles(problem, sizes, config)
    keys = min(sizes.kv_len, 2 * problem.window or sizes.kv_len)
    return max(min(wanted, keys // LEAST_KEYS), 1)


def occupancy(problem: Problem, sizes: Sizes, config: Config, gpu: Gpu) -> Occupancy:
    tiles = _tiles(problem, sizes, config) * splits(problem, sizes, config, gpu)
    if isinstance(config, Wgmma):
        at_launch = registers_at_launch(config.threads)
        return Occupancy(
            gpu, tiles, config.threads, at_launch, hopper.shared_bytes(problem, config)
        )
    size = ampere.shared_bytes(problem, config)
    resources = config.threads, registers(problem, config), size
    return Occupancy(gpu, tiles * config.cluster, *resources, config.cluster)
