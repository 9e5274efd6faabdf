"""Lists a GEMV's legal layouts and ranks them by an estimate of their time."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tirsched.schedules.core.calibration import GEMV, overlapped
from tirsched.schedules.core.hardware import MAX_THREAD_REGISTERS, STATIC_SHARED, WARP, Gpu
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.products.gemv import diagonal, stationary, tile
from tirsched.schedules.products.gemv.problem import (
    Config,
    Diagonal,
    Lanes,
    Mma,
    Problem,
    Stationary,
)
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.q4 import Q4
from tirsched.tir_kernels._integers import ceil_div

_TYPICAL_N, _TYPICAL_BATCH = 16384, 4  # stand in for symbolic sizes
_MOST_THREADS, _MOST_TILES, _MOST_TURNS = 1024, 16, 32
# Of 16-byte loads in flight. More would fill a thread's registers, and take minutes to compile.
_MOST_PAIRS = MAX_THREAD_REGISTERS // 8
_BURST_BYTES = 64  # the least that memory sends
_SCALE_BYTES = 2 / 32  # a weight's part of a typical scale


@dataclass(frozen=True)
class Footprint:
    """What one CTA of a layout does and takes."""

    occupancy: Occupancy
    columns: int
    steps: int
    step_depth: int
    instructions: float  # of each thread


@functools.lru_cache(4096)  # it says whether a layout is legal, and then how quick
def footprint(problem: Problem, config: Config, gpu: Gpu) -> Footprint:
    m, vector = problem.m, problem.vector
    per_step: float
    if isinstance(config, Diagonal):
        threads, registers = diagonal.threads(problem, config), config.registers
        shared, columns = diagonal.shared_bytes(problem, config), config.columns
        steps, depth, held = config.turns, problem.k, config.unroll * problem.weights.piece
        per_step = GEMV.diagonal_pair[problem.weights.packed] * config.ahead * config.unroll
        finish = GEMV.diagonal_finish + problem.folds * (
            GEMV.fold_element * held + GEMV.fold_finish
        )
    elif isinstance(config, Stationary):
        threads, registers = config.threads, stationary.registers(problem, config)
        shared, columns = tile.shared_bytes(problem, config), config.tiles * tile.TILE_ROWS
        steps, depth = ceil_div(config.tiles, config.ahead), problem.k
        piece = GEMV.mma_load[True] + GEMV.stationary_piece_row * ceil_div(m, tile.ROWS_AT_ONCE)
        per_step, finish = (
            config.tiles / steps * 2 * stationary.lane_pieces(problem, config) * piece,
            0,
        )
    elif isinstance(config, Mma):
        threads, registers = config.threads, config.registers
        shared, columns = tile.shared_bytes(problem, config), config.tiles * tile.TILE_ROWS
        depth = config.warps * config.unroll * tile.LANES_PER_ROW * problem.weights.piece
        steps, loads = ceil_div(problem.k, depth), 2 * config.tiles * config.unroll
        packed = problem.weights.packed
        per_piece = GEMV.mma_piece[packed] + GEMV.mma_piece_row[packed] * m
        per_step = GEMV.mma_load[packed] * loads + per_piece * config.unroll
        finish = GEMV.mma_finish + GEMV.mma_finish_tile * config.tiles
    else:
        along_k, threads = problem.layout == "nk", config.threads
        outputs = m * config.repeat * (1 if along_k else vector)
        shared, columns = 4 * outputs * threads, config.rows * outputs // m
        depth = config.lanes * config.unroll * (vector if along_k else 1)
        steps, loads = ceil_div(problem.k, depth), config.repeat * config.unroll
        x_values = m * config.unroll * (vector if along_k else 1)
        registers = (
            GEMV.lanes_spare_registers
            + outputs
            + loads * min(ceil_div(vector, 2), 4)
            + ceil_div(x_values, 2)
        )
        per_weight = m + GEMV.lanes_weight[vector > 8]
        per_step = loads * (GEMV.lanes_load + vector * per_weight) + x_values + GEMV.lanes_step
        turns = ceil_div(outputs * config.rows, threads // WARP)
        finish = (
            GEMV.lanes_finish
            + 2 * outputs
            + turns * (GEMV.lanes_finish_turn + 2 * config.lanes // WARP)
        )
    ctas = (problem.batch or _TYPICAL_BATCH) * ceil_div(problem.n or _TYPICAL_N, columns)
    occupancy = Occupancy(gpu, ctas, threads, registers, shared)
    return Footprint(occupancy, columns, steps, depth, steps * per_step + finish)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if min(v for name, v in vars(config).items() if name != "prefetch") < 1:
        return False
    weights = problem.weights
    along_k = problem.tensor_cores and (problem.layout == "nk" or weights.packed)
    if isinstance(config, Diagonal):
        legal = problem.m == 1 and along_k and weights.lane_columns == 1
        legal = legal and config.ahead * config.unroll <= _MOST_PAIRS
        legal = legal and config.turns <= _MOST_TURNS
        least = diagonal.registers(problem, config.ahead, config.unroll)
        legal = legal and (problem.is_plain or config.registers >= least)
        # In one turn over packed weights, a CTA would spend most of its time on the norm.
        legal = legal and not (problem.folds and weights.packed and config.turns == 1)
    elif problem.folds:
        legal = False
    elif isinstance(config, Stationary):
        legal = weights.packed and weights.lane_columns == 1 and config.ahead <= config.tiles
    elif isinstance(config, Mma):
        legal = along_k and 2 * config.tiles % weights.lane_columns == 0
        legal = legal and config.tiles * config.unroll <= _MOST_PAIRS
    else:
        # With a ragged last turn over the lanes' sums, TVM would need a barrier inside an `if`.
        legal = config.lanes % WARP == 0 and (config.threads * config.repeat).bit_count() == 1
        legal = legal and isinstance(weights, Dense | Q4)  # it would load others by elements
        legal = legal and problem.is_plain
    if not legal or (config.prefetch and not _can_prefetch(problem, gpu)):
        return False
    use = footprint(problem, config, gpu).occupancy
    static = not isinstance(config, Lanes) or use.shared <= STATIC_SHARED
    return use.threads <= _MOST_THREADS and static and use.ctas_per_sm > 0


def _can_prefetch(problem: Problem, gpu: Gpu) -> bool:
    # Which experts are wanted is known only once the previous kernel has ended.
    return gpu.hopper and problem.layout == "nk" and not problem.gathered


def _diagonals(problem: Problem, gpu: Gpu) -> Iterator[Diagonal]:
    packed = problem.weights.packed
    aheads = [2] if problem.folds else [1, 2] if packed else [1, 2, 4]
    unrolls = [1] if packed else [1, 2]
    for ahead, unroll in itertools.product(aheads, unrolls):
        short = Diagonal(1, ahead, 0, diagonal.registers(problem, ahead, unroll), unroll)
        use = footprint(problem, short, gpu).occupancy
        one_wave = min(ceil_div(use.tiles, max(use.slots, 1)), _MOST_TURNS)
        for turns in sorted({1, 2, 4, 8, 16, one_wave}):
            for prefetch in {0, 1, 1 if packed else ahead}:
                yield replace(short, turns=turns, prefetch=prefetch)


def _stationary(problem: Problem, gpu: Gpu) -> Iterator[Stationary]:
    """With as many tiles as give each SM one CTA, or two, or more."""
    total = (problem.batch or _TYPICAL_BATCH) * ceil_div(problem.n or _TYPICAL_N, tile.TILE_ROWS)
    counts = {min(ceil_div(total, gpu.sms * ctas), _MOST_TILES) for ctas in (1, 2, 3, 4)}
    for choice in itertools.product((8, 16, 32), sorted(counts), (1, 2, 3, 4), (0, 1)):
        yield Stationary(*choice)


def _layouts(problem: Problem, gpu: Gpu) -> Iterator[Config]:
    """The register caps are the lowest at which ptxas does not spill."""
    twos = [1, 2, 4, 8, 16, 32]
    if problem.weights.packed or not problem.is_plain:
        yield from _diagonals(problem, gpu)
    if problem.m > 1:
        yield from _stationary(problem, gpu)
    for warps, tiles, unroll, prefetch in itertools.product(twos, twos[:3], twos[:4], (0, 1)):
        more_rows = (problem.m - 1) // tile.ROWS_AT_ONCE * (4 * tiles + 12)
        turning = 32 * (problem.weights.lane_columns > 4)
        registers = 32 + 16 * tiles * unroll + 8 * problem.weights.packed + more_rows + turning
        yield Mma(warps, tiles, unroll, prefetch, registers)
    unrolls = [u for u in twos if u * min(problem.vector, 8) <= 64]
    for rows, warps, repeat, unroll in itertools.product(twos, twos, twos[:4], unrolls):
        if rows * warps * WARP <= _MOST_THREADS:
            yield from (Lanes(rows, warps * WARP, repeat, unroll, prefetch) for prefetch in (0, 1))


def _is_prefetched_whole(problem: Problem, config: Config, cta: Footprint) -> bool:
    """Whether it is one of the small CTAs that `GEMV.whole_prefetch_us` was measured on."""
    if isinstance(config, Lanes):
        small = problem.m == cta.columns == 1 and config.unroll == 2 and not problem.weights.packed
    else:
        small = isinstance(config, Diagonal) and config.ahead == 2
    one_step = cta.steps == 1 and problem.k > GEMV.whole_prefetch_fill * cta.step_depth
    return small and one_step and cta.occupancy.threads in GEMV.whole_prefetch_threads


def _weight_bytes(problem: Problem) -> float:
    weights = problem.weights
    if weights.packed:
        return 16 / weights.piece + _SCALE_BYTES
    return 0.5 + _SCALE_BYTES if problem.vector > 8 else 2


def _stationary_us(problem: Problem, config: Stationary, cta: Footprint, weight_us: float) -> float:
    """Its few, long CTAs go through their tiles in step, and nothing hides a wave's start."""
    chip, fit = cta.occupancy.gpu.fit.chip, cta.occupancy.gpu.fit.gemv
    use, instructions = cta.occupancy, cta.instructions / config.tiles
    at_once = use.tiles / use.waves
    memory = fit.traffic * at_once * tile.TILE_ROWS * problem.k * weight_us
    issue = (
        ceil_div(math.ceil(at_once), use.gpu.sms) * config.warps * instructions / fit.issues_per_us
    )
    latency = (fit.stationary_load_us + instructions / fit.tail_instructions_per_us) / config.ahead
    each = overlapped(memory, issue, latency, power=fit.overlap)
    activations = 2 * problem.m * problem.k / chip.l2_bytes_per_cycle / chip.cycles_per_us
    start = fit.stationary_start_us + activations
    return use.waves * (start + config.tiles * each) - fit.stationary_prefetch_us * config.prefetch


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    cta = footprint(problem, config, gpu)
    use, fit = cta.occupancy, gpu.fit.gemv
    weight_us = gpu.memory_us(_weight_bytes(problem))
    if isinstance(config, Stationary):
        return _stationary_us(problem, config, cta, weight_us)
    memory = fit.traffic * use.tiles * cta.columns * problem.k * weight_us
    if problem.layout == "kn":  # a CTA reads a narrow strip of each row
        memory *= max(_BURST_BYTES / (2 * cta.columns), 1)
    latency = max(use.tiles / use.slots, 1) * (cta.steps * fit.load_us + fit.finish_us)
    busiest_warps = ceil_div(use.tiles, gpu.sms) * use.threads / WARP
    issue = busiest_warps * cta.instructions / fit.issues_per_us
    steady = overlapped(memory, latency, issue, power=fit.overlap)

    rows_in_flight = 2 * config.ahead if isinstance(config, Diagonal) else cta.columns
    in_flight = min(use.tiles, use.slots) * rows_in_flight * min(cta.step_depth, problem.k)
    tail = fit.tail_step_us * cta.steps + cta.instructions / fit.tail_instructions_per_us
    is_full_wave = GEMV.one_wave_fill * use.slots < use.tiles <= use.slots
    if isinstance(config, Diagonal) and problem.weights.packed and is_full_wave:
        tail *= min(fit.one_wave_tail_steps / cta.steps, 1)
    tail += fit.tail_in_flight * in_flight * weight_us
    tail += fit.tail_cta_bytes * gpu.sms * cta.columns * problem.k * weight_us
    between_waves = fit.wave_us * use.waves / use.ctas_per_sm
    head_start = 0.0
    if config.prefetch:
        head_start = fit.prefetch_gain * min(in_flight * weight_us, fit.prefetch_limit_us)
        head_start += fit.whole_prefetch_us * _is_prefetched_whole(problem, config, cta)
    return steady + tail + between_waves - head_start


@functools.cache
def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    """The families take turns, since the model ranks best within one."""
    legal = [config for config in _layouts(problem, gpu) if fits(problem, config, gpu)]
    legal.sort(key=lambda config: estimate_us(problem, config, gpu))
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(legal, key=lambda config: next(turns[config.kind]))
