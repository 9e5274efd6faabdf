"""Reads a graph of ATen calls backwards, past the calls that change no value and no order."""

import math
from typing import Any

import torch
from torch import fx

_VIEWS = "view.default _unsafe_view.default unsqueeze.default squeeze.dim squeeze.dims"
_VIEWS += " clone.default alias.default"
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_EXACT_FOR_IDS = {torch.int32, torch.int64, torch.float32}


class Mismatch(Exception):
    """The calls compute something else, and so stay as they are."""


def require(holds: object) -> None:
    if not holds:
        raise Mismatch


def name_of(node: Any) -> str:
    return str(getattr(getattr(node, "target", None), "__name__", ""))


def operands(node: Any, *names: str) -> tuple[Any, ...]:
    """Of a call to one of these overloads; none if it is another."""
    return tuple(node.args) if name_of(node) in names else ()


def shape(node: Any) -> list[Any]:
    """Its symbolic sizes are formulas, which can be compared without adding a guard."""
    sizes = getattr(getattr(node, "meta", {}).get("val"), "shape", ())
    formulas = [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
    return [int(one) if getattr(one, "is_Integer", False) else one for one in formulas]


def count(node: Any) -> Any:
    return math.prod(shape(node))


def is_last(axis: Any, node: fx.Node) -> bool:
    return axis in (-1, len(shape(node)) - 1, [-1], [len(shape(node)) - 1])


def plain(node: Any) -> Any:
    """The earliest tensor with the same elements in the same order, but for their rounding."""
    name = name_of(node)
    if name in _VIEWS.split() or (name == "expand.default" and count(node) == count(node.args[0])):
        return plain(node.args[0])
    if name == "_to_copy.default":
        after, before = node.meta["val"], node.args[0].meta["val"]
        kept = _FLOATS if before.is_floating_point() else _EXACT_FOR_IDS
        if {before.dtype, after.dtype} <= kept and before.device == after.device:
            return plain(node.args[0])
    # transformers guards against ids out of range, which a top-k never gives.
    match operands(node, "clamp.default"):
        case (ids, None | 0, int(most)) if choices(ids) <= most + 1:
            return plain(ids)
    match operands(node, "where.self"):
        case (condition, _, rows) if shape(rows) == shape(node):
            match operands(plain(condition), "ge.Scalar"):
                case (ids, int(least)) if choices(ids) <= least:
                    return plain(rows)
    return node


def sort_of(node: Any, result: int) -> Any:
    """The sort along a last axis whose values (0) or indices (1) it is, or None."""
    match operands(node, "getitem"):
        case (sort, index) if index == result and name_of(sort) in ("sort.default", "sort.stable"):
            return sort if is_last(_argument(sort, 1, "dim", -1), sort.args[0]) else None
    return None


def descends(sort: fx.Node) -> bool:
    return bool(_argument(sort, 2, "descending", False))


def _argument(node: fx.Node, place: int, name: str, default: Any) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def top_of(node: Any, result: int) -> tuple[fx.Node, int] | None:
    """A top-k arrives as the start of a descending sort. Gives that sort, and k."""
    match operands(node := plain(node), "slice.Tensor"):
        case (whole, axis, 0, int()) | (whole, axis, 0, int(), 1) if is_last(axis, whole):
            node, kept = whole, shape(node)[-1]
        case _:
            kept = (shape(node) or [0])[-1]
    sort = sort_of(node, result)
    return (sort, kept) if sort and descends(sort) else None


def choices(ids: Any) -> float:
    """How many values they can take from 0 up; infinite if that is not known."""
    if sort := sort_of(plain(ids), 0):
        return choices(sort.args[0])
    match operands(plain(ids), "index.Tensor", "slice.Tensor"):
        case (source, *_):
            return choices(source)
    sort = sort_of(plain(ids), 1)
    size = sort and shape(sort.args[0])[-1]
    return size if isinstance(size, int) else math.inf
