"""Deterministic split-K: partial fragments meet in shared memory, and add up in a fixed order."""

from collections.abc import Callable

from tvm.tirx import Expr

from tirsched.schedules._tiles import code, launch, memory
from tirsched.schedules._tiles.fragment import BLOCK, Fragment

_BLOCK_BYTES = 16  # of one thread


def sum_parts(
    partial: Fragment,
    parts: int,
    part: Expr,
    thread: Expr,
    threads: int,
    base: Expr,
    barrier: Callable[[], None],
    across_cluster: bool,
) -> Fragment:
    """Each of `parts` groups of `threads` threads gets the total of its own share of the columns.

    The groups are a cluster's CTAs, each with one float32 tile at `base`, or warps of one CTA
    with `parts` tiles there.
    """
    bands, blocks = len(partial.bands), partial.columns // BLOCK
    stride, share = threads * _BLOCK_BYTES, blocks // parts
    between_parts = 0 if across_cluster else bands * blocks * stride
    first = base + thread * _BLOCK_BYTES
    for band in range(bands):
        for block in range(blocks):
            address = first + part * between_parts + (band * blocks + block) * stride
            memory.store_shared(address, partial.block(band, block))
    barrier()

    column = partial.first_column + part * (share * BLOCK)
    total = Fragment.empty(
        bands, share * BLOCK, partial.lane, partial.first_row, column, partial.band_stride
    )
    total.fill(0.0)
    for source in range(parts):
        start = first + part * (share * stride) + source * between_parts
        start = launch.in_peer(start, source) if across_cluster else start
        for band in range(bands):
            for block in range(share):
                address = start + (band * blocks + block) * stride
                values = memory.load_shared(address, 4, "float32", peer=across_cluster)
                for register, value in zip(total.block(band, block), values, strict=True):
                    code.assign(register, register + value)
    return total
