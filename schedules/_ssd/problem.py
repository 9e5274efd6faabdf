"""The scan's description, and the configurations of its kernels."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tirsched.schedules._tiles.wgmma import WARPGROUP


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "scan"
    kernel: str
    batch: int  # rounded up to a power of two, as `seq` is; 0 if symbolic
    seq: int
    heads: int
    dim: int
    groups: int
    state: int
    dtype: str
    chunk: int = 0  # only `chunk_scan` is bound to it
    z: bool = False


@dataclass(frozen=True)
class Fused:
    """The whole operator. A CTA carries 64 rows of one head's state along a sequence."""

    kind: ClassVar[str] = "fused"
    tokens: int  # of its own inner chunk
    stages: int
    own_loaders: int = 0  # a third warpgroup loads and stores, by TMA (Hopper)

    @property
    def threads(self) -> int:
        return (2 + self.own_loaders) * WARPGROUP


class Cut(NamedTuple):
    """How `chunk_scan` is dealt out: a CTA's rows and heads, and the columns it takes at a time."""

    rows: int
    columns: int
    heads: int


@dataclass(frozen=True)
class Rows:
    """`chunk_scan`. A CTA keeps `rows` rows of a chunk's CB and C while `heads` heads pass."""

    kind: ClassVar[str] = "rows"
    rows: int
    columns: int
    heads: int
    stages: int

    @property
    def threads(self) -> int:
        return self.rows * 2

    def cut(self, problem: Problem) -> Cut:
        return Cut(self.rows, self.columns, self.heads)


@dataclass(frozen=True)
class Chunks:
    """`chunk_scan` on Hopper. A CTA keeps all of a chunk's CB and C while `heads` heads pass."""

    kind: ClassVar[str] = "chunks"
    heads: int
    stages: int
    columns: ClassVar[int] = 64
    threads: ClassVar[int] = 3 * WARPGROUP

    def cut(self, problem: Problem) -> Cut:
        return Cut(problem.chunk, self.columns, self.heads)


@dataclass(frozen=True)
class Step:
    """`ssd_step`. Each thread updates eight elements of `repeat` rows of a state."""

    kind: ClassVar[str] = "step"
    repeat: int
    threads: ClassVar[int] = 128
