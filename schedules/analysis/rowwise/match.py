"""PrimFunc to `RowFunction`, from its stages or from its one nest of loops."""

import itertools
import math

import tvm
from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.analysis.folds import Fold, fold_of
from tirsched.schedules.analysis.rowwise.description import RowFunction, Write
from tirsched.schedules.analysis.rowwise.vectors import with_reads
from tirsched.schedules.analysis.stages import Stage, inlined, read_stages
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.declined import Declined, require

_TRUE = tirx.const(True, "bool")
_LEAST_WIDTH = 32  # of rows that are only reduced; one thread does as well for a shorter one


def match_rows(func: tirx.PrimFunc) -> RowFunction:
    try:
        stages = read_stages(func)
    except Declined as reason:
        return with_reads(_Nest(func, str(reason)).function)
    return with_reads(_Stages(func, stages).function)


def _split(axes: dict[Var, Expr]) -> tuple[dict[Var, Expr], Var, Expr]:
    require(0 not in map(ex.static, axes.values()), "the output is empty")
    axes = axes or {index_var("column"): ex.i64(1)}
    *rows, column = axes
    return {axis: axes[axis] for axis in rows}, column, axes[column]


def _sizes(stage: Stage) -> list[Expr]:
    return [size for size in stage.buffer.shape if ex.static(size) != 1]


def _elements(stage: Stage) -> int:
    return math.prod(ex.static(size) or 2 for size in stage.buffer.shape)


