"""The GEMV description, and the families of layouts."""

from dataclasses import dataclass
from typing import ClassVar

from tirsched.schedules import _expr as ex
from tirsched.schedules._product.description import Product
from tirsched.schedules._product.operands import (
    VECTOR_BYTES,
    Run,
    dense_along,
    q4_weights,
    run_along,
)

SYMBOLIC = 0


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "gemv"
    m: int  # the rows that one CTA takes: 1, 2, 4 or 8
    n: int  # or SYMBOLIC
    k: int
    dtype: str
    batch: int = 1  # or SYMBOLIC
    layout: str = "nk"  # which axis the weights are contiguous along: "nk" or "kn"
    vector: int = 8  # weights in a thread's widest aligned load
    weights: str = "dense"  # "dense" and "q4g<group>" can go to tensor cores; "other" cannot
    gathered: bool = False

    @property
    def quantised(self) -> bool:
        return self.weights.startswith("q4")


@dataclass(frozen=True)
class Lanes:
    """`rows` x `lanes` threads. Each sums `repeat` outputs over every `lanes`-th vector."""

    kind: ClassVar[str] = "lanes"
    rows: int
    lanes: int
    repeat: int
    unroll: int
    prefetch: int  # steps whose weights move to L2 while the previous kernel ends

    @property
    def threads(self) -> int:
        return self.rows * self.lanes


@dataclass(frozen=True)
class Mma:
    """`warps` warps split the sum, each multiplying `tiles` tiles of 16 weight rows."""

    kind: ClassVar[str] = "mma"
    warps: int
    tiles: int
    unroll: int
    prefetch: int
    registers: int  # a cap, without which ptxas hoists loads until few warps fit

    @property
    def threads(self) -> int:
        return self.warps * 32


@dataclass(frozen=True)
class Diagonal:
    """A CTA spans the sum, and takes `turns` turns over `ahead` pairs of weight rows."""

    kind: ClassVar[str] = "diagonal"
    turns: int
    ahead: int  # pairs whose loads are in flight
    prefetch: int  # pairs
    registers: int

    @property
    def columns(self) -> int:
        return 2 * self.turns * self.ahead


def describe(product: Product, m: int) -> Problem:
    layout, run = weight_run(product)
    q4 = q4_weights(product)
    weights = "other"
    if dense_along(product.x, product.depth) and ex.dtype_of(product.x) == ex.dtype_of(product.w):
        if q4 is not None:
            weights = f"q4g{q4.group}"
        elif dense_along(product.w, product.depth if layout == "nk" else product.columns):
            weights = "dense"
    return Problem(
        m=m,
        n=ex.static(product.columns.size) or SYMBOLIC,
        k=product.k,
        dtype=ex.dtype_of(product.w),
        batch=ex.static(product.batch.size) or SYMBOLIC,
        layout=layout,
        vector=1 if run is None else _vector(product, layout, run),
        weights=weights,
        gathered=product.gathers,
    )


def weight_run(product: Product) -> tuple[str, Run | None]:
    """The layout, and the load that brings most of the weights' bytes."""
    runs = [
        (layout, run)
        for layout, axes in (("nk", product.depth), ("kn", product.columns))
        for load in ex.loads(product.w)
        if (run := run_along(load, axes)) is not None
    ]

    def volume(entry: tuple[str, Run]) -> tuple[int, float]:
        axes = [*product.depth.extents, *product.columns.extents]
        return len(ex.used(entry[1].load, axes)), entry[1].item_bytes / entry[1].repeat

    return max(runs, key=volume) if runs else ("nk", None)


def _vector(product: Product, layout: str, run: Run) -> int:
    axes = product.depth if layout == "nk" else product.columns
    extent = ex.static(list(axes.extents.values())[-1]) or 1
    # Each weight of a vector along n needs its own accumulators.
    vector = min(VECTOR_BYTES // run.item_bytes * run.repeat, 32 if layout == "nk" else 8)
    vector = 1 << max(vector, 1).bit_length() - 1
    while vector > 1 and (extent % vector or run.bytes_for(vector) > run.alignment):
        vector //= 2
    return vector
