"""A GEMV's problem, and the configurations of its layouts."""

from dataclasses import dataclass
from typing import ClassVar

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.case import SYMBOLIC
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.core.runs import VECTOR_BYTES, Run
from tirsched.schedules.products.gemv.weights import direct_weights
from tirsched.schedules.tiles.formats.dense import Dense
from tirsched.schedules.tiles.formats.format import Format


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "gemv"
    m: int = logged("m")  # the rows that one CTA takes: a power of two
    n: int = logged("n")  # rows of weights, of all sums; or SYMBOLIC
    k: int = logged("k")
    dtype: str = logged("dtype")
    batch: int = logged("batch", 1)  # or SYMBOLIC
    # Which axis the weights are contiguous along: "nk" or "kn".
    layout: str = logged("layout", "nk")
    vector: int = logged("vector", 8)  # weights in a thread's widest aligned load
    weights: Format = logged("weights", Dense())
    # Whether both operands can go from memory straight to `mma`.
    tensor_cores: bool = logged("tensor_cores", True)
    gathered: bool = logged("gathered", False)
    sums: int = logged("sums", 1)  # of each output; a gated activation has two
    joined: bool = logged("joined", False)  # the weights lie in several tensors
    folds: int = logged("folds", 0)  # reductions over the activations, as a norm has

    @property
    def is_plain(self) -> bool:
        return (self.sums, self.joined, self.folds) == (1, False, 0)


@dataclass(frozen=True)
class Lanes:
    """`rows` x `lanes` threads. Each sums `repeat` outputs over every `lanes`-th vector."""

    kind: ClassVar[str] = "lanes"
    rows: int = logged("rows")
    lanes: int = logged("lanes")
    repeat: int = logged("repeat")
    unroll: int = logged("unroll")
    # Steps whose weights move to L2 while the previous kernel ends.
    prefetch: int = logged("prefetch")

    @property
    def threads(self) -> int:
        return self.rows * self.lanes


@dataclass(frozen=True)
class Mma:
    """`warps` warps split the sum, each multiplying `tiles` tiles of 16 weight rows."""

    kind: ClassVar[str] = "mma"
    warps: int = logged("warps")
    tiles: int = logged("tiles")
    unroll: int = logged("unroll")
    prefetch: int = logged("prefetch")
    # A cap, without which ptxas hoists loads until few warps fit.
    registers: int = logged("registers")

    @property
    def threads(self) -> int:
        return self.warps * 32


@dataclass(frozen=True)
class Stationary:
    """`warps` warps span the sum and keep their activations, while `tiles` tiles stream past."""

    kind: ClassVar[str] = "stationary"
    warps: int = logged("warps")
    tiles: int = logged("tiles")
    ahead: int = logged("ahead")  # tiles whose loads are in flight
    prefetch: int = logged("prefetch")  # tiles

    @property
    def threads(self) -> int:
        return self.warps * 32


@dataclass(frozen=True)
class Diagonal:
    """A CTA spans the sum, and takes `turns` turns over `ahead` pairs of weight rows."""

    kind: ClassVar[str] = "diagonal"
    turns: int = logged("turns")
    ahead: int = logged("ahead")  # pairs whose loads are in flight
    prefetch: int = logged("prefetch")  # pairs
    registers: int = logged("registers")
    unroll: int = logged("unroll", 1)  # a thread's pieces of each row

    @property
    def columns(self) -> int:
        return 2 * self.turns * self.ahead


Config = Lanes | Mma | Stationary | Diagonal


def describe(product: Product, m: int) -> Problem:
    (layout, run), weights = product.weight_run(), direct_weights(product)
    sums = 2 if product.gate else 1
    return Problem(
        m=m,
        n=ex.static(product.columns.size * sums) or SYMBOLIC,
        k=product.k,
        dtype=ex.dtype_of(product.x if weights else product.w),
        batch=ex.static(product.batch.size) or SYMBOLIC,
        layout=layout,
        vector=1 if run is None else _vector(product, layout, run),
        weights=weights.format if weights else Dense(),
        tensor_cores=weights is not None,
        gathered=product.gathers,
        sums=sums,
        joined=bool(weights and len(weights.parts) > 1),
        folds=len(product.folds),
    )


def _vector(product: Product, layout: str, run: Run) -> int:
    axes = product.depth if layout == "nk" else product.columns
    extent = ex.static(list(axes.extents.values())[-1]) or 1
    # Each weight of a vector along n needs its own accumulators.
    vector = min(VECTOR_BYTES // run.item_bytes * run.repeat, 32 if layout == "nk" else 8)
    vector = 1 << max(vector, 1).bit_length() - 1
    while vector > 1 and (extent % vector or run.bytes_for(vector) > run.alignment):
        vector //= 2
    return vector
