"""Sorts the output's axes into sequences, heads, queries and columns, by what each one indexes."""

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.analysis.attention.places import BATCH, COLUMN, HEAD, KEY, QUERY
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import index_var

_LARGEST_GROUP = 16  # of heads over one key head, where they might also be taken for queries


@dataclass(frozen=True, eq=False)
class Roles:
    batch: Axes
    key_heads: Axes
    heads: Axes  # the key heads, and then the heads that share one
    queries: Axes
    columns: Axes

    @property
    def of_queries(self) -> dict[Var, Expr]:
        """Each axis, in the variables of `places`."""
        return (
            self.batch.at(BATCH)
            | self.heads.at(HEAD)
            | self.queries.at(QUERY)
            | self.columns.at(COLUMN)
        )

    @property
    def of_keys(self) -> dict[Var, Expr]:
        return self.batch.at(BATCH) | self.key_heads.at(HEAD) | self.columns.at(COLUMN)


class SplitAxes:
    """An output's axes. One may hold two things, as a head and its columns, or grouped heads."""

    def __init__(self, output: Buffer) -> None:
        self.output, self._parts = output, set[Var]()
        sizes = {index_var(f"axis{at}"): ex.i64(size) for at, size in enumerate(output.shape)}
        self.extents = {axis: size for axis, size in sizes.items() if ex.static(size) != 1}
        self.index = [axis if axis in self.extents else ex.i64(0) for axis in sizes]

    def split_for(self, term: Expr) -> bool:
        """Splits an axis that an index in `term` divides. Returns whether there was one."""
        divisions = ex.find(
            [load.indices for load in ex.loads(term)], (tirx.FloorDiv, tirx.FloorMod)
        )
        for node in sorted(divisions, key=lambda node: ex.static(node.b) or 0):
            axis, inner = node.a, node.b
            if axis not in self.extents or ex.used(inner, self.extents) or ex.loads(inner):
                continue
            outer = ex.simplify(self.extents[axis] // inner)
            if ex.static(ex.simplify(self.extents[axis] - outer * inner)) != 0:
                continue
            parts = {index_var(f"{axis.name}_{n}"): size for n, size in enumerate((outer, inner))}
            whole = next(iter(parts)) * inner + next(reversed(parts))
            self.index = [ex.substitute(at, {axis: whole}) for at in self.index]
            pairs = (
                parts.items() if a.same_as(axis) else [(a, n)] for a, n in self.extents.items()
            )
            self.extents = {a: size for some in pairs for a, size in some}
            self._parts.update(parts)
            return True
        return False

    def roles(self, product: Expr, of_keys: list[Expr], masks: list[Expr]) -> Roles:
        """`of_keys` holds the factors of the keys and the values.

        Any choice gives the right result. This one gives the kernel that `tir_kernels` would get.
        """
        scored = ex.used(product, self.extents)
        shared = ex.used(of_keys, scored)
        own = [axis for axis in scored if axis not in set(shared)]
        masked = set(ex.used([mask for mask in masks if ex.used(mask, [KEY])], own))

        def likeness_to_queries(axis: Var) -> tuple[bool, bool, bool, int]:
            size = ex.static(self.extents[axis])
            return size is None, axis in masked, axis not in self._parts, size or 0

        best = max(own, key=likeness_to_queries, default=None)
        is_group = best is None or likeness_to_queries(best) <= (
            False,
            False,
            False,
            _LARGEST_GROUP,
        )
        queries = [] if is_group else [best]
        static = {axis for axis in scored if ex.static(self.extents[axis]) is not None}
        first = ex.used(self.index[0], shared)[:1] if len(self.index) > 2 else []
        key_heads = [axis for axis in shared if axis in static - {*first}]
        group = [axis for axis in own if axis in static - {*queries}]
        batch = [axis for axis in scored if axis not in {*key_heads, *group, *queries}]
        columns = [axis for axis in self.extents if axis not in set(scored)]
        lists = batch, key_heads, key_heads + group, queries, columns
        return Roles(*(Axes({axis: self.extents[axis] for axis in axes}) for axes in lists))
