"""Sorts the output's axes into sequences, heads, queries and columns, by what each one indexes."""

from dataclasses import dataclass

from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.places import BATCH, COLUMN, HEAD, KEY, QUERY
from tirsched.schedules.analysis.split_axes import SplitAxes
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes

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


def roles_of(axes: SplitAxes, product: Expr, of_keys: list[Expr], masks: list[Expr]) -> Roles:
    """`of_keys` holds the factors of the keys and the values.

    Any choice gives the right result. This one gives the kernel that `tir_kernels` would get.
    """
    extents = axes.extents
    scored = ex.used(product, extents)
    shared = ex.used(of_keys, scored)
    own = [axis for axis in scored if axis not in set(shared)]
    masked = set(ex.used([mask for mask in masks if ex.used(mask, [KEY])], own))

    def likeness_to_queries(axis: Var) -> tuple[bool, bool, bool, int]:
        size = ex.static(extents[axis])
        return size is None, axis in masked, axis not in axes.parts, size or 0

    best = max(own, key=likeness_to_queries, default=None)
    is_group = best is None or likeness_to_queries(best) <= (
        False,
        False,
        False,
        _LARGEST_GROUP,
    )
    queries = [] if is_group else [best]
    static = {axis for axis in scored if ex.static(extents[axis]) is not None}
    first = ex.used(axes.index[0], shared)[:1] if len(axes.index) > 2 else []
    key_heads = [axis for axis in shared if axis in static - {*first}]
    group = [axis for axis in own if axis in static - {*queries}]
    batch = [axis for axis in scored if axis not in {*key_heads, *group, *queries}]
    columns = [axis for axis in extents if axis not in set(scored)]
    lists = batch, key_heads, key_heads + group, queries, columns
    return Roles(*(Axes({axis: extents[axis] for axis in some}) for some in lists))
