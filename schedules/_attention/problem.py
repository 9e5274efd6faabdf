"""The attention description, and the configurations of its two forms."""

from dataclasses import dataclass
from typing import ClassVar

from tirsched.schedules._hardware import WARP, round_up
from tirsched.schedules._tiles.wgmma import WARPGROUP


@dataclass(frozen=True)
class Problem:
    """The sizes are rounded up to powers of two, and are 0 where they must not matter."""

    kind: ClassVar[str] = "attention"
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    dtype: str
    causal: bool = False
    window: int = 0
    softcap: bool = False
    mask: bool = False
    bias: str = ""  # "tiles" if it is a whole matrix with aligned rows, else "elements"
    page: int = 0
    packed: bool = False
    split: int = 0
    tma: bool = True

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def width(self) -> int:
        return padded(self.dim)


def padded(dim: int) -> int:
    """A tile's columns. Narrower panels than 32 would waste most of each memory access."""
    return round_up(dim, 32)


@dataclass(frozen=True)
class Wgmma:
    """The Hopper form. A tile is `rows` queries of one head."""

    kind: ClassVar[str] = "wgmma"
    rows: int
    keys: int
    warpgroups: int
    stages: int = 2  # of K, and of V
    q_stages: int = 2
    q_in_registers: int = 0
    outlet_slots: int = 2
    bias_stages: int = 1

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP


@dataclass(frozen=True)
class Mma:
    """The Ampere form. A tile's rows are (query, head) pairs of one key head's group."""

    kind: ClassVar[str] = "mma"
    rows: int
    keys: int
    warp_rows: int  # warps above one another
    warp_keys: int  # warps that share a block's keys
    slots: int  # which blocks of K and of V take in turn
    spread: int = 0  # splits the keys until each SM has this many CTAs; 0 never does
    prefetch: int = 0  # paged keys that move to L2 while the previous kernel ends

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_keys * WARP
