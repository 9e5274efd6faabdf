"""Attention's tensors as TMA sees them: a matrix for each sequence (or page) and head."""

from tvm.tirx import Expr, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import index_var
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import tma
from tirsched.tir_kernels._attention.meaning import Attention

_OUTER, _HEAD, _ROW, _COLUMN = map(index_var, ("outer", "head", "row", "column"))


def at(outer: Value, head: Value) -> dict[Var, Expr]:
    return {_OUTER: ex.i64(outer), _HEAD: ex.i64(head)}


def layout(attention: Attention, name: str) -> tma.Layout | None:
    if name == "bias":
        element, row_axis = attention.of_score(name, _OUTER, _HEAD, _ROW, _COLUMN), -2
    elif name in ("k", "v"):
        keys = attention.keys
        element, row_axis = keys.element(name, _OUTER, _HEAD, _ROW, _COLUMN), keys.row_axis
    else:
        index = (_OUTER, _ROW, _HEAD, _COLUMN)[-len(attention[name].shape) :]
        element, row_axis = attention[name][index], -3
    shape = element.source.shape
    rows, columns = Axes({_ROW: shape[row_axis]}), Axes({_COLUMN: shape[-1]})
    # The rule checks on the host that a bias's symbolic rows are aligned.
    return tma.layout_of(element, rows, columns, aligned=name == "bias")
