"""One element of a function's output as one expression, with a variable for each reduction."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var

from tirsched.schedules.analysis.attention.algebra import constant, unrounded
from tirsched.schedules.analysis.attention.places import KEY, PRODUCT, Ranges
from tirsched.schedules.analysis.stages import FLOATS, Stage, inlined
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.declined import Declined, require

DEPTH = index_var("depth")  # along which a query and a key are multiplied
OTHER_REDUCTIONS = "it has reductions besides attention's two products and its softmax"


class Reduction(NamedTuple):
    """Along `KEY`."""

    kind: type  # tirx.Add or tirx.Max
    term: Expr
    start: float | None


class Reductions:
    """A function's stages, of which `first` sums the products, and the rest run along the keys."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = {stage.buffer: stage for stage in stages}
        self._values = inlined(list(stages))
        reducing = [stage for stage in stages if stage.reduce]
        firsts = [stage for stage in reducing if not self.read_by(stage)]
        later = [stage for stage in reducing if self.read_by(stage)]
        require(len(firsts) == 1 and later, OTHER_REDUCTIONS)
        (self.first,) = firsts
        require(parts_of(self.first)[0] is tirx.Add, OTHER_REDUCTIONS)
        for stage in later:
            is_largest = parts_of(stage)[0] is tirx.Max
            require(is_largest or has_exponential(self._values[stage.buffer]), OTHER_REDUCTIONS)
        lengths = [Axes(stage.reduce).size for stage in later]
        self.depth = Axes(self.first.reduce).size
        shorter = (n for n in lengths if ex.static(ex.simplify(lengths[-1] - n)) == 1)
        self.keys = next(shorter, lengths[-1])  # a softmax with a sink has one score more

    def read_by(self, stage: Stage) -> list[Stage]:
        """The other reductions, which `stage` reads directly or through element-wise stages."""
        read = (self.stages.get(buffer) for buffer in ex.buffers_of(self._values[stage.buffer]))
        return [other for other in read if other is not None and other is not stage]


def has_exponential(root: object) -> bool:
    return any(ex.function_name(call) in ("exp", "exp2") for call in ex.find(root, ir.Call))


def parts_of(stage: Stage) -> tuple[type, Expr]:
    """How a reduction combines its terms, and its term."""
    update = stage.value
    require(ex.dtype_of(update) in FLOATS, "a reduction is not float16, bfloat16 or float32")
    require(isinstance(update, tirx.Add | tirx.Max), OTHER_REDUCTIONS)
    others = [side for side in (update.a, update.b) if not stage.is_accumulator(side)]
    require(len(others) == 1 and stage.buffer not in set(ex.buffers_of(others)), OTHER_REDUCTIONS)
    from_zero = constant(unrounded(stage.init)) == 0
    require(from_zero or isinstance(update, tirx.Max), "a sum does not start at 0")
    return type(update), others[0]


class Expansion:
    def __init__(
        self, function: Reductions, inputs: Sequence[Buffer], axes: Mapping[Var, Expr]
    ) -> None:
        """`axes` are those in which the output's index will be given."""
        self._function = function
        self.ranges = Ranges(inputs, {**axes, KEY: function.keys, DEPTH: function.depth})
        self.product: Expr | None = None  # the term that `PRODUCT` sums along `DEPTH`
        self.reductions: dict[Var, Reduction] = {}

    def element(self, stage: Stage, index: Sequence[Expr], outer: Mapping[Var, Expr]) -> Expr:
        """`outer` has the axes of the stage that reads it, some of which the two may share."""
        values = {axis: outer.get(axis, ex.i64(0)) for axis in stage.spatial} | stage.at(
            list(index)
        )
        if not stage.reduce:
            return self._expanded(stage.value, values)
        first = stage is self._function.first
        return ex.cast(
            str(stage.buffer.dtype), (self._product if first else self._reduced)(stage, values)
        )

    def _expanded(self, value: Expr, values: Mapping[Var, Expr]) -> Expr:
        def decided(node: Expr) -> Expr:
            """A concatenation is a branch, one side of which may lie outside its tensor."""
            condition, *sides = ex.branch_parts(node) or [None]
            if not sides or ex.loads(condition):
                return node
            holds, fails = (self.ranges.proves(one) for one in (condition, ex.negated(condition)))
            return sides[0] if holds else sides[1] if fails else node

        def inline(load: ir.TensorLoad) -> Expr:
            index = [*map(self.ranges.index, load.indices)]
            if stage := self._function.stages.get(load.source):
                return self.element(stage, index, values)
            return tirx.BufferLoad(load.source, index)

        def divided(node: Expr) -> Expr:
            """A mask may find a sequence's number by division, as an index does."""
            plain = ex.dtype_of(node) == "int64" and not ex.loads(node)
            return self.ranges.index(node) if plain else node

        value = ex.rewrite(ex.substitute(value, values), (tirx.FloorDiv, tirx.FloorMod), divided)
        value = ex.rewrite(value, (ir.Call, tirx.Select), decided)
        return ex.rewrite(value, ir.TensorLoad, inline)

    def _term(self, stage: Stage, values: Mapping[Var, Expr], place: Expr) -> Expr:
        return self._expanded(parts_of(stage)[1], {**values, **Axes(stage.reduce).at(place)})

    def _product(self, stage: Stage, values: Mapping[Var, Expr]) -> Expr:
        term = self._term(stage, values, DEPTH)
        if self.product is not None and not ex.same(term, self.product):
            raise Declined("a weight depends on the scores of other queries or keys")
        self.product = term
        return PRODUCT

    def _reduced(self, stage: Stage, values: Mapping[Var, Expr]) -> Expr:
        along_keys = not ex.used(list(values.values()), [KEY])
        require(along_keys, "its softmax runs along another axis than the product with the values")
        keys = self._function.keys
        extra = ex.static(ex.simplify(Axes(stage.reduce).size - keys))
        require(extra in (0, 1), "its softmax and its product with the values differ in length")
        found = Reduction(
            parts_of(stage)[0], self._term(stage, values, KEY), constant(unrounded(stage.init))
        )
        equal = (
            variable
            for variable, (kind, term, start) in self.reductions.items()
            if (kind, start) == (found.kind, found.start) and ex.same(term, found.term)
        )
        variable = next(equal, Var(stage.buffer.name, "float32"))
        self.reductions[variable] = found
        if not extra:
            return variable
        # A sink may be written as one more score, whose weight is then cut off.
        return found.kind(variable, ex.cast("float32", self._term(stage, values, keys)))
