"""Lists the scan's legal configurations, and ranks them by an estimate of their time."""

import functools
import itertools
from collections.abc import Iterator

from tirsched.schedules._hardware import Gpu, Occupancy, ceil_div
from tirsched.schedules._ssd import layout, rows, step
from tirsched.schedules._ssd.problem import Fused, Problem, Rows, Step

Config = Fused | Rows | Step

_KERNELS = {"ssd": Fused, "chunk_scan": Rows, "ssd_step": Step}
_TYPICAL_BATCH, _TYPICAL_SEQ = 2, 2048  # stand in for symbolic sizes
_CYCLES_PER_US = 1700
_LOAD_CYCLES = 1500  # from memory, while all SMs are reading


def occupancy(problem: Problem, config: Config, gpu: Gpu) -> Occupancy:
    batch = problem.batch or _TYPICAL_BATCH
    if isinstance(config, Fused):
        tiles = batch * problem.heads * ceil_div(problem.dim, layout.COLUMNS)
        registers = problem.state // 2 + min(problem.state, 128) // 4 + 3 * config.tokens // 2 + 40
        registers = 168 if config.own_loaders else registers  # at launch; the roles then trade
        return Occupancy(
            gpu, tiles, config.threads, registers, layout.shared_bytes(problem, config)
        )
    if isinstance(config, Rows):
        chunks = batch * ceil_div(problem.seq or _TYPICAL_SEQ, problem.chunk)
        tiles = chunks * rows.ctas_per_chunk(problem, config)
        registers = (problem.chunk + problem.state) // 4 + config.columns + 80
        return Occupancy(gpu, tiles, config.threads, registers, rows.shared_bytes(problem, config))
    tiles = batch * problem.heads * step.ctas_per_head(problem.dim, problem.state, config)
    return Occupancy(gpu, tiles, config.threads, 40 + 10 * config.repeat, 0)


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    if isinstance(config, Fused):
        legal = config.tokens in (16, 32, 64) and 3 <= config.stages <= 8
        legal = legal and config.own_loaders <= (
            gpu.hopper and problem.state * config.tokens <= 8192
        )
    elif isinstance(config, Rows):
        legal = config.rows in (64, min(problem.chunk, 128)) and config.columns in (32, 64)
        legal = legal and config.heads >= 1 and 2 <= config.stages <= 8
    else:
        legal = 1 <= config.repeat <= 8
    own = isinstance(config, _KERNELS[problem.kernel])
    return own and legal and occupancy(problem, config, gpu).ctas_per_sm > 0


def _configurations(problem: Problem) -> Iterator[Config]:
    yield from itertools.starmap(Fused, itertools.product((64, 32, 16), (3, 4, 5, 6), (0, 1)))
    members = problem.heads // problem.groups
    runs = sorted({ceil_div(members, parts) for parts in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)})
    yield from itertools.starmap(Rows, itertools.product((128, 64), (64, 32), runs, (2, 3, 4)))
    yield from map(Step, (1, 2, 4, 8))


def estimate_us(problem: Problem, config: Config, gpu: Gpu) -> float:
    use = occupancy(problem, config, gpu)
    if isinstance(config, Step):
        return use.waves * (1 + config.repeat / 8)
    at_once = min(use.ctas_per_sm, ceil_div(use.tiles, gpu.sms))
    if isinstance(config, Fused):
        rounds = ceil_div(problem.seq or _TYPICAL_SEQ, config.tokens) + config.stages
        work = at_once * config.tokens * (problem.state + 64) / (14 if config.own_loaders else 10)
        return (
            use.waves
            * rounds
            * (600 + work + _LOAD_CYCLES / (config.stages - 2) ** 6)
            / _CYCLES_PER_US
        )
    items = config.heads * ceil_div(problem.dim, config.columns)
    tokens = (problem.chunk + config.rows) / 2  # that an average CTA reads
    moved = 2 * config.columns * (tokens + problem.state + config.rows) / 24
    weights = config.rows * tokens / 16
    item = 500 + at_once * max(moved, weights) + _LOAD_CYCLES / (config.stages - 1) ** 2 / 4
    waves = use.waves if use.waves == 1 else use.tiles / use.slots + 0.5
    return waves * (items * item + 4000) / _CYCLES_PER_US


@functools.cache
def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    legal = [config for config in _configurations(problem) if fits(problem, config, gpu)]
    return sorted(legal, key=lambda config: estimate_us(problem, config, gpu))
