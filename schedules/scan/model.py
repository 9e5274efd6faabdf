"""Lists the scan's legal configurations, and ranks them by an estimate of their time."""

import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules.core.calibration import CHIP, SCAN
from tirsched.schedules.core.hardware import Gpu, registers_at_launch
from tirsched.schedules.core.occupancy import Occupancy
from tirsched.schedules.scan import chunks, delta_step, rows, scheduler, segments, step, storage
from tirsched.schedules.scan.problem import (
    Carrying,
    Chunks,
    Delta,
    DeltaStep,
    Fused,
    Problem,
    Rows,
    Step,
)
from tirsched.tir_kernels._integers import ceil_div

Config = Fused | Rows | Chunks | Step | Delta | DeltaStep

_KERNELS: dict[str, list[type]] = {"ssd": [Fused], "chunk_scan": [Rows, Chunks], "ssd_step": [Step]}
_KERNELS |= {"gated_delta": [Delta], "gated_delta_step": [DeltaStep]}
_MOST_SPLITS, _LONG_SEQ = 32, 8192
_TYPICAL_BATCH, _TYPICAL_SEQ = 2, 2048  # stand in for symbolic sizes


def occupancy(problem: Problem, config: Config, gpu: Gpu) -> Occupancy:
    batch = problem.batch or _TYPICAL_BATCH
    if isinstance(config, DeltaStep):
        tiles = batch * problem.heads * delta_step.ctas_per_head(problem.dim, problem.state, config)
        return Occupancy(gpu, tiles, config.threads, SCAN.step_spare_registers + 6 * config.rows, 0)
    if isinstance(config, Carrying):
        tiles = batch * problem.heads * ceil_div(problem.dim, config.columns)
        registers = problem.state // 2 + min(problem.state, 128) // 4 + 3 * config.tokens // 2
        registers += SCAN.fused_spare_registers
        roles = config.tma or isinstance(config, Delta)
        registers = registers_at_launch(config.threads) if roles else registers
        shared = storage.shared_bytes(problem, config)
        return Occupancy(gpu, tiles, config.threads, registers, shared)
    if isinstance(config, Rows | Chunks):
        count = batch * ceil_div(problem.seq or _TYPICAL_SEQ, problem.chunk)
        tiles = count * scheduler.ctas_per_chunk(problem, config.partition(problem))
        if isinstance(config, Chunks):
            return Occupancy(
                gpu,
                tiles,
                config.threads,
                registers_at_launch(config.threads),
                chunks.shared_bytes(problem, config),
            )
        registers = (
            (problem.chunk + problem.state) // 4 + config.columns + SCAN.rows_spare_registers
        )
        return Occupancy(
            gpu, tiles, config.threads, registers, rows.shared_bytes(problem, config, gpu)
        )
    tiles = batch * problem.heads * step.ctas_per_head(problem.dim, problem.state, config)
    registers = SCAN.step_spare_registers + SCAN.step_row_registers * config.repeat
    return Occupancy(gpu, tiles, config.threads, registers, 0)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if not 1 <= getattr(config, "splits", 1) <= _MOST_SPLITS:
        return False
    if isinstance(config, Delta):
        legal = config.tokens in (16, 32, 64) and 3 <= config.stages <= 8
        legal = legal and (problem.state < 256 or config.tokens < 64)
        legal = legal and config.columns in (64, 128 if gpu.hopper and problem.state < 256 else 64)
    elif isinstance(config, DeltaStep):
        legal = config.rows in (8, 16, 32) and 1 <= config.warps <= 8
    elif isinstance(config, Fused) and config.tma:
        legal = gpu.hopper and config.tma == 1 and config.tokens in (16, 32, 64)
        legal = legal and problem.state * config.tokens <= 8192 and 2 <= config.stages <= 4
    elif isinstance(config, Fused):
        legal = config.tokens in (16, 32, 64) and 3 <= config.stages <= 8
    elif isinstance(config, Chunks):
        legal = gpu.hopper and problem.chunk >= 128 and config.heads >= 1
        legal = legal and config.stages in (2, 4)
    elif isinstance(config, Rows):
        legal = config.rows in (64, min(problem.chunk, 128)) and config.columns in (32, 64)
        legal = legal and config.heads >= 1 and 2 <= config.stages <= 8
    else:
        legal = 1 <= config.repeat <= 8
    own = type(config) in _KERNELS[problem.kernel]
    return own and legal and occupancy(problem, config, gpu).ctas_per_sm > 0


