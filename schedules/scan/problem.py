"""The scan's problem, and the configurations of its kernels."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles.wgmma import WARPGROUP


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "scan"
    kernel: str = logged("kernel")
    batch: int = logged("batch")  # rounded up to a power of two, as `seq` is; 0 if symbolic
    seq: int = logged("seq")
    heads: int = logged("heads")
    dim: int = logged("dim")
    groups: int = logged("groups")
    state: int = logged("state")
    dtype: str = logged("dtype")
    chunk: int = logged("chunk", 0)  # only `chunk_scan` is bound to it
    z: bool = logged("z", False)


@dataclass(frozen=True)
class Fused:
    """The whole operator. A CTA carries 64 rows of one head's state along a sequence."""

    kind: ClassVar[str] = "fused"
    tokens: int = logged("tokens")  # of its own inner chunk
    stages: int = logged("stages")
    tma: int = logged("tma", 0)  # a third warpgroup loads and stores, by TMA (Hopper)
    splits: int = logged("splits", 1)  # the most segments of a sequence
    columns: ClassVar[int] = 64

    @property
    def threads(self) -> int:
        return (2 + self.tma) * WARPGROUP


@dataclass(frozen=True)
class Delta:
    """The gated delta rule. Each warpgroup but the last carries 64 rows of one head's state."""

    kind: ClassVar[str] = "delta"
    tokens: int = logged("tokens")
    stages: int = logged("stages")
    columns: int = logged("columns")  # of v, in a CTA
    splits: int = logged("splits", 1)
    tma: ClassVar[int] = 0

    @property
    def threads(self) -> int:
        return 2 * self.columns + WARPGROUP


Carrying = Fused | Delta  # the forms whose state stays in registers


class Partition(NamedTuple):
    """How `chunk_scan` is dealt out: a CTA's rows and heads, and the columns it takes at a time."""

    rows: int
    columns: int
    heads: int


@dataclass(frozen=True)
class Rows:
    """`chunk_scan`. A CTA keeps `rows` rows of a chunk's CB and C while `heads` heads pass."""

    kind: ClassVar[str] = "rows"
    rows: int = logged("rows")
    columns: int = logged("columns")
    heads: int = logged("heads")
    stages: int = logged("stages")

    @property
    def threads(self) -> int:
        return self.rows * 2

    def partition(self, problem: Problem) -> Partition:
        return Partition(self.rows, self.columns, self.heads)


@dataclass(frozen=True)
class Chunks:
    """`chunk_scan` on Hopper. A CTA keeps all of a chunk's CB and C while `heads` heads pass."""

    kind: ClassVar[str] = "chunks"
    heads: int = logged("heads")
    stages: int = logged("stages")
    columns: ClassVar[int] = 64
    threads: ClassVar[int] = 3 * WARPGROUP

    def partition(self, problem: Problem) -> Partition:
        return Partition(problem.chunk, self.columns, self.heads)


@dataclass(frozen=True)
class Step:
    """`ssd_step`. Each thread updates eight elements of `repeat` rows of a state."""

    kind: ClassVar[str] = "step"
    repeat: int = logged("repeat")
    threads: ClassVar[int] = 128


@dataclass(frozen=True)
class DeltaStep:
    """`gated_delta_step`. A warp takes some whole columns of a state."""

    kind: ClassVar[str] = "delta_step"
    rows: int = logged("rows")  # of which a thread has four columns
    warps: int = logged("warps")

    @property
    def threads(self) -> int:
        return self.warps * 32
