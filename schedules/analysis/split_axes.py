"""Axes that hold two things, as a head and its columns, or a group and its channels."""

from collections.abc import Sequence

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.blocks import index_var


class SplitAxes:
    """`index` gives each axis of `shape` in the present `extents`. Axes of size 1 are left out."""

    def __init__(self, shape: Sequence[Expr]) -> None:
        self.parts = set[Var]()  # the axes that come from a split
        sizes = {index_var(f"axis{at}"): ex.i64(size) for at, size in enumerate(shape)}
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
            self.parts.update(parts)
            return True
        return False
