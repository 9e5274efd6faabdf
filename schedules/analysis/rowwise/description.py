"""The description of a function that treats each of its rows alone."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.folds import Fold
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.expr import dtype_of, moving_index, used
from tirsched.tir_kernels._options import HALF_DTYPES

VECTOR = 8  # the most columns that a thread loads and stores together


class Write(NamedTuple):
    guard: Expr
    target: ir.TensorLoad
    value: Expr


class Read(NamedTuple):
    """`value` stands for `source`, which may be loaded wherever `guard` holds."""

    value: Var
    source: ir.TensorLoad
    guard: Expr


@dataclass(frozen=True, eq=False)
class RowFunction:
    """Each of `reads`, `folds` and `writes` may use the variables of those before it."""

    func: tirx.PrimFunc
    rows: dict[Var, Expr]  # extents, the outermost first
    column: Var
    width: Expr
    folds: list[Fold]
    writes: list[Write]
    reads: tuple[Read, ...] = ()
    vector: int = VECTOR  # with 1, any access and any type will do

    @property
    def strided_reads(self) -> list[Read]:
        """Those that take neighbouring columns from different rows of their tensor."""
        return [r for r in self.reads if used(moving_index(r.source)[:-1], [self.column])]

    def for_gpu(self) -> "RowFunction":
        rounded = all(dtype_of(write.value) in HALF_DTYPES for write in self.writes)
        return replace(
            self,
            folds=[fold._replace(term=accurate(fold.term, rounded)) for fold in self.folds],
            writes=[Write(*map(accurate, write)) for write in self.writes],
            reads=tuple(Read(*map(accurate, read)) for read in self.reads),
        )
