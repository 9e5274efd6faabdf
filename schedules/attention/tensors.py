"""Attention's tensors as TMA sees them: a matrix for each sequence (or page) and head."""

from tvm import ir
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.places import BATCH, COLUMN, HEAD, KEY, QUERY
from tirsched.schedules.analysis.attention.views import view_of
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import tma
from tirsched.tir_kernels._attention.operands import Operands


def at(outer: Value, head: Value) -> dict[Var, Expr]:
    return {BATCH: ex.i64(outer), HEAD: ex.i64(head)}


def layout(attention: Operands, name: str) -> tma.Layout | None:
    if view := view_of(attention, name):
        _, rows, _, columns = view.shape
        return view.matrix and tma.strided_layout(view.element.source, *view.matrix, rows, columns)
    if name in ("k", "v"):
        keys = attention.keys
        element, row_axis = keys.element(name, BATCH, HEAD, QUERY, COLUMN), keys.row_axis
    else:
        index = (BATCH, QUERY, HEAD, COLUMN)[-len(attention[name].shape) :]
        element, row_axis = attention[name][index], -3
    shape = element.source.shape
    return tma.layout_of(element, Axes({QUERY: shape[row_axis]}), Axes({COLUMN: shape[-1]}))


def matrix_layout(matrix: ir.TensorLoad) -> tma.Layout | None:
    """Of a score's matrix. The rule checks on the host that symbolic rows are aligned."""
    *_, rows, columns = matrix.source.shape
    return tma.layout_of(
        matrix, Axes({QUERY: ex.i64(rows)}), Axes({KEY: ex.i64(columns)}), aligned=True
    )


def comes_in_tiles(matrix: ir.TensorLoad) -> bool:
    *_, rows, columns = matrix.source.shape
    aligned = ex.static(columns % 8) in (0, None) and matrix.source.data_alignment % 16 == 0
    return aligned and (ex.static(rows) == 1 or matrix_layout(matrix) is not None)
