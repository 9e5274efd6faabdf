"""Deterministic split-K: partial fragments meet in shared memory, and add up in a fixed order."""

from collections.abc import Callable

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.tiles import launch, memory
from tirsched.schedules.tiles.fragment import BLOCK, Fragment

_BLOCK_BYTES = 16  # of one thread


def reduce_splits(
    partial: Fragment,
    parts: int,
    part: Expr,
    thread: Expr,
    threads: int,
    base: Expr,
    barrier: Callable[[], None],
    across_cluster: bool,
) -> Fragment:
    """Each of `parts` groups of `threads` threads gets the total of its own part of the columns.

    The groups are a cluster's CTAs, each with one float32 tile at `base`, or warps of one CTA
    with `parts` tiles there.
    """
    bands, blocks = len(partial.bands), partial.columns // BLOCK
    stride, own_blocks = threads * _BLOCK_BYTES, blocks // parts
    between_parts = 0 if across_cluster else bands * blocks * stride
    first = base + thread * _BLOCK_BYTES
    for band in range(bands):
        for block in range(blocks):
            address = first + part * between_parts + (band * blocks + block) * stride
            memory.store_shared(address, partial.block(band, block))
    barrier()

    column = partial.first_column + part * (own_blocks * BLOCK)
    total = Fragment.empty(
        bands, own_blocks * BLOCK, partial.lane, partial.first_row, column, partial.band_stride
    )
    total.fill(0.0)
    for source in range(parts):
        start = first + part * (own_blocks * stride) + source * between_parts
        start = launch.in_peer(start, source) if across_cluster else start
        for band in range(bands):
            for block in range(own_blocks):
                address = start + (band * blocks + block) * stride
                values = memory.load_shared(address, 4, "float32", peer=across_cluster)
                for register, value in zip(total.block(band, block), values, strict=True):
                    code.assign(register, register + value)
    return total
