"""Recognises a grouped product whose CTAs find their tiles among the experts' runs of rows.

What a tile computes is read from its blocks. Which tiles are computed shows when the function
runs, with a tile that only leaves a mark.
"""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.evaluate import evaluate
from tirsched.schedules.core.probe import on_cpu
from tirsched.tir_kernels._indexing import at
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._loops import assign, each, when
from tirsched.tir_kernels._products import weights as stored

_FOREIGN = "it has a grouped product's tensors, but {} not that product's"
_MARK = 1000  # and the expert's number; two marks sum to more than any one


def arguments_of(func: tirx.PrimFunc) -> dict[str, Any] | None:
    """Those of `EXPERT_RUNS`, if it has that kernel's tensors."""
    if [len(getattr(one, "shape", ())) for one in func.params] not in (
        [2, 3, 1, 2],
        [2, 3, 3, 1, 2],
    ):
        return None
    x, w, *scales, starts, out = func.params
    (experts, n, words), k = map(ex.static, w.shape), ex.static(x.shape[1])
    if not (experts and k and ex.same(x.shape[0], out.shape[0])):
        return None
    given = {"experts": experts, "n": n, "k": k, "dtype": str(x.dtype), "index": str(starts.dtype)}
    have, want = (
        [out.dtype, w.dtype, out.shape[1], starts.shape[0]],
        [x.dtype, x.dtype, n, experts + 1],
    )
    for one in scales:
        require(words == k / 8 and w.dtype == "uint32", "its weights are neither 16-bit nor q4")
        given |= {"weights": "q4", "group": k // (ex.static(one.shape[2]) or 1)}
        have[1] = one.dtype
    return given if all(a == b for a, b in zip(have, want, strict=True)) else None


class _Tile(NamedTuple):
    block: s_tir.SBlock
    rows: int
    columns: int
    expert: Expr
    first_row: Expr
    first_column: Expr
    end: Expr  # of the expert's rows


class _Leaf(NamedTuple):
    realize: s_tir.SBlockRealize
    loops: list[tirx.For]

    @property
    def axes(self) -> list[Var]:
        return [one.var for one in self.realize.block.iter_vars]

    @property
    def extents(self) -> list[Any]:
        return [ex.static(one.dom.extent) for one in self.realize.block.iter_vars]

    def visits_each_point_once(self) -> bool:
        sizes = {loop.loop_var: ex.static(loop.extent) or 0 for loop in self.loops}
        seen: list[Var] = []
        for binding, extent in zip(self.realize.iter_values, self.extents, strict=True):
            seen += (own := ex.used(binding, sizes))
            grid = np.indices([sizes[one] for one in own]).reshape(len(own), -1)
            values = evaluate(binding, dict(zip(own, grid, strict=True)))
            if values is None or sorted(values) != [*range(extent)]:
                return False
        plain = ex.static(self.realize.predicate) and not any(ex.static(o.min) for o in self.loops)
        whole = len({*seen}) == len(seen) and prod(sizes.values()) == prod(self.extents)
        return bool(plain and whole)


def _leaves(body: Stmt, loops: list[tirx.For]) -> Iterator[_Leaf]:
    if isinstance(body, tirx.For):
        yield from _leaves(body.body, [*loops, body])
    elif isinstance(body, tirx.SeqStmt):
        yield from (leaf for one in body.seq for leaf in _leaves(one, loops))
    else:
        require(isinstance(body, s_tir.SBlockRealize), _FOREIGN.format("its tile is"))
        yield _Leaf(body, loops)


def verify(func: tirx.PrimFunc, given: dict[str, Any]) -> None:
    """Raises `Declined`."""
    try:
        tile = _tile_of(func, given)
    except (ValueError, AttributeError, IndexError):  # a part is missing, or is of another kind
        raise Declined(_FOREIGN.format("its tile is")) from None
    _verify_scheduler(func, tile, given)


def _tile_of(func: tirx.PrimFunc, given: dict[str, Any]) -> _Tile:
    x, w, *scales, _, out = func.params
    (block,) = (one for one in ex.find(func.body, s_tir.SBlock) if _has_shared(one))
    start, of_x, of_w, update, finish = leaves = [*_leaves(block.body, [])]
    bodies = [leaf.realize.block.body for leaf in leaves]
    sums, x_tile, w_tile = (body.buffer for body in bodies[:3])
    (rows, columns), zero = start.extents, tirx.const(0, given["dtype"])

    def corner(body: Stmt, source: Buffer, axis: int, within: Var) -> Expr:
        load = next((one for one in ex.loads(body) if one.source.same_as(source)), None)
        return ex.simplify(getattr(load, "indices", ())[axis] - within)

    row, column = corner(bodies[1], x, 0, of_x.axes[0]), corner(bodies[2], w, 1, of_w.axes[0])
    expert = corner(bodies[2], w, 0, ex.i32(0))
    end = ex.branch_parts(bodies[1].value)[0].b
    own = [axis for leaf in leaves for axis in (*leaf.axes, *(one.loop_var for one in leaf.loops))]

    def weight(i: Expr, k: Expr) -> Expr:
        if not scales:
            return w[expert, column + i, k]
        words, steps = (partial(_element, one) for one in (w, *scales))
        return stored.value(
            "q4", words, steps, given["dtype"], given["group"], expert, column + i, k
        )

    def loaded(tile: Buffer, exists: Expr, value: Expr, axes: list[Var]) -> Stmt:
        return assign(tile[tuple(axes)], tirx.if_then_else(exists, value, zero))

    (i, j, k), (xi, xk), (wi, wk), (si, sj) = update.axes, of_x.axes, of_w.axes, finish.axes
    inside = tirx.all(row + si < end, column + sj < given["n"])
    wanted = [
        assign(sums[tuple(start.axes)], tirx.const(0, str(sums.dtype))),
        loaded(x_tile, row + xi < end, x[row + xi, xk], of_x.axes),
        loaded(w_tile, column + wi < given["n"], weight(wi, wk), of_w.axes),
        assign(sums[i, j], sums[i, j] + (x_tile[i, k] * w_tile[j, k]).astype(str(sums.dtype))),
        when(inside, assign(out[row + si, column + sj], sums[si, sj].astype(given["dtype"]))),
    ]
    depth = given["k"]
    extents = [[rows, depth], [columns, depth], [rows, columns, depth], [rows, columns]]
    require(
        all(map(ex.same, map(_plain, bodies), map(_plain, wanted)))
        and [leaf.extents for leaf in leaves[1:]] == extents
        and not any(leaf.realize.block.init for leaf in leaves)
        and all(leaf.visits_each_point_once() for leaf in (start, update, finish))
        and not ex.used([expert, row, column, end], own),
        _FOREIGN.format("its tile is"),
    )
    return _Tile(block, rows, columns, expert, row, column, end)


def _element(tensor: Buffer, *index: Expr) -> Expr:
    return tensor[index]


def _has_shared(block: s_tir.SBlock) -> bool:
    return any(one.scope().startswith("shared") for one in block.alloc_buffers)


def _plain(body: Stmt) -> Stmt:
    """Without the casts between integers, which differ with the type of the offsets."""

    def index(node: Expr) -> Expr:
        return ex.simplify(ex.widened(node))

    def load(node: Any) -> Any:
        return tirx.BufferLoad(node.source, [*map(index, node.indices)])

    def store(node: tirx.BufferStore) -> Stmt:
        return tirx.BufferStore(node.buffer, node.value, [*map(index, node.indices)])

    body = ex.rewrite(ex.rewrite(body, ir.TensorLoad, load), tirx.BufferStore, store)
    return ex.rewrite(body, tirx.LT, lambda less: index(less.a) < index(less.b))


def _verify_scheduler(func: tirx.PrimFunc, tile: _Tile, given: dict[str, Any]) -> None:
    experts, across = given["experts"], ceil_div(given["n"], tile.columns)
    starts, rows = func.params[-2], func.params[0].shape[0]
    marks = tirx.decl_buffer([rows, across], "int32", "marks", layout=None)

    def mark(i: Expr) -> Stmt:
        row, column = tile.first_row + i, tile.first_column
        place = at(marks, ex.i64(row) % ex.i64(rows), ex.i64(column) // tile.columns % across)
        fits = tirx.all(
            row >= 0, row < rows, column >= 0, column < given["n"], column % tile.columns < 1
        )
        return when(
            row < tile.end,
            assign(place, place + tirx.Select(fits, _MARK + ex.i32(tile.expert), -1)),
        )

    def bare(block: s_tir.SBlock) -> s_tir.SBlock:
        """Without its lists of what it reads and writes, which name the tensors."""
        body, buffers = block.body, block.alloc_buffers
        if _has_shared(block):
            body, buffers = each("i", tile.rows, mark), []
        return s_tir.SBlock(block.iter_vars, [], [], block.name_hint, body, block.init, buffers)

    body = ex.rewrite(func.body, s_tir.SBlock, bare)
    touched = [*ex.buffers_of(body), *(one.buffer for one in ex.find(body, tirx.BufferStore))]
    require({*touched} & {*func.params} <= {starts}, _FOREIGN.format("its tile is"))
    run, random = on_cpu([starts, marks], body), np.random.default_rng(0)
    # Most experts unused, a few rows each, and more tiles than any grid has CTAs.
    for total in (3, 5 * experts, 20_000 * tile.rows // across):
        count = ex.static(rows) or total
        chosen = np.sort(random.choice(experts, count, p=random.dirichlet([0.5] * experts)))
        offsets = np.searchsorted(chosen, range(experts + 1))
        after, got = run(offsets, np.zeros((count, across)))
        right = (got == _MARK + chosen[:, None]).all() and np.array_equal(after, offsets)
        require(right, _FOREIGN.format("its tiles' places are"))
