"""Several loops of a function, seen as one index."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from tvm.tirx import Expr, Var

from tirsched.schedules.core.expr import i64, simplify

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
