"""Lists the scan's legal configurations, and ranks them by an estimate of their time."""

import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules._hardware import Gpu, Occupancy, ceil_div
from tirsched.schedules._ssd import chunks, layout, rows, share, step
from tirsched.schedules._ssd.problem import Chunks, Fused, Problem, Rows, Step

Config = Fused | Rows | Chunks | Step

_KERNELS: dict[str, list[type]] = {"ssd": [Fused], "chunk_scan": [Rows, Chunks], "ssd_step": [Step]}
_TYPICAL_BATCH, _TYPICAL_SEQ = 2, 2048  # stand in for symbolic sizes
_AT_LAUNCH = 168  # registers of a thread in three warpgroups, which then trade
_CYCLES_PER_US = 1700
_LOAD_CYCLES = 1500  # from memory, while all SMs are reading


def occupancy(problem: Problem, config: Config, gpu: Gpu) -> Occupancy:
    batch = problem.batch or _TYPICAL_BATCH
    if isinstance(config, Fused):
        tiles = batch * problem.heads * ceil_div(problem.dim, layout.COLUMNS)
        registers = problem.state // 2 + min(problem.state, 128) // 4 + 3 * config.tokens // 2 + 40
        registers = _AT_LAUNCH if config.own_loaders else registers
        shared = layout.shared_bytes(problem, config)
        return Occupancy(gpu, tiles, config.threads, registers, shared)
    if isinstance(config, Rows | Chunks):
        count = batch * ceil_div(problem.seq or _TYPICAL_SEQ, problem.chunk)
        tiles = count * share.ctas_per_chunk(problem, config.cut(problem))
        if isinstance(config, Chunks):
            return Occupancy(
                gpu, tiles, config.threads, _AT_LAUNCH, chunks.shared_bytes(problem, config)
            )
        registers = (problem.chunk + problem.state) // 4 + config.columns + 80
        return Occupancy(gpu, tiles, config.threads, registers, rows.shared_bytes(problem, config))
    tiles = batch * problem.heads * step.ctas_per_head(problem.dim, problem.state, config)
    return Occupancy(gpu, tiles, config.threads, 40 + 10 * config.repeat, 0)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if isinstance(config, Fused) and config.own_loaders:
        legal = gpu.hopper and config.own_loaders == 1 and config.tokens in (16, 32, 64)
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
    yield from itertools.starmap(Fused, itertools.product((64, 32, 16), (3, 4, 5, 6)))
    yield from itertools.starmap(Fused, itertools.product((64, 32), (4, 3, 2), [1]))
    members = problem.heads // problem.groups
    runs = sorted({ceil_div(members, parts) for parts in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)})
    yield from itertools.starmap(Rows, itertools.product((128, 64), (64, 32), runs, (2, 3, 4)))
    yield from itertools.starmap(Chunks, itertools.product(runs, (2, 4)))
    yield from map(Step, (1, 2, 4, 8))


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    use = occupancy(problem, config, gpu)
    if isinstance(config, Step):
        return use.waves * (1 + config.repeat / 8)
    at_once = min(use.ctas_per_sm, ceil_div(use.tiles, gpu.sms))
    if isinstance(config, Fused):
        rounds = ceil_div(problem.seq or _TYPICAL_SEQ, config.tokens)
        if config.own_loaders:  # bound by latencies, whatever a round's size
            cycles = 4500 + rounds * (1450 + 800 / (config.stages - 1) ** 3)
        else:
            work = at_once * config.tokens * (problem.state + 64) / 10
            stalls = _LOAD_CYCLES / (config.stages - 2) ** 6
            cycles = 1.2 * (rounds + config.stages) * (600 + work + stalls)
        return use.waves * cycles / _CYCLES_PER_US
    if isinstance(config, Chunks):
        return use.waves * _whole_chunk_us(problem, config, gpu)
    items = config.heads * ceil_div(problem.dim, config.columns)
    tokens = (problem.chunk + config.rows) / 2  # that an average CTA reads
    moved = 2 * config.columns * (tokens + problem.state + config.rows) / 24
    weights = config.rows * tokens / 16
    item = 500 + at_once * max(moved, weights) + _LOAD_CYCLES / (config.stages - 1) ** 2 / 4
    waves = use.waves if use.waves == 1 else use.tiles / use.slots + 0.5
    heads = use.tiles * config.heads * config.rows / problem.chunk
    memory = heads / gpu.sms * _head_bytes(problem) / _bytes_per_us(gpu)
    return 1.1 * math.hypot(waves * (items * item + 4000) / _CYCLES_PER_US, memory)


def _head_bytes(problem: Problem) -> int:
    """That one head of one chunk moves."""
    return 2 * problem.dim * ((2 + problem.z) * problem.chunk + problem.state)


def _bytes_per_us(gpu: Gpu) -> float:
    """Of one SM, when reads and writes mix."""
    return 0.8 * gpu.bytes_per_us / gpu.sms


def _whole_chunk_us(problem: Problem, config: Chunks, gpu: Gpu) -> float:
    """Of one CTA. The more heads it takes, the shorter the pieces of x's rows that memory sends."""
    q, pieces = problem.chunk, ceil_div(problem.dim, config.columns)
    rate = _bytes_per_us(gpu) / (1 + config.heads / 1500)
    own_share = config.heads * problem.groups / problem.heads  # of CB and C, which L2 passes on
    start = 2.5 + own_share * q * (q + 2 * problem.state) / rate
    return start + config.heads * max(_head_bytes(problem) / rate, pieces * q / 78)


@functools.cache
def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    legal = [config for config in _configurations(problem) if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, config, gpu))
