"""Gathers and scatters.

A kernel cannot raise as PyTorch does on an index out of range. It reads NaN there, or 0 if the type
has no NaN, and writes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr

from tirsched._torch.aten import elements as el
from tirsched._torch.aten.call import Call, axis_of, converts, is_tensor, shape_of, type_of

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul"}


def _read(x: te.Tensor, at: Sequence[Any], ids: dict[int, Expr]) -> Expr:
    """`x` at `at`, but for the axes that `ids` gives."""
    inside = [tirx.all(i >= 0, i < x.shape[axis]) for axis, i in ids.items()]
    index = [el.clamped(ids[n], x.shape[n]) if n in ids else i for n, i in enumerate(at)]
    nothing = el.constant(math.nan if el.is_float(str(x.dtype)) else 0, str(x.dtype))
    return tirx.Select(tirx.all(*inside), x(*index), nothing)


def _wrapped(index: Expr, size: Expr) -> Expr:
    return tirx.Select(index < 0, index + size, index)


@converts("embedding")
def _embedding(call: Call, table: relax.Expr, ids: relax.Expr, *_: Any) -> relax.Expr:
    return call.compute(
        lambda at, table, ids: _read(table, (0, at[-1]), {0: el.i64(ids(*at[:-1]))}), table, ids
    )


@converts("index_select")
def _index_select(call: Call, x: relax.Expr, dim: int, ids: relax.Expr) -> relax.Expr:
    axis = axis_of(dim, x)

    def element(at: el.Index, x: te.Tensor, ids: te.Tensor) -> Expr:
        return _read(x, at, {axis: el.i64(el.broadcast(ids, (at[axis],)))})

    return call.compute(element, x, ids) if x.ty.ndim else x


@converts("gather")
def _gather(call: Call, x: relax.Expr, dim: int, ids: relax.Expr, _: bool) -> relax.Expr:
    def element(at: el.Index, x: te.Tensor, ids: te.Tensor) -> Expr:
        return _read(x, at or (0,), {axis: el.i64(ids(*at))})

    axis = axis_of(dim, x)
    return call.compute(element, call.reshape(x, shape_of(x) or [1]), ids)


def _is_mask(index: relax.Expr | None) -> bool:
    return index is not None and type_of(index) in ("bool", "uint8")


def _true_places(call: Call, mask: relax.Expr, count: Expr) -> relax.Expr:
    """`[rank, count]`. TVM's own `nonzero` leaves its result on the host."""
    if not mask.ty.ndim:
        raise ValueError("a mask must have at least one dimension")
    shape = shape_of(mask)
    size = math.prod(shape)
    flat = call.reshape(call.cast(call.cast(mask, "bool"), "int64"), [size])
    total = call.emit(op.tensor_to_shape(call.emit(op.sum(flat, keepdims=True))))
    call.builder.match_cast(total, relax.ShapeType([count]))
    # The true places sort first.
    keys = call.compute(lambda at, flat: at[0] + (1 - flat(*at)) * size, flat, shape=[size])

    def index(at: el.Index, places: te.Tensor) -> Expr:
        along = [places(at[1]) // math.prod(shape[n + 1 :]) % shape[n] for n in range(len(shape))]
        return sum(tirx.Select(at[0] == n, one, el.i64(0)) for n, one in enumerate(along))

    return call.compute(index, call.emit(op.sort(keys)), shape=[el.i64(len(shape)), count])


def _ids_of(call: Call, mask: relax.Expr) -> list[relax.Expr]:
    unknown = [size for size in call.results[0].shape if not call.sizes.knows(size)]
    count = call.sizes.declare(unknown[0]) if unknown else call.sizes.fresh("count")
    places = _true_places(call, mask, count)
    return [
        call.compute(lambda at, places, n=n: places(n, at[0]), places, shape=[count])
        for n in range(mask.ty.ndim)
    ]


@converts("nonzero")
def _nonzero(call: Call, x: relax.Expr) -> relax.Expr:
    places = _true_places(call, x, call.sizes.declare(call.results[0].shape[0]))
    return call.emit(op.permute_dims(places, [1, 0]))


class _Advanced:
    """NumPy's advanced indexing: the ids broadcast together, and their axes replace the indexed.

    Those stand where the indexed ones stood if these are neighbours, and otherwise first.
    """

    def __init__(self, call: Call, indices: list[relax.Expr | None]) -> None:
        listed = [one for i in indices for one in (_ids_of(call, i) if _is_mask(i) else [i])]
        self.ids = {axis: ids for axis, ids in enumerate(listed) if ids is not None}
        self.rank = max(ids.ty.ndim for ids in self.ids.values())
        together = max(self.ids) - min(self.ids) + 1 == len(self.ids)
        self.first = min(self.ids) if together else 0

    @property
    def shape(self) -> list[Expr]:
        """Of the ids, broadcast."""
        shapes = [[el.i64(1)] * (self.rank - t.ty.ndim) + shape_of(t) for t in self.ids.values()]
        sizes = zip(*shapes, strict=True)
        return [next((n for n in ns if not el.is_one(n)), el.i64(1)) for ns in sizes]

    def places(self, ids: Sequence[te.Tensor], at: el.Index, shape: Any) -> dict[int, Expr]:
        """For each indexed axis of a tensor of `shape`, at the ids' index `at`."""
        return {
            axis: _wrapped(el.i64(el.broadcast(tensor, at)), shape[axis])
            for axis, tensor in zip(self.ids, ids, strict=True)
        }


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: relax.Expr, indices: list[relax.Expr | None]) -> relax.Expr:
    by = _Advanced(call, indices)

    def element(at: el.Index, x: te.Tensor, *ids: te.Tensor) -> Expr:
        others = iter((*at[: by.first], *at[by.first + by.rank :]))
        index = [0 if axis in by.ids else next(others) for axis in range(x.ndim)]
        return _read(x, index, by.places(ids, at[by.first : by.first + by.rank], x.shape))

    return call.compute(element, x, *by.ids.values())