def _configurations(problem: Problem) -> Iterator[Config]:
    splits = 1, _MOST_SPLITS
    yield from itertools.starmap(Fused, itertools.product((64, 32, 16), (3, 4, 5, 6), [0], splits))
    yield from itertools.starmap(Fused, itertools.product((64, 32), (4, 3, 2), [1], splits))
    yield from itertools.starmap(Delta, itertools.product((64, 32, 16), (4, 3), (64, 128), splits))
    yield from itertools.starmap(DeltaStep, itertools.product((16, 8, 32), (8, 4, 2)))
    members = problem.heads // problem.groups
    runs = sorted({ceil_div(members, parts) for parts in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)})
    yield from itertools.starmap(Rows, itertools.product((128, 64), (64, 32), runs, (2, 3, 4)))
    yield from itertools.starmap(Chunks, itertools.product(runs, (2, 4)))
    yield from map(Step, (1, 2, 4, 8))


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    use = occupancy(problem, config, gpu)
    if isinstance(config, Step):
        return use.waves * (1 + config.repeat / SCAN.step_rows_per_latency)
    if isinstance(config, DeltaStep):
        return 1  # all read and write the state once, so they keep their order
    at_once = min(use.ctas_per_sm, ceil_div(use.tiles, gpu.sms))
    if isinstance(config, Carrying):
        return use.waves * _carrying_cycles(problem, config, gpu, at_once) / CHIP.cycles_per_us
    if isinstance(config, Chunks):
        return use.waves * _whole_chunk_us(problem, config, gpu)
    items = config.heads * ceil_div(problem.dim, config.columns)
    tokens = (problem.chunk + config.rows) / 2  # that an average CTA reads
    moved = 2 * config.columns * (tokens + problem.state + config.rows) / SCAN.item_bytes_per_cycle
    weights = config.rows * tokens / CHIP.exps_per_cycle
    item = SCAN.item_cycles + at_once * max(moved, weights)
    item += SCAN.load_cycles / (config.stages - 1) ** 2 * SCAN.item_stall
    waves = use.waves if use.waves == 1 else use.tiles / use.slots + SCAN.uneven_waves
    heads = use.tiles * config.heads * config.rows / problem.chunk
    memory = heads / gpu.sms * _head_bytes(problem) / _bytes_per_us(gpu)
    busy = waves * (items * item + SCAN.rows_start_cycles) / CHIP.cycles_per_us
    return SCAN.rows_scale * math.hypot(busy, memory)


def _segments(problem: Problem, config: Carrying, gpu: Gpu) -> int:
    """A symbolic size counts as one for which splitting gains, since the host decides again."""
    pieces = segments.pieces(problem.dim, problem.state, config, first_pass=True)
    tiles, tokens = (problem.batch or 1) * problem.heads * pieces, problem.seq or _LONG_SEQ
    return int(segments.segment_count(tiles, tokens, config, gpu))


def _carrying_cycles(problem: Problem, config: Carrying, gpu: Gpu, at_once: int) -> float:
    """Of one CTA, in all passes."""
    count, tokens = _segments(problem, config, gpu), problem.seq or _TYPICAL_SEQ
    passes, rounds = min(count, 2), ceil_div(tokens, config.tokens * count)
    if config.tma:
        stalls = SCAN.tma_stall_cycles / (config.stages - 1) ** SCAN.tma_stall_power
        return passes * (SCAN.tma_start_cycles + rounds * (SCAN.tma_chunk_cycles + stalls))
    work: float = at_once * config.tokens * (problem.state + config.columns)
    work /= SCAN.round_elements_per_cycle
    stalls = SCAN.load_cycles / (config.stages - 2) ** SCAN.round_stall_power
    waits = SCAN.delta_round_cycles if isinstance(config, Delta) else SCAN.round_cycles + stalls
    return passes * SCAN.round_scale * (rounds + config.stages) * (waits + work)


def _head_bytes(problem: Problem) -> int:
    """That one head of one chunk moves."""
    return 2 * problem.dim * ((2 + problem.z) * problem.chunk + problem.state)


def _bytes_per_us(gpu: Gpu) -> float:
    """Of one SM, when reads and writes mix."""
    return SCAN.mixed_bandwidth * gpu.bytes_per_us / gpu.sms


def _whole_chunk_us(problem: Problem, config: Chunks, gpu: Gpu) -> float:
    """Of one CTA. The more heads it takes, the shorter the pieces of x's rows that memory sends."""
    q, pieces = problem.chunk, ceil_div(problem.dim, config.columns)
    rate = _bytes_per_us(gpu) / (1 + config.heads / SCAN.scattered_heads)
    own_part = config.heads * problem.groups / problem.heads  # of CB and C, which L2 passes on
    start = SCAN.chunk_start_us + own_part * q * (q + 2 * problem.state) / rate
    return start + config.heads * max(
        _head_bytes(problem) / rate, pieces * q / SCAN.chunk_tokens_per_us
    )


@functools.cache
def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    legal = [config for config in _configurations(problem) if fits(problem, config, gpu)]
    unsplit = [
        c for c in legal if isinstance(c, Carrying) and _segments(problem, c, gpu) < 2 <= c.splits
    ]
    legal = [config for config in legal if config not in unsplit]
    return sorted(legal, key=lambda config: estimate_us(problem, config, gpu))