class _Stages:
    """Element-wise stages, and reductions along the output's last axis."""

    def __init__(self, func: tirx.PrimFunc, stages: list[Stage]) -> None:
        outputs = [stage for stage in stages if stage.buffer in set(func.params)]
        require(outputs, "it has no output")
        require(not any(stage.private_to for stage in stages), "a buffer is private to a block")
        last = max(reversed(outputs), key=_elements)
        axes = {axis: last.spatial[axis] for axis in last.index if isinstance(axis, Var)}
        moving = {axis: extent for axis, extent in axes.items() if ex.static(extent) != 1}
        self.rows, self.column, self.width = _split(moving or axes)
        index = [at if at in (moving or axes) else ex.i64(0) for at in last.index]
        self.values, self.reductions = inlined(stages), {s.buffer: s for s in stages if s.reduce}
        self.folds: list[tuple[ir.TensorLoad, Fold]] = []
        self.ranges = tvm.sym.Analyzer()
        if any(ex.same(_sizes(stage), _sizes(last)) for stage in self.reductions.values()):
            index = [at if at in moving else ex.i64(0) for at in last.index]
            self._along_reductions(moving)
        elif size := self._group():  # each group of columns is a row of its own
            self.rows[group := index_var("group")] = ex.simplify(self.width // size)
            self.ranges.bind(self.column, ir.Range.from_min_extent(ex.i64(0), ex.i64(size)))
            index, self.width = (
                ex.substitute(index, {self.column: group * size + self.column}),
                ex.i64(size),
            )
        elif (heads := self._heads(outputs)) is not None:  # a row spans them all
            size, count = self.width, self.rows.pop(heads)
            index = ex.substitute(
                index, {heads: self.column // size, self.column: self.column % size}
            )
            self.width = ex.simplify(count * size)
        writes = []
        for stage in outputs:
            own = index if ex.same(stage.buffer.shape, last.buffer.shape) else self._of_rows(stage)
            places = dict.fromkeys(stage.spatial, ex.i64(0)) | stage.at(own)
            value = ex.substitute(self.values[stage.buffer], places)
            value = self._resolved(tirx.BufferLoad(stage.buffer, own) if stage.reduce else value)
            writes.append(Write(_TRUE, tirx.BufferLoad(stage.buffer, own), value))
        folds = [fold for _, fold in self.folds]
        self.function = RowFunction(func, self.rows, self.column, self.width, folds, writes)

    def _along_reductions(self, rows: dict[Var, Expr]) -> None:
        """Each row has a single output. A product or a window reads an element for several."""
        self.rows, self.column = rows, index_var("column")
        for stage in self.reductions.values():
            self.width = math.prod(stage.reduce.values())
            own = [axis for axis, size in stage.spatial.items() if ex.static(size) != 1]
            along = (x for x in ex.loads(self.values[stage.buffer]) if ex.used(x, stage.reduce))
            alone = all(
                ex.used(load.indices[:-1], own) == own and not ex.used(load.indices[-1], own)
                for load in along
            )
            require(alone, "a reduction is not along each row")
            require((ex.static(self.width) or _LEAST_WIDTH) >= _LEAST_WIDTH, "its rows are short")

    def _group(self) -> int:
        """The columns that each reduction spans, if those are a whole part of a row."""
        sizes = {ex.static(math.prod(stage.reduce.values())) for stage in self.reductions.values()}
        size, width = (sizes.pop() if len(sizes) == 1 else None), ex.static(self.width)
        return size if size and width and size < width and width % size == 0 else 0

    def _heads(self, outputs: list[Stage]) -> Var | None:
        """The axis of rows that each reduction spans, if its result is then cut into heads."""
        sizes = {ex.static(math.prod(stage.reduce.values())) for stage in self.reductions.values()}
        size, width = (sizes.pop() if len(sizes) == 1 else None), ex.static(self.width)
        if not size or not width or size <= width:
            return None
        loads = [
            x for x in ex.loads(self.values[outputs[-1].buffer]) if x.source in self.reductions
        ]
        fitting = (axis for axis, count in self.rows.items() if ex.static(count * width) == size)
        return next((axis for axis in fitting if not ex.used(loads, [axis])), None)

    def _of_rows(self, stage: Stage) -> list[Expr]:
        """The index of an output with one value for each row, such as a scale."""
        sizes = _sizes(stage)
        in_order = len(sizes) == len(self.rows) and all(
            map(ex.are_equal, sizes, self.rows.values())
        )
        require(in_order and self.reductions, "its outputs differ in shape")
        rows = iter(self.rows)
        return [ex.i64(0) if ex.static(size) == 1 else next(rows) for size in stage.buffer.shape]

    def _resolved(self, value: Expr) -> Expr:
        folded = {load: self._folded(load) for load in ex.loads(value)}
        return ex.replace(value, ir.TensorLoad, folded)

    def _folded(self, load: ir.TensorLoad) -> Expr:
        stage = self.reductions.get(load.source)
        if stage is None:
            return load
        index = [self.ranges.simplify(ex.widened(at)) for at in load.indices]
        for at, size in zip(index, stage.buffer.shape, strict=True):
            own = ex.static(at) == 0 or (at in self.rows and ex.are_equal(self.rows[at], size))
            require(own, "a reduction is not along each row")
        load = tirx.BufferLoad(stage.buffer, index)
        fold = next((fold for known, fold in self.folds if ex.same(known, load)), None)
        if fold is None:
            fold = self._fold(stage, index)
            self.folds.append((load, fold))
        return ex.cast(ex.dtype_of(load), fold.result)

    def _fold(self, stage: Stage, index: list[Expr]) -> Fold:
        extents, update = [*stage.reduce.values()], self.values[stage.buffer]
        require(
            len(extents) == 1 and ex.are_equal(extents[0], self.width),
            "a reduction is not along each row",
        )
        fold = fold_of(stage, update)
        axes = dict.fromkeys(stage.spatial, ex.i64(0)) | dict.fromkeys(stage.reduce, self.column)
        return fold._replace(term=self._resolved(ex.substitute(fold.term, axes | stage.at(index))))


class _Nest:
    """Data-parallel blocks whose stores have conditions, as in TVM's rotary embedding."""

    def __init__(self, func: tirx.PrimFunc, reason: str) -> None:
        self.reason, self.writes = reason, list[Write]()
        require(isinstance(func.body, s_tir.SBlockRealize), reason)
        root = func.body.block
        require(not root.alloc_buffers and not root.match_buffers, reason)
        body, self.axes, values = root.body, dict[Var, Expr](), dict[Var, Expr]()
        while isinstance(body, tirx.For):
            plain = body.kind == tirx.ForKind.SERIAL and body.step is None
            bounded = not ex.used(body.extent, values) and not ex.loads(body.extent)
            require(plain and bounded and ex.static(body.min) == 0, reason)
            axis = index_var(body.loop_var.name)
            self.axes[axis] = ex.i64(body.extent)
            values[body.loop_var], body = ex.cast(ex.dtype_of(body.loop_var), axis), body.body
        self._visit(body, _TRUE, values, {}, in_block=False)
        require(self.writes, reason)
        self._require_one_writer()
        self.function = RowFunction(func, *_split(self.axes), [], self.writes)

    def _require_one_writer(self) -> None:
        """Threads have no order. Where an address is read from a tensor, its owner sees to that."""
        indices = [[ex.simplify(ex.widened(at)) for at in w.target.indices] for w in self.writes]
        for index, (axis, extent) in itertools.product(indices, self.axes.items()):
            follows = any(not ex.used(ex.simplify(at - axis), self.axes) for at in index)
            apart = follows or ex.static(extent) == 1 or ex.used(ex.loads(index), [axis])
            require(apart, "several turns of a loop may write one element")
        stores = zip((write.target.source for write in self.writes), indices, strict=True)
        for (one, here), (other, there) in itertools.combinations(stores, 2):
            if one.same_as(other) and not ex.same(here, there):
                constants = zip(map(ex.static, here), map(ex.static, there), strict=True)
                distinct = any(None not in pair and pair[0] != pair[1] for pair in constants)
                require(distinct, "two stores may write one element")

    def _visit(
        self,
        stmt: Stmt,
        guard: Expr,
        values: dict[Var, Expr],
        scalars: dict[Buffer, Expr],
        in_block: bool,
    ) -> None:
        def known(expr: Expr) -> Expr:
            bound = ex.substitute(expr, values)
            return ex.rewrite(bound, ir.TensorLoad, lambda load: scalars.get(load.source, load))

        values, scalars, own = dict(values), dict(scalars), set()
        for item in getattr(stmt, "seq", [stmt]):
            if isinstance(item, tirx.IfThenElse):
                taken = known(item.condition)
                for side, holds in ((item.then_case, taken), (item.else_case, tirx.Not(taken))):
                    if side is not None:
                        self._visit(side, tirx.all(guard, holds), values, scalars, in_block)
            elif isinstance(item, s_tir.SBlockRealize):
                bound = self._iterators(item, [*map(known, item.iter_values)])
                self._visit(item.block.body, guard, values | bound, scalars, in_block=True)
            elif isinstance(item, tirx.Bind):
                values[item.var] = known(item.value)
            elif isinstance(item, tirx.AllocBuffer) and [*map(ex.static, item.buffer.shape)] == [1]:
                own.add(item.buffer)
            elif isinstance(item, tirx.BufferStore) and item.buffer in own:
                scalars[item.buffer] = known(item.value)
            else:
                require(in_block and isinstance(item, tirx.BufferStore), self.reason)
                target = tirx.BufferLoad(item.buffer, [*map(known, item.indices)])
                self.writes.append(Write(guard, target, known(item.value)))

    def _iterators(self, realize: s_tir.SBlockRealize, bindings: list[Expr]) -> dict[Var, Expr]:
        """Only a block that is data-parallel along every loop may run its turns at once."""
        block, loops = realize.block, [ex.simplify(ex.widened(binding)) for binding in bindings]
        parallel = all(iterator.iter_type == tirx.IterVar.DataPar for iterator in block.iter_vars)
        plain = not (block.init or block.alloc_buffers or block.match_buffers)
        every = {axis for axis, extent in self.axes.items() if ex.static(extent) != 1} <= set(loops)
        require(parallel and plain and every and ex.static(realize.predicate) == 1, self.reason)
        pairs = zip(block.iter_vars, bindings, strict=True)
        return {one.var: ex.cast(ex.dtype_of(one.var), binding) for one, binding in pairs}
