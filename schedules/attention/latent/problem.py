"""The configuration of latent attention's Hopper form, and the shape of its tiles."""

from dataclasses import dataclass
from typing import ClassVar

from tirsched.schedules.attention.problem import Problem
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles import wgmma
from tirsched.tir_kernels._integers import round_up

PANEL = 64  # columns


@dataclass(frozen=True)
class Halves:
    """Two warpgroups each sum half of the values' columns."""

    kind: ClassVar[str] = "halves"
    rows: ClassVar[int] = wgmma.ROWS
    threads: ClassVar[int] = 3 * wgmma.WARPGROUP
    keys: int = logged("keys")
    stages: int = logged("stages")
    cluster: int = logged("cluster", 1)  # CTAs with other heads, which share the keys by multicast
    prefetch: int = logged("prefetch", 0)  # a block moves to L2 while it waits for a stage


def width_of(problem: Problem) -> int:
    return round_up(problem.dim, PANEL)


def packed_heads(heads: int, rows: int) -> int:
    """Tiles with other heads of one query run side by side, and so share the keys in L2."""
    return rows if heads % rows == 0 else heads