def _flat(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """One past the last element, for an index out of range."""
    place, inside = el.i64(0), tirx.const(True, "bool")
    for i, size in zip(index, shape, strict=True):
        place, inside = place * size + i, tirx.all(inside, i >= 0, i < size)
    return tirx.Select(inside, place, el.i64(math.prod(shape)))


def _unflat(place: Expr, shape: Sequence[Expr]) -> el.Index:
    return tuple(place // math.prod(shape[n + 1 :]) % size for n, size in enumerate(shape))


def _scattered(
    call: Call, x: relax.Expr, axis: int, ids: relax.Expr, new: relax.Expr, reduction: str
) -> relax.Expr:
    """With one more slot along `axis`, which takes the ids out of range. Sums run wide."""
    size = shape_of(x)[axis]
    dtype = call.dtype if reduction == "update" else el.working_type(call.dtype)
    dtype = "int32" if dtype == "bool" else dtype
    room = call.compute(
        lambda at, x: el.cast(x(*el.with_axis(at, axis, tirx.min(at[axis], size - 1))), dtype),
        x,
        shape=el.with_axis((*shape_of(x),), axis, size + 1),
    )
    return call.emit(op.scatter_elements(room, ids, call.cast(new, dtype), axis, reduction))


def _fill(
    call: Call, x: relax.Expr, axis: int, mask: relax.Expr, value: relax.Expr, accumulate: bool
) -> relax.Expr:
    """One value under one mask is a selection, which needs no count on the host."""
    wide = el.working_type(call.dtype)

    def element(at: el.Index, x: te.Tensor, mask: te.Tensor, value: te.Tensor) -> Expr:
        old, new = el.cast(x(*at), wide), el.cast(value(*[0] * value.ndim), wide)
        taken = el.cast(mask(*at[axis : axis + mask.ndim]), "bool")
        return el.cast(tirx.Select(taken, old + new if accumulate else new, old), call.dtype)

    return call.compute(element, x, mask, value)


@converts("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: relax.Expr, indices: list[Any], values: relax.Expr, accumulate: bool
) -> relax.Expr:
    """The indexed axes become one, so that the others run in parallel."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if [*map(_is_mask, given.values())] == [True] and all(map(el.is_one, shape_of(values))):
        return _fill(call, x, *given.popitem(), values, accumulate)
    by, shape = _Advanced(call, indices), shape_of(x)
    if el.is_empty(by.shape):
        return x
    others = [axis for axis in range(len(shape)) if axis not in by.ids]
    indexed, rest = ([shape[axis] for axis in axes] for axes in (by.ids, others))

    def row(at: el.Index, x: te.Tensor) -> Expr:
        index = dict(zip([*by.ids, *others], (*_unflat(at[0], indexed), *at[1:]), strict=True))
        return x(*(index[axis] for axis in range(len(shape))))

    def place(at: el.Index, *ids: te.Tensor) -> Expr:
        return _flat([*by.places(ids, _unflat(at[0], by.shape), shape).values()], indexed)

    def value(at: el.Index, values: te.Tensor) -> Expr:
        index = (*at[1 : by.first + 1], *_unflat(at[0], by.shape), *at[by.first + 1 :])
        return el.broadcast(values, (el.i64(0),) * values.ndim + index)

    def result(at: el.Index, rows: te.Tensor) -> Expr:
        first = _flat([at[axis] for axis in by.ids], indexed)
        return el.cast(rows(first, *(at[axis] for axis in others)), call.dtype)

    updates = [math.prod(by.shape), *rest]
    rows = call.compute(row, x, shape=[math.prod(indexed), *rest])
    ids = call.compute(place, *by.ids.values(), shape=updates)
    new = call.compute(value, values, shape=updates)
    return call.compute(
        result, _scattered(call, rows, 0, ids, new, "add" if accumulate else "update")
    )


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(
    call: Call, x: relax.Expr, dim: int, ids: relax.Expr, source: Any, reduce: str | None = None
) -> relax.Expr:
    if reduce is not None and reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be sum or prod, got {reduce}")
    if el.is_empty(shape_of(ids)):
        return x
    axis, reduction = axis_of(dim, x), _REDUCTIONS.get(reduce or "", "update")
    x, ids = (call.reshape(t, shape_of(t) or [1]) for t in (x, ids))
    shape, updates = shape_of(x), shape_of(ids)
    if is_tensor(source):
        new = call.compute(lambda at, s: s(*at[: s.ndim]), source, shape=updates)
    else:
        new = call.full(source, updates)

    # TVM's scatter needs ids for the whole of every other axis. The extra ones are out of range.
    whole = el.with_axis((*shape,), axis, updates[axis])

    def nearest(at: el.Index) -> list[Expr]:
        return [tirx.min(i, size - 1) for i, size in zip(at, updates, strict=True)]

    def place(at: el.Index, ids: te.Tensor) -> Expr:
        given = tirx.all(*(i < size for i, size in zip(at, updates, strict=True)))
        return tirx.Select(given, _flat([el.i64(ids(*nearest(at)))], [shape[axis]]), shape[axis])

    places = call.compute(place, ids, shape=whole)
    new = call.compute(lambda at, new: new(*nearest(at)), new, shape=whole)
    room = _scattered(call, x, axis, places, new, reduction)
    return call.compute(lambda at, room: el.cast(room(*at or (0,)), call.dtype), room)


converts("scatter_add")(lambda call, *arguments: _scatter(call, *arguments, "sum"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: relax.Expr, dim: int, ids: relax.Expr, source: Any, reduce: str, own: bool
) -> relax.Expr:
    if not own:
        x = _scatter(call, x, dim, ids, int(reduce == "prod"))
    return _scatter(call, x, dim, ids, source, reduce)
