"""A GEMM's problem, and the configurations of its two forms."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm.tirx import Expr

from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Format
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8

_HEAVY_WORK = 8  # an activation has more, and a bias or a residual less


class Fusion(NamedTuple):
    """What a product has beyond a plain one."""

    sums: int = 1  # of two, each takes half of a tile's columns
    grain: int = 0  # the weights' tensor changes only at multiples of this many columns
    # The epilogue's instructions for each output: up to the first rounding, and after it.
    first_work: int = 0
    later_work: int = 0
    registers: int = 0  # that those need

    def __str__(self) -> str:
        """In logs. It is coarse, so that a record outlasts a change in how work is counted."""
        work = self.first_work + self.later_work
        weight = "heavy" if work >= _HEAVY_WORK else "light"
        return "+".join([*["gated"] * (self.sums > 1), *["joined"] * bool(self.grain), weight])


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "gemm"
    m: int = logged("m")  # rounded up to a power of two; of an average group, if grouped
    n: int = logged("n")  # or SYMBOLIC
    k: int = logged("k")
    dtype: str = logged("dtype")
    batch: int = logged("batch", 1)  # or SYMBOLIC
    layout: str = logged("layout", "nk")
    tma: bool = logged("tma", True)  # whether TMA can address both operands
    grouped: bool = logged("grouped", False)
    weights: Format = logged("weights", Dense())
    fusion: Fusion = logged("fusion", Fusion())

    @property
    def bits(self) -> tuple[int, int]:
        """Of the left and the right operand's values in shared memory."""
        return self.weights.bits, 8 if self.dtype == FP8 else 16

    @property
    def has_column_scales(self) -> bool:
        """Whether the right operand has scales too, as with block-scaled fp8."""
        return bool(self.weights.group) and not self.weights.packed

    @property
    def can_swap(self) -> bool:
        """An epilogue's inputs are loaded along a tile's rows, so there must be none."""
        plain = isinstance(self.weights, Dense) and self.layout == "nk" and not self.grouped
        return plain and self.fusion == Fusion()

    def weights_left(self, config: "Wgmma | Mma") -> bool:
        return self.weights.packed or bool(config.swap)

    def stage_bytes(self, config: "Wgmma | Mma") -> int:
        left, right = self.bits
        return (config.rows * left + config.columns * right) * config.depth // 8

    def tiles(self, config: "Wgmma | Mma", base: Expr) -> tuple[SharedTile, SharedTile]:
        """The first stage's operands."""
        left, right = (config.depth * bits // 16 for bits in self.bits)
        x = SharedTile.at(base, config.rows, left)
        shape = (config.columns, right)[:: -1 if self.layout == "kn" else 1]
        return x, SharedTile.at(base + x.size, *shape)

    def by_sum(self, right: SharedTile) -> list[SharedTile]:
        """Each sum's part of the right operand's tile."""
        sums, cut = self.fusion.sums, right.column_range if self.layout == "kn" else right.row_range
        width = (right.columns if self.layout == "kn" else right.rows) // sums
        return [cut(at * width, width) for at in range(sums)]


@dataclass(frozen=True)
class Wgmma:
    """The Hopper form."""

    kind: ClassVar[str] = "wgmma"
    rows: int = logged("rows")
    columns: int = logged("columns")
    warpgroups: int = logged("warpgroups")  # that multiply, sharing the rows
    stages: int = logged("stages")
    depth: int = logged("depth", 64)
    # CTAs above one another, which share their weights by multicast.
    cluster_rows: int = logged("cluster_rows", 1)
    # CTAs side by side, which share their activations.
    cluster_columns: int = logged("cluster_columns", 1)
    split: int = logged("split", 1)  # CTAs that share one tile's sum
    # Tiles of activations that the tile scheduler takes before it moves on to other weights.
    band: int = logged("band", 8)
    trim: int = logged("trim", 1)  # launch the fewest CTAs that keep the number of waves
    defer: int = logged("defer", 0)  # store a tile while the next one is multiplied
    # Fp8: parts of the columns that are promoted one after another.
    pieces: int = logged("pieces", 1)
    partials: int = logged("partials", 1)  # fp8: sets of registers for those parts' sums
    # The depth of packed weights that is unpacked for one 16-bit product.
    at_once: int = logged("at_once", 32)
    # Fp8: steps in one turn of the loop, if they divide the sum.
    unrolled: int = logged("unrolled", 1)
    # Steps of weights that move to L2 while the previous kernel ends.
    prefetch: int = logged("prefetch", 0)
    # Plain weights give the tile's rows, so that its columns can follow a ragged row count by 8.
    swap: int = logged("swap", 0)

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * 128

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.split

    def turn(self, k: int) -> int:
        """How many steps are unrolled: 1, 2 or 4, which divide each CTA's part of them."""
        steps, rest = divmod(ceil_div(k, self.depth), self.split)
        return math.gcd(self.unrolled, 1 if rest else steps, 4)


@dataclass(frozen=True)
class Mma:
    """The Ampere form."""

    kind: ClassVar[str] = "mma"
    swap: ClassVar[int] = 0
    rows: int = logged("rows")
    columns: int = logged("columns")
    depth: int = logged("depth")
    warp_rows: int = logged("warp_rows")  # warps above one another
    warp_columns: int = logged("warp_columns")
    stages: int = logged("stages")
    split: int = logged("split", 1)  # warps that share one tile's sum
    band: int = logged("band", 8)

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_columns * self.split * 32


Config = Wgmma | Mma
