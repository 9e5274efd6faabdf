"""The description of a matched product."""

import dataclasses
import math
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.analysis.folds import Fold
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.axes import Axes, Index
from tirsched.schedules.core.runs import Run, run_along

# A function's attribute, for `Product.follows_pause`. It lists the `next_weights`, with each matrix
# as its place among the parameters.
AFTER_PAUSE = "tirsched.after_pause"


@dataclass(frozen=True, eq=False)
class Rows:
    """Of a tensor whose axes before the last count as one."""

    matrix: Buffer
    first: int
    count: int

    @property
    def row_bytes(self) -> int:
        return int(self.matrix.shape[-1]) * ex.item_bytes(str(self.matrix.dtype))

    def start_of(self, row: Expr) -> ir.TensorLoad:
        axes = Axes({Var("axis", "int64"): size for size in list(self.matrix.shape)[:-1]})
        return self.matrix[(*reversed(axes.at(self.first + row).values()), 0)]


@dataclass(frozen=True, eq=False)
class Output:
    """Matrices of sums over `depth`. Given a sum `total`, `out[out_index] = result`."""

    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    total: Var
    result: Expr
    out: Buffer
    out_index: tuple[Expr, ...]

    @property
    def k(self) -> int:
        return int(self.depth.size)

    def transposed(self) -> "Output":
        """The same elements, with rows and columns named the other way round."""
        axes = self.batch, self.columns, self.rows, self.depth
        return Output(*axes, self.total, self.result, self.out, self.out_index)

    def given(self, condition: Expr | bool) -> Expr:
        """`condition`, and that there is an output at all: an empty grid cannot be launched."""
        sizes = [axes.size > 0 for axes in (self.batch, self.rows, self.columns)]
        return ex.simplify(ex.all_of([*sizes, condition]))

    def at(self, expr: Expr, b: Index = 0, i: Index = 0, j: Index = 0, k: Index = 0) -> Expr:
        """`expr` at batch `b`, row `i`, column `j` and depth `k`."""
        values = self.batch.at(b) | self.rows.at(i) | self.columns.at(j) | self.depth.at(k)
        return ex.substitute(expr, values)

    @property
    def element(self) -> ir.TensorLoad:
        return tirx.BufferLoad(self.out, list(self.out_index))

    def store(self, b: Index, i: Index, j: Index, total: Expr) -> Stmt:
        value = ex.substitute(self.at(self.result, b, i, j), {self.total: total})
        return tirx.BufferStore(self.out, value, self.at(self.element, b, i, j).indices)


@dataclass(frozen=True, eq=False)
class Product(Output):
    """`total` is the float32 sum of `x * w`.

    The activations `x` vary along `rows`, the weights `w` along `columns`, and either may vary
    along `batch`.
    """

    x: Expr
    w: Expr
    parameters: tuple[Var, ...]  # of the function
    # A second sum that `result` uses, as a gated activation does, and its weights.
    gate: tuple[Var, Expr] | None = None
    # Reductions along a single row that `x` uses, as a norm does. Each may use those before it.
    folds: tuple[Fold, ...] = ()
    # Whether memory has little to do while the previous kernel runs.
    follows_pause: bool = False
    next_weights: tuple[Rows, ...] = ()  # what the next kernel will read

    @property
    def inputs(self) -> list[Buffer]:
        return ex.buffers_of([self.x, self.w, self.result])

    @property
    def gathers(self) -> bool:
        """Whether the weights' address is itself read from a tensor, as with experts."""
        return any(ex.loads(load.indices) for load in ex.loads(self.w))

    def store_sums(self, b: Index, i: Index, j: Index, sums: list[Expr]) -> Stmt:
        """`store`, with the gate's sum second, if there is one."""
        gate = {self.gate[0]: sums[1]} if self.gate else {}
        return ex.substitute(self.store(b, i, j, sums[0]), gate)

    def for_gpu(self) -> "Product":
        x, w, result = map(accurate, (self.x, self.w, self.result))
        folds = (fold._replace(term=accurate(fold.term)) for fold in self.folds)
        return dataclasses.replace(self, x=x, w=w, result=result, folds=(*folds,))

    def readings(self) -> list["Product"]:
        """With each factor as the weights: first the one along the output's last axis."""
        other = Product(**vars(self.transposed()), x=self.w, w=self.x, parameters=self.parameters)
        both = [self] if self.gathers or self.gate else [self, other]
        return sorted(both, key=lambda one: bool(ex.used(one.out_index[-1:], one.rows.extents)))

    def weight_run(self) -> tuple[str, Run | None]:
        """The weights' layout, "nk" or "kn", and the load that brings most of their bytes."""
        runs = [
            (layout, run)
            for layout, axes in (("nk", self.depth), ("kn", self.columns))
            for load in ex.loads(self.w)
            if (run := run_along(load, axes)) is not None
        ]

        def volume(entry: tuple[str, Run]) -> tuple[int, float]:
            axes = [*self.depth.extents, *self.columns.extents]
            load = entry[1].load
            shared = (ex.static(at.b) or 1 for at in load.indices if isinstance(at, tirx.FloorDiv))
            return len(ex.used(load, axes)), entry[1].item_bytes / math.prod(shared)

        return max(runs, key=volume) if runs else ("nk", None)
