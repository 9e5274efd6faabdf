"""The GEMM description, and the configurations of its two forms."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm import ir
from tvm.tirx import Buffer, Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemv.problem import SYMBOLIC, weight_run
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._product.description import Axes, Product
from tirsched.schedules._tiles import tma
from tirsched.schedules._tiles.order import GroupedTiling, Tiling
from tirsched.schedules._tiles.shared import SharedTile
from tirsched.tir_kernels._quantize import FP8


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "gemm"
    m: int  # rounded up to a power of two; of an average group, if grouped
    n: int  # or SYMBOLIC
    k: int
    dtype: str
    batch: int = 1  # or SYMBOLIC
    layout: str = "nk"
    tma: bool = True  # whether TMA can address both operands
    grouped: bool = False
    block_scales: bool = False
    int4_group: int = 0  # with int4 weights a tile's rows are weights, and its columns tokens
    q4_group: int = 0  # of q4f16_1 weights, which can go either way round

    @property
    def bits(self) -> tuple[int, int]:
        """Of the left and the right operand's values in shared memory."""
        right = 8 if self.dtype == FP8 else 16
        return 4 if self.int4_group else right, right

    def stage_bytes(self, config: "Wgmma | Mma") -> int:
        left, right = self.bits
        return (config.rows * left + config.columns * right) * config.depth // 8

    def tiles(self, config: "Wgmma | Mma", base: Expr) -> tuple[SharedTile, SharedTile]:
        """The first stage's operands."""
        left, right = (config.depth * bits // 16 for bits in self.bits)
        x = SharedTile.at(base, config.rows, left)
        shape = (config.columns, right)[:: -1 if self.layout == "kn" else 1]
        return x, SharedTile.at(base + x.size, *shape)


@dataclass(frozen=True)
class Wgmma:
    """The Hopper form."""

    kind: ClassVar[str] = "wgmma"
    rows: int
    columns: int
    warpgroups: int  # that multiply, sharing the rows
    stages: int
    depth: int = 64
    cluster_rows: int = 1  # CTAs above one another, which share their weights by multicast
    cluster_columns: int = 1  # CTAs side by side, which share their activations
    split: int = 1  # CTAs that share one tile's sum
    band: int = 8
    trim: int = 1  # launch the fewest CTAs that keep the number of waves
    defer: int = 0  # store a tile while the next one is multiplied
    pieces: int = 1  # fp8: parts of the columns that are promoted one after another
    partials: int = 1  # fp8: sets of registers for those parts' sums
    at_once: int = 32  # int4 with 16 bits: the depth of each product, which is unpacked together
    unrolled: int = 1  # fp8: steps in one turn of the loop, if they divide the sum
    prefetch: int = 0  # steps of weights that move to L2 while the previous kernel ends

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * 128

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns * self.split

    def turn(self, k: int) -> int:
        """How many steps are unrolled: 1, 2 or 4, which divide each CTA's share of them."""
        share, rest = divmod(ceil_div(k, self.depth), self.split)
        return math.gcd(self.unrolled, 1 if rest else share, 4)


@dataclass(frozen=True)
class Mma:
    """The Ampere form."""

    kind: ClassVar[str] = "mma"
    rows: int
    columns: int
    depth: int
    warp_rows: int  # warps above one another
    warp_columns: int
    stages: int
    split: int = 1  # warps that share one tile's sum
    band: int = 8
    unpack: int = 0  # q4f16_1 weights are unpacked in registers, as `Wgmma` always does

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_columns * self.split * 32


class BlockScales(NamedTuple):
    rows: Expr
    columns: Expr


class Int4(NamedTuple):
    """The product's left operand holds nibbles, and a weight is `q * scale + zero`."""

    scale: Expr
    zero: Expr | None
    group: int
    excess: int | None = None  # `q` is the unsigned nibble less this, or else the signed one

    @property
    def terms(self) -> list[Expr]:
        return [self.scale] if self.zero is None else [self.scale, self.zero]


@dataclass(frozen=True)
class Gemm:
    """A product, and for a grouped one the tensor that deals its rows out to its batch."""

    product: Product
    counts: Buffer | None = None
    scales: BlockScales | None = None
    int4: Int4 | None = None

    @property
    def tokens(self) -> Expr:
        return (self.product.columns if self.int4 else self.product.rows).size

    @property
    def dtype(self) -> str:
        return ex.dtype_of(self.product.w)

    @property
    def transposed(self) -> bool:
        """Whether the weights lie [k, n]."""
        return weight_run(self.product)[0] == "kn"

    def layouts(self) -> tuple[tma.Layout | None, tma.Layout | None]:
        product = self.product

        def layout(operand: Expr, rows: Axes, columns: Axes) -> tma.Layout | None:
            narrow = (self.int4 or self.dtype == FP8) and ex.item_bytes(ex.dtype_of(operand)) != 2
            return (
                tma.layout_in_items(operand, rows)
                if narrow
                else tma.layout_of(operand, rows, columns)
            )

        axes = (product.columns, product.depth)[:: -1 if self.transposed else 1]
        return layout(product.x, product.rows, product.depth), layout(product.w, *axes)

    def out_load(self) -> ir.TensorLoad:
        return self.product.out[self.product.out_index]

    def tiling(self, rows: int, columns: int, band: int) -> Tiling:
        sizes = (self.product.batch.size, self.product.rows.size, self.product.columns.size)
        if self.counts is None:
            return Tiling(*sizes, rows, columns, band)
        return GroupedTiling(*sizes, rows, columns, band, self.counts)

    def describe(self, m: int) -> Problem:
        return Problem(
            m=1 << (m - 1).bit_length(),
            n=ex.static((self.product.rows if self.int4 else self.product.columns).size)
            or SYMBOLIC,
            k=self.product.k,
            dtype=self.dtype,
            batch=ex.static(self.product.batch.size) or SYMBOLIC,
            layout="kn" if self.transposed else "nk",
            tma=all(layout is not None for layout in self.layouts()),
            grouped=self.counts is not None,
            block_scales=self.scales is not None,
            int4_group=self.int4.group if self.int4 else 0,
            q4_group=self.int4.group if self.int4 and self.int4.zero is None else 0,
        )
