"""Attention's tensors as TMA sees them: a matrix for each sequence (or page) and head."""

from tvm.tirx import Expr, Var

from tirsched.schedules import _expr as ex
from tirsched.schedules._blocks import index_var
from tirsched.schedules._product.description import Axes
from tirsched.schedules._tiles import tma
from tirsched.schedules._tiles.code import Value
from tirsched.tir_kernels._attention_meaning import Attention

_OUTER, _HEAD, _ROW, _COLUMN = map(index_var, ("outer", "head", "row", "column"))


def at(outer: Value, head: Value) -> dict[Var, Expr]:
    return {_OUTER: ex.i64(outer), _HEAD: ex.i64(head)}


def layout(attention: Attention, name: str) -> tma.Layout | None:
    paged = name in ("k", "v") and attention.page
    tensor = attention["pages" if paged else name]
    if name == "bias":
        index = attention.broadcast_index(name, _OUTER, _HEAD, _ROW, _COLUMN)
    elif paged:
        index = [_OUTER, ex.i64("kv".index(name)), _HEAD, _ROW, _COLUMN]
    else:
        index = [_OUTER, _ROW, _HEAD, _COLUMN][-len(tensor.shape) :]
    rows = Axes({_ROW: tensor.shape[-2 if paged or name == "bias" else -3]})
    # The rule checks on the host that a bias's symbolic rows are aligned.
    return tma.layout_of(
        tensor[tuple(index)], rows, Axes({_COLUMN: tensor.shape[-1]}), name == "bias"
    )
