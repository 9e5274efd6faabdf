"""The description of a matched product."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TypeAlias

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules._expr import all_of, i64, loads, simplify, substitute
from tirsched.schedules._math import accurate

Index: TypeAlias = Expr | int


@dataclass(frozen=True, eq=False)
class Axes:
    """Several loops seen as one, the outermost first."""

    extents: dict[Var, Expr]

    @property
    def size(self) -> Expr:
        return simplify(math.prod(self.extents.values(), start=i64(1)))

    def at(self, flat: Index) -> dict[Var, Expr]:
        rest, values = i64(flat), {}
        for position, (axis, extent) in reversed(list(enumerate(self.extents.items()))):
            values[axis] = rest % extent if position else rest
            rest = rest // extent
        return values


@dataclass(frozen=True, eq=False)
class Product:
    """`out[out_index] = result`, where `total` is the float32 sum over `depth` of `x * w`.

    `x` varies along `rows` and `w` along `columns`; either may vary along `batch`.
    """

    func: tirx.PrimFunc
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    x: Expr
    w: Expr
    total: Var
    result: Expr
    out: Buffer
    out_index: tuple[Expr, ...]

    @property
    def k(self) -> int:
        return int(self.depth.size)

    @property
    def inputs(self) -> list[Buffer]:
        return buffers_of([self.x, self.w, self.result])

    @property
    def gathers(self) -> bool:
        """Whether the weights' address is itself read from a tensor, as with experts."""
        return any(loads(load.indices) for load in loads(self.w))

    def for_gpu(self) -> "Product":
        x, w, result = map(accurate, (self.x, self.w, self.result))
        return dataclasses.replace(self, x=x, w=w, result=result)

    def given(self, condition: Expr | bool) -> Expr:
        """`condition`, and that there is an output at all: an empty grid cannot be launched."""
        sizes = [axes.size > 0 for axes in (self.batch, self.rows, self.columns)]
        return simplify(all_of([*sizes, condition]))

    def at(self, expr: Expr, b: Index = 0, i: Index = 0, j: Index = 0, k: Index = 0) -> Expr:
        """`expr` at batch `b`, row `i`, column `j` and depth `k`."""
        values = self.batch.at(b) | self.rows.at(i) | self.columns.at(j) | self.depth.at(k)
        return substitute(expr, values)

    def finish(self, b: Index, i: Index, j: Index, total: Expr) -> Expr:
        """The output element, given its sum."""
        return substitute(self.at(self.result, b, i, j), {self.total: total})

    def out_at(self, b: Index, i: Index, j: Index) -> ir.TensorLoad:
        return self.at(tirx.BufferLoad(self.out, list(self.out_index)), b, i, j)

    def store(self, b: Index, i: Index, j: Index, total: Expr) -> Stmt:
        return tirx.BufferStore(self.out, self.finish(b, i, j, total), self.out_at(b, i, j).indices)


def buffers_of(root: object) -> list[Buffer]:
    return list(dict.fromkeys(load.source for load in loads(root)))
