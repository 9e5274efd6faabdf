"""Attention's problem, and the configurations of its two forms."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles.wgmma import WARPGROUP
from tirsched.tir_kernels._integers import round_up


class ExtraRegisters(NamedTuple):
    """What a thread needs for the expressions of a score, a mask and an epilogue."""

    per_line: int = 0
    per_score: int = 0
    besides: int = 0


@dataclass(frozen=True)
class Problem:
    """The sizes are rounded up to powers of two, and are 0 where they must not matter."""

    kind: ClassVar[str] = "attention"
    batch: int = logged("batch")
    q_len: int = logged("q_len")
    kv_len: int = logged("kv_len")
    heads: int = logged("heads")
    kv_heads: int = logged("kv_heads")
    dim: int = logged("dim")
    dtype: str = logged("dtype")
    causal: bool = logged("causal", False)
    window: int = logged("window", 0)
    softcap: bool = logged("softcap", False)
    mask: bool = logged("mask", False)
    # "tiles" if it is a whole matrix with aligned rows, else "elements".
    bias: str = logged("bias", "")
    page: int = logged("page", 0)
    packed: bool = logged("packed", False)
    split: int = logged("split", 0)
    tma: bool = logged("tma", True)
    v_dim: int = logged("v_dim", 0)  # 0 where it is `dim`
    item_bytes: int = logged("item_bytes", 2)  # of keys and values
    # Logs do not hold it, so a record serves all expressions that it has room for.
    extra: ExtraRegisters = field(default_factory=ExtraRegisters)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def width(self) -> int:
        return padded(self.dim)

    @property
    def v_width(self) -> int:
        return padded(self.v_dim or self.dim)


def padded(dim: int) -> int:
    """A tile's columns. Narrower panels than 32 would waste most of each memory access."""
    return round_up(dim, 32)


@dataclass(frozen=True)
class Wgmma:
    """The Hopper form. A tile is `rows` queries of one head."""

    kind: ClassVar[str] = "wgmma"
    rows: int = logged("rows")
    keys: int = logged("keys")
    warpgroups: int = logged("warpgroups")
    stages: int = logged("stages", 2)  # of K, and of V
    q_stages: int = logged("q_stages", 2)
    q_in_registers: int = logged("q_in_registers", 0)
    store_slots: int = logged("store_slots", 2)
    bias_stages: int = logged("bias_stages", 1)

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP


@dataclass(frozen=True)
class Mma:
    """The Ampere form. A tile's rows are (query, head) pairs of one key head's group."""

    kind: ClassVar[str] = "mma"
    rows: int = logged("rows")
    keys: int = logged("keys")
    warp_rows: int = logged("warp_rows")  # warps above one another
    warp_keys: int = logged("warp_keys")  # warps that share a block's keys
    slots: int = logged("slots")  # which blocks of K and of V take in turn
    # Splits the keys until each SM has this many CTAs; 0 never does.
    spread: int = logged("spread", 0)
    # Paged keys that move to L2 while the previous kernel ends.
    prefetch: int = logged("prefetch", 0)
    # CTAs that share a tile's keys, and merge their results through shared memory.
    cluster: int = logged("cluster", 1)

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_keys * WARP


Config = Wgmma | Mma


class Sizes(NamedTuple):
    """The lengths that blocks are ranked for."""

    batch: int
    q_len: int
    kv_len: int
