"""What logs know of a mixture, and the configurations of its kernels."""

from dataclasses import dataclass
from typing import ClassVar

from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.formats import Format

WARPGROUP_ROWS = 2 * wgmma.ROWS  # of weights


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "moe"
    tokens: int = logged("tokens")
    experts: int = logged("experts")
    top_k: int = logged("top_k")
    hidden: int = logged("hidden")
    inner: int = logged("inner")
    dtype: str = logged("dtype")
    weights: Format = logged("weights")
    alone: bool = logged("alone", False)  # only the second product, on rows that come sorted

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k


@dataclass(frozen=True)
class Direct:
    """No sorting: each pair of a token and an expert streams that expert's weights."""

    kind: ClassVar[str] = "direct"
    warps: int = logged("warps")  # that share a sum of the first product
    split: int = logged("split")  # and of the second
    unroll: int = logged("unroll")  # 16-byte loads in flight, for each of a lane's two rows


@dataclass(frozen=True)
class Tiles:
    """Sorted rows. The weights are the left operand, so that a tile can have few tokens."""

    kind: ClassVar[str] = "experts"
    tokens: int = logged("tokens")
    warpgroups: int = logged("warpgroups")
    depth: int = logged("depth")
    stages: int = logged("stages")
    tma: int = logged("tma", 0)  # Hopper's form
    cluster: int = logged("cluster", 1)  # CTAs with other tokens, which share the weights
    narrower: int = logged("narrower", 0)  # further widths of a tile, each 8 tokens less

    @property
    def rows(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def threads(self) -> int:
        return (self.warpgroups + self.tma) * wgmma.WARPGROUP

    def stage_bytes(self, weights: Format) -> int:
        return self.depth * (self.rows * weights.bits // 8 + self.tokens * 2)


Config = Direct | Tiles
