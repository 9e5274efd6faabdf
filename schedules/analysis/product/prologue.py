"""The reductions that a product's single row of activations passes through first."""

from tvm import ir
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.folds import Fold, fold_of
from tirsched.schedules.analysis.stages import Stage
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.declined import require


class Prologue:
    """Its stages each reduce to one number, before a sum that has several."""

    def __init__(self, stages: list[Stage]) -> None:
        reductions = [stage for stage in stages if stage.reduce]
        single = [all(ex.static(e) == 1 for e in one.spatial.values()) for one in reductions]
        self.stages = reductions[: single.index(False)] if False in single else []
        self._folds: dict[Buffer, Fold] = {}

    def resolved(self, values: dict[Buffer, Expr]) -> dict[Buffer, Expr]:
        """The stages' inlined values, with a variable for each of those numbers."""
        for stage in self.stages:
            fold = fold_of(stage, values[stage.buffer])
            self._folds[stage.buffer] = fold._replace(term=self._with_variables(fold.term))
        return {b: self._with_variables(v) for b, v in values.items()} if self.stages else values

    def _with_variables(self, value: Expr) -> Expr:
        def variable(load: ir.TensorLoad) -> Expr:
            fold = self._folds.get(load.source)
            return load if fold is None else ex.cast(ex.dtype_of(load), fold.result)

        return ex.rewrite(value, ir.TensorLoad, variable)

    def along(self, depth: Axes) -> list[Fold]:
        """With their terms in the product's own axis."""
        folds = []
        for stage in self.stages:
            alike = ex.same([*stage.reduce.values()], [*depth.extents.values()])
            require(alike and not stage.private_to, "it is not one sum over one axis")
            axes = dict.fromkeys(stage.spatial, ex.i64(0))
            axes |= dict(zip(stage.reduce, depth.extents, strict=True))
            fold = self._folds[stage.buffer]
            folds.append(fold._replace(term=ex.substitute(fold.term, axes)))
        return folds
