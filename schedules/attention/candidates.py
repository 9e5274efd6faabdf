"""Lists attention's legal blocks, the quickest by the time model first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tirsched.schedules.attention import cluster
from tirsched.schedules.attention.problem import Config, ExtraRegisters, Mma, Problem, Sizes, Wgmma
from tirsched.schedules.attention.resources import (
    occupancy,
    producer_registers,
    registers,
    splits,
    starves_producer,
)
from tirsched.schedules.attention.timing import (
    estimate_us,
)
from tirsched.schedules.core.calibration import ATTENTION
from tirsched.schedules.core.hardware import MAX_THREAD_REGISTERS, Gpu
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.fragment import BAND
from tirsched.schedules.tiles.roles import consumer_registers
from tirsched.tir_kernels._attention.spec import SPLIT_UNIT
from tirsched.tir_kernels._attention.workspace import FEW_QUERIES

MOST_SPREAD = 4
_RERANKED = 80  # the best at the typical size, which are then ranked over several batches


def fits(problem: Problem, config: Config, gpu: Gpu) -> bool:
    fixed = bool(problem.split) and problem.q_len <= FEW_QUERIES
    if config.keys not in range(32, 257, 32 if problem.mask else 16) or config.rows < 1:
        return False
    if isinstance(config, Wgmma):
        legal = gpu.hopper and problem.tma and not fixed and _wgmma_fits(problem, config)
    else:
        legal = not config.prefetch or (gpu.hopper and problem.page > 0 and not problem.mask)
        may_cluster = gpu.hopper and not config.spread and not problem.split
        legal = (
            legal
            and (config.cluster == 1 or (config.cluster in cluster.SIZES and may_cluster))
            and _mma_fits(problem, config)
            and not (problem.split and fixed != bool(config.spread))
        )
    return legal and occupancy(problem, Sizes(1, 1, 1), config, gpu).ctas_per_sm > 0


def _wgmma_fits(problem: Problem, config: Wgmma) -> bool:
    return (
        config.warpgroups in (2, 3)
        and config.rows == wgmma.ROWS * config.warpgroups
        and 2 <= config.stages <= 8
        and {config.q_stages, config.bias_stages, config.store_slots} <= {1, 2}
        and registers(problem, config)
        <= consumer_registers(config.warpgroups, producer_registers(problem, config))
    )


def _mma_fits(problem: Problem, config: Mma) -> bool:
    sizes = (config.rows, config.keys, config.warp_rows, config.warp_keys)
    return (
        all(size > 0 and size & (size - 1) == 0 for size in sizes)
        and 64 <= config.threads <= 256
        and config.rows >= 16 * config.warp_rows
        and 16 * config.warp_keys <= config.keys <= SPLIT_UNIT
        and problem.v_width % (8 * config.warp_keys) == 0
        and 2 <= config.slots <= 16
        and config.spread <= MOST_SPREAD
    )


def _wgmma_blocks(problem: Problem, gpu: Gpu) -> Iterator[Wgmma]:
    """Each block with the deepest buffers that fit, giving up the least useful first."""
    bias_stages = (2, 1) if problem.bias == "tiles" else (1,)
    for groups, keys, held in itertools.product((2, 3), range(64, 257, 16), (0, 1)):
        q_stages = (1,) if held else (2, 1)
        buffers = [(3, q_stages[0], 2), *((2, q, slots) for slots in (2, 1) for q in q_stages)]
        options = (
            Wgmma(wgmma.ROWS * groups, keys, groups, stages, q, held, slots, bias)
            for stages, q, slots in buffers
            for bias in bias_stages
        )
        roomy = (o for o in options if fits(problem, o, gpu) and not starves_producer(problem, o))
        yield from itertools.islice(roomy, 1)


def _mma_blocks() -> Iterator[Mma]:
    warps = [(16, 1, 2), (16, 1, 4), (16, 1, 8), (32, 2, 2), (32, 2, 4), (64, 4, 1), (64, 4, 2)]
    warps += [(128, 4, 1), (128, 8, 1), (256, 8, 1)]
    for (rows, down, across), keys, slots, spread in itertools.product(
        warps, (32, 64, 128), (2, 3, 4, 6, 8), range(MOST_SPREAD + 1)
    ):
        for prefetch in (0, 32, 64, 128) if rows <= 32 else (0,):
            yield Mma(rows, keys, down, across, slots, spread, prefetch)


def _clusters(problem: Problem, sizes: Sizes, gpu: Gpu) -> Iterator[Mma]:
    """For so few tiles and keys that all CTAs run at once, and each has some blocks."""
    if (
        not problem.batch
        or problem.q_len > FEW_QUERIES
        or not 0 < problem.kv_len <= cluster.MOST_KEYS
    ):
        return
    if sizes.batch * problem.kv_heads * sizes.kv_len > cluster.MOST_ROWS:
        return
    for block, size in itertools.product(_mma_blocks(), cluster.SIZES):
        share = sizes.kv_len // size
        if block.rows <= 32 and not block.spread and block.keys <= share and not block.prefetch:
            ahead = min(2 * share, cluster.MOST_KEYS) * (problem.page > 0 and not problem.mask)
            config = dataclasses.replace(block, cluster=size, prefetch=ahead)
            if fits(problem, config, gpu) and occupancy(problem, sizes, config, gpu).waves == 1:
                yield config


@functools.cache
def _with_margin(problem: Problem, per_score: int) -> Problem:
    """A bias is loaded early, and so spills sooner. `fits` must not turn stored records away."""
    if not problem.bias:
        return problem
    per_line, own, besides = problem.extra
    extra = ExtraRegisters(
        per_line,
        max(own, per_score),
        besides + ATTENTION.bias_margin_registers * (2 if problem.page else 1),
    )
    return dataclasses.replace(problem, extra=extra)


@functools.cache
def candidates(problem: Problem, sizes: Sizes, gpu: Gpu) -> list[Config]:
    """Of those that differ only in a `spread` which changes nothing here, one is kept."""
    blocks: list[Config] = [*_wgmma_blocks(_with_margin(problem, 0), gpu)]
    blocks += [one for one in _mma_blocks() if fits(_with_margin(problem, 1), one, gpu)]
    blocks += _clusters(_with_margin(problem, 1), sizes, gpu)
    distinct: dict[tuple[Config, int], Config] = {}
    for config in blocks:
        if isinstance(config, Mma):
            if config.rows // 2 >= max(problem.q_len * problem.group, BAND):
                continue  # half of its rows would have no query
            if config.spread > occupancy(problem, sizes, config, gpu).ctas_per_sm:
                continue
            spare = MAX_THREAD_REGISTERS - registers(problem, config)
            is_tight = config.spread or problem.v_width > problem.width
            if is_tight and config.rows > 64 and spare < ATTENTION.tight_margin_registers:
                continue
            # With a symbolic batch the count of splits is not known, so splitting stays possible.
            effect = splits(problem, sizes, config, gpu) if problem.batch else config.spread
            if config.spread or problem.batch or problem.q_len > FEW_QUERIES:
                distinct.setdefault((dataclasses.replace(config, spread=0), effect), config)
        else:
            distinct[config, 1] = config
    ranked = sorted(distinct.values(), key=lambda one: estimate_us(problem, sizes, one, gpu))
    if not problem.batch and problem.q_len <= FEW_QUERIES:  # what just fills one wave is no guide
        calls = [sizes._replace(batch=1), *samples(problem, sizes)]
        ranked[:_RERANKED] = sorted(
            ranked[:_RERANKED],
            key=lambda one: math.prod(estimate_us(problem, call, one, gpu) for call in calls),
        )
    return ranked


def samples(problem: Problem, typical: Sizes) -> list[Sizes]:
    """Ragged, since every tile suits a power of two."""
    if typical.q_len <= FEW_QUERIES:
        lengths = [(typical.q_len, keys) for keys in (300, 1500, 7000)]
    else:
        prompts = [(length, length) for length in (50, 90, 120, 230, 370, 600, 1100)]
        lengths = [*prompts, *itertools.product((45, 140), (900, 5000))]
    batches = [problem.batch] if problem.batch else [3, 9, 20, 45]
    return [Sizes(batch, *pair) for batch in batches for pair in lengths]
