"""The variables in which attention's expressions are written, and how a kernel works those out."""

from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.division import divided_exactly
from tirsched.tir_kernels._attention.keys import Sequence
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._options import MAX_SIZE

BATCH, HEAD, QUERY, KEY, COLUMN = map(index_var, ("b", "h", "i", "j", "d"))
QUERIES, KEYS = index_var("queries"), index_var("keys")  # of a sequence, where lengths differ
PRODUCT = Var("product", "float32")  # of a query and a key
MEAN = Var("mean", "float32")  # of the values, by their weights; 0 if a row sees no key
SEES_A_KEY = Var("sees_a_key", "bool")
_OVERHANG = 256  # a tile may reach this far past the last key or column
_MOST_INDEX_NODES = 1000  # each reshape that is not undone multiplies them
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def of_sequence(sequence: Sequence) -> dict[Var, Expr]:
    values = {BATCH: sequence.b, QUERIES: sequence.queries, KEYS: sequence.keys}
    return {variable: ex.i64(value) for variable, value in values.items()}


def placed(expr: Expr, sequence: Sequence, query: Expr, head: Expr) -> Expr:
    """For one row. The key, and whatever else varies along the row, stays a variable."""
    return ex.substitute(expr, of_sequence(sequence) | {QUERY: ex.i64(query), HEAD: ex.i64(head)})


class Ranges:
    """What is known of some variables. Each counts from 0 up to its extent."""

    def __init__(self, tensors: Iterable[Buffer], extents: Mapping[Var, Expr | int]) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self._extents = {variable: ex.i64(extent) for variable, extent in extents.items()}
        for size in dict.fromkeys(ex.find([tensor.shape for tensor in tensors], Var)):
            self.bind(size, MAX_SIZE + 1)  # which the host checks
        for variable, extent in extents.items():
            self.bind(variable, extent)

    @staticmethod
    def in_kernel(operands: Operands, tensors: Iterable[Buffer]) -> "Ranges":
        keys = (ex.static(operands.capacity) or MAX_SIZE) + _OVERHANG
        extents = {BATCH: operands.batch, HEAD: operands.heads, QUERY: operands.q_len, KEY: keys}
        extents |= {COLUMN: operands.v_dim + _OVERHANG, QUERIES: MAX_SIZE + 1, KEYS: MAX_SIZE + 1}
        return Ranges(tensors, extents)

    def bind(self, variable: Var, extent: Expr | int) -> None:
        start, size = (ex.cast(ex.dtype_of(variable), value) for value in (0, extent))
        self.analyzer.bind(variable, ir.Range.from_min_extent(start, size))

    def index(self, value: Expr) -> Expr:
        def divided(node: Expr) -> Expr:
            return ex.widened(self.analyzer.simplify(divided_exactly(node, self._extents)))

        require(len(ex.find(value, Expr)) <= _MOST_INDEX_NODES, "an index is too involved")
        divisions = tirx.FloorDiv, tirx.FloorMod
        return self.analyzer.simplify(ex.rewrite(ex.widened(value), divisions, divided))

    def proves(self, condition: Expr) -> bool:
        return bool(self.analyzer.can_prove(condition, tvm.sym.ProofStrength.SYMBOLIC_BOUND))

    def tidy(self, root: Any) -> Any:
        """With every load's indices simplified."""
        return ex.rewrite(
            root,
            ir.TensorLoad,
            lambda load: tirx.BufferLoad(load.source, [*map(self.index, load.indices)]),
        )

    def doubts(self, load: ir.TensorLoad) -> list[Expr]:
        """What must hold for `load` to lie within its tensor, and is not known to."""
        pairs = zip(map(ex.i64, load.indices), map(ex.i64, load.source.shape), strict=True)
        limits = (c for at, size in pairs for c in (at >= 0, at < size) if not self.proves(c))
        return [c for c in limits if not (isinstance(c, tirx.LT) and self._by_parts(c.a, c.b))]

    def _by_parts(self, at: Expr, size: Expr) -> bool:
        """Whether `at` lies within a size such as batch times heads, which TVM cannot tell."""
        count = ex.static(size.b) if isinstance(size, tirx.Mul) else None
        return bool(count and count > 0) and self.proves(self.index(at // count) < size.a)

    def for_gpu(self, expr: Expr, rounded: bool = False) -> Expr:
        """Safe at any place in a tile, with accurate functions, and in int32 where that is enough.

        A load outside its tensor gives 0. Only a hidden score, or a user's own fault, has one.
        """

        def guarded(load: ir.TensorLoad) -> Expr:
            doubts, zero = self.doubts(load), ex.cast(ex.dtype_of(load), 0)
            return tirx.if_then_else(ex.all_of(doubts), load, zero) if doubts else load

        kinds = (*_ARITHMETIC, *COMPARISONS, tirx.Select, tirx.Cast)
        narrow = ex.rewrite(ex.rewrite(expr, ir.TensorLoad, guarded), kinds, self._narrowed)
        return accurate(narrow, rounded)

    def _narrowed(self, node: Expr) -> Expr:
        """An int64 that needs only 32 bits becomes a cast, which its user may then see through."""
        wide = ex.dtype_of(node) == "int64"
        if isinstance(node, tirx.Cast):
            value = None if wide else self._in_int32(node.value)
            return node if value is None else ex.cast(ex.dtype_of(node), value)
        operands = ex.branch_parts(node) or [node.a, node.b]
        narrow = [self._in_int32(operand) for operand in operands[-2:]]
        if any(one is None for one in narrow) or (wide and not self._fits(node)):
            return node
        result = type(node)(*operands[:-2], *narrow)
        return ex.i64(result) if wide else result

    def _in_int32(self, value: Expr) -> Expr | None:
        if ex.dtype_of(value) != "int64":
            return None
        if isinstance(value, tirx.Cast) and ex.dtype_of(value.value) == "int32":
            return value.value
        return ex.i32(value) if isinstance(value, Var | tirx.IntImm) and self._fits(value) else None

    def _fits(self, value: Expr) -> bool:
        bound = self.analyzer.const_int_bound(value)
        return bool(bound.min_value >= -(2**31) and bound.max_value < 2**31)
