"""The plain form that the `rfactor` schedule starts from: wide loads, a float32 sum, an epilogue.

Schedule primitives cannot change an accumulator's type, so the function is rebuilt from its
description. Its axes are padded to whole tiles, and the padding is never loaded or stored.
"""

import math
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.runs import Run, run_along
from tirsched.schedules.products.gemv.problem import Lanes, Problem
from tirsched.schedules.tiles import halves, memory
from tirsched.tir_kernels._integers import round_up


@dataclass(frozen=True)
class PlainForm:
    func: tirx.PrimFunc
    load_blocks: list[str]
    plainly_read: list[Buffer]


def plain_form(product: Product, problem: Problem, config: Lanes) -> PlainForm:
    return _Builder(product, problem, config).build()


class _Point:
    """Fresh iterators: batch, row, column, round and lane of the sum, and place in a vector.

    `j` counts vectors in the "kn" layout, and `k` in the "nk" layout.
    """

    def __init__(self, lanes: int) -> None:
        self.b, self.i, self.j, self.r, self.l, self.v = map(blocks.index_var, "bijrlv")
        self.k = self.r * lanes + self.l

    def __getitem__(self, names: str) -> list[tirx.Var]:
        return [getattr(self, name) for name in names]


class _Builder:
    def __init__(self, product: Product, problem: Problem, config: Lanes) -> None:
        self.product, self.vector, self.along_k = product, problem.vector, problem.layout == "nk"
        self.sizes = {
            "b": product.batch.size,
            "i": product.rows.size,
            "j": ex.simplify(product.columns.size // (1 if self.along_k else self.vector)),
            "k": ex.simplify(product.depth.size // (self.vector if self.along_k else 1)),
            "v": ex.i64(self.vector),
        }
        # TVM shrinks a buffer to its tile only if it knows that no extent is negative.
        extents = {size for one in product.parameters for size in getattr(one, "shape", ())}
        for name, size in self.sizes.items():
            if not extents.issuperset(ex.scalars(size)):
                self.sizes[name] = tirx.max(size, 0)
        tiles = {
            "i": problem.m,
            "j": config.rows * config.repeat,
            "k": config.lanes * config.unroll,
        }
        self.padded = {
            name: ex.simplify(round_up(size, tiles.get(name, 1)))
            for name, size in self.sizes.items()
        }
        self.lanes = config.lanes
        self.padded |= {"r": self.padded["k"] // config.lanes, "l": ex.i64(config.lanes)}
        self.output_axes = "bij" if self.along_k else "bijv"
        self.total = self._buffer("total", self.output_axes, [], "float32")
        self.buffers = [self.total]
        self.nests: list[Stmt] = []
        self.load_blocks: list[str] = []

    def build(self) -> PlainForm:
        update = self._sum()
        body = blocks.scope("root", blocks.sequence([*self.nests, self._epilogue()]), self.buffers)
        func = tirx.PrimFunc(self.product.parameters, body).with_attr(
            {"s_tir": True, "global_symbol": "main"}
        )
        read = buffers_of([update, self.product.result])
        gathered = buffers_of([load.indices for load in ex.loads(self.product.w)])
        inputs = [source for source in self.product.inputs if source in {*read, *gathered}]
        return PlainForm(func, self.load_blocks, inputs)

    def _buffer(self, name: str, axes: str, inner: list[int], dtype: str) -> Buffer:
        return blocks.buffer(name, [*(self.padded[a] for a in axes), *inner], dtype, "local")

    def _axes(self, at: _Point, names: str) -> list[blocks.Axis]:
        return [(getattr(at, name), self.padded[name]) for name in names]

    def _inside(self, at: _Point, names: str) -> Expr:
        ragged = [name for name in names if not ex.same(self.padded[name], self.sizes[name])]
        return ex.all_of(getattr(at, name) < self.sizes[name] for name in ragged)

    def _place(self, expr: Expr, at: _Point, v: Expr | int) -> Expr:
        """`expr` at `at`, with any padding moved onto the last real element."""
        i, j, k = (
            getattr(at, name)
            if ex.static(self._inside(at, name))
            else tirx.min(getattr(at, name), self.sizes[name] - 1)
            for name in "ijk"
        )
        if self.along_k:
            return self.product.at(expr, at.b, i, j, k * self.vector + v)
        return self.product.at(expr, at.b, i, j * self.vector + v, k)

    def _sum(self) -> Expr:
        at = _Point(self.lanes)
        x, w = self._staged(self.product.x, at, "birl"), self._staged(self.product.w, at, "bjrl")
        term = ex.cast("float32", self._place(x, at, at.v)) * ex.cast(
            "float32", self._place(w, at, at.v)
        )
        plain = all(isinstance(side, ir.TensorLoad) for side in (self.product.x, self.product.w))
        zero_filled = plain and len(self.load_blocks) == 2
        if not zero_filled:
            term = tirx.Select(self._inside(at, "k"), term, ex.cast("float32", 0))
        index = at[self.output_axes]
        reads = [
            blocks.whole(source)
            if source.scope() == "global"
            else self._staged_region(term, source)
            for source in buffers_of(term)
        ]
        self.nests.append(
            blocks.nest(
                "sum",
                self._axes(at, self.output_axes),
                tirx.BufferStore(self.total, tirx.BufferLoad(self.total, index) + term, index),
                reads,
                [blocks.point(self.total, index)],
                reduce=self._axes(at, "rlv" if self.along_k else "rl"),
                init=tirx.BufferStore(self.total, ex.cast("float32", 0), index),
            )
        )
        return term

    @staticmethod
    def _staged_region(term: Expr, source: Buffer) -> tirx.BufferRegion:
        load = next(load for load in ex.loads(term) if load.source.same_as(source))
        return blocks.point(source, list(load.indices)[:-1])

    def _staged(self, operand: Expr, at: _Point, axes: str) -> Expr:
        """`operand`, with each load that can be a wide one reading from registers instead."""
        if ex.is_conditional(operand):
            return operand
        vector_axes = self.product.depth if self.along_k else self.product.columns

        def stage(load: ir.TensorLoad) -> Expr:
            run = run_along(load, vector_axes)
            if run is None or run.item_bytes not in (2, 4) or self.vector % run.repeat:
                return load
            if run.alignment < 4 or run.bytes_for(self.vector) % 4:
                return load
            words = self._load_block(run, axes)
            item, dtype = at.v // run.repeat, ex.dtype_of(load)
            if run.item_bytes == 4:
                return tirx.reinterpret(dtype, tirx.BufferLoad(words, [*at[axes], item]))
            return halves.unpack(dtype, tirx.BufferLoad(words, [*at[axes], item // 2]), item % 2)

        return ex.rewrite(operand, ir.TensorLoad, stage)

    def _load_block(self, run: Run, axes: str) -> Buffer:
        at, name = _Point(self.lanes), f"load{len(self.load_blocks)}"
        count = run.bytes_for(self.vector) // 4
        width = math.gcd(count, run.alignment // 4)
        words = self._buffer(f"{name}_words", axes, [count], "uint32")
        first_word = at.v * width
        registers = [tirx.BufferLoad(words, [*at[axes], first_word + w]) for w in range(width)]
        with code.recording() as body:
            for register in registers:
                code.assign(register, 0)
            with code.when(self._inside(at, "k")):
                first = self._place(run.load, at, at.v * (self.vector * width // count))
                memory.load_global(registers, first, streaming="j" in axes)
        reads = [blocks.whole(source) for source in buffers_of(run.load)]
        region = list(blocks.point(words, at[axes]).region)[:-1]
        writes = [
            tirx.BufferRegion(words, [*region, ir.Range.from_min_extent(first_word, ex.i64(width))])
        ]
        loops = [*self._axes(at, axes), (at.v, count // width)]
        self.nests.append(blocks.nest(name, loops, blocks.sequence(body), reads, writes))
        self.buffers.append(words)
        self.load_blocks.append(name)
        return words

    def _epilogue(self) -> Stmt:
        at = _Point(self.lanes)
        index = at[self.output_axes]
        column = at.j if self.along_k else at.j * self.vector + at.v
        store = self.product.store(at.b, at.i, column, tirx.BufferLoad(self.total, index))
        reads = [blocks.point(self.total, index)]
        reads += [blocks.whole(source) for source in buffers_of(self.product.result)]
        body = tirx.IfThenElse(self._inside(at, "ij"), store, None)
        writes = [blocks.whole(self.product.out)]
        return blocks.nest("out", self._axes(at, self.output_axes), body, reads, writes)
