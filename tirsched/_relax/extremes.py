"""`argmax` and `argmin` along a long last axis, as greedy sampling has, in two row-wise kernels."""

from collections.abc import Callable, Sequence

from tvm import relax, te, tirx

from tirsched._relax.precision import Legalizer
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._options import HALF_DTYPES

_PIECE = 128
_LENGTHS = range(32 * _PIECE, 2**24)  # float32 holds each index
_Candidate = Callable[[tuple[tirx.Var, ...], tirx.Expr], tuple[tirx.Expr, tirx.Expr]]


def legalize_extremes() -> dict[str, Legalizer]:
    """For `LegalizeOps`."""
    return dict.fromkeys(("relax.argmax", "relax.argmin"), _in_two_steps)


def _in_two_steps(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (x,), axis = call.args, call.attrs.axis
    is_last = axis is not None and x.ty.shape is not None and axis % x.ty.ndim == x.ty.ndim - 1
    length = ex.static(x.ty.shape[-1]) if is_last else None
    if not length or length not in _LENGTHS or str(x.ty.dtype) not in (*HALF_DTYPES, "float32"):
        return call.op.get_attr("FLegalize")(builder, call)
    sign, count = 1 if call.op.name == "relax.argmax" else -1, ceil_div(length, _PIECE)

    def padded(x: te.Tensor) -> te.Tensor:
        """With copies of the last element, whose own index comes before theirs."""
        shape, last = [*x.shape[:-1], count * _PIECE], ex.i64(length - 1)
        return te.compute(shape, lambda *at: x(*at[:-1], tirx.min(at[-1], last)), name="padded")

    def of_pieces(x: te.Tensor) -> list[te.Tensor]:
        def candidate(at: tuple[tirx.Var, ...], step: tirx.Expr) -> tuple[tirx.Expr, tirx.Expr]:
            value = tirx.max(x(*at, step).astype("float32") * sign, tirx.min_value("float32"))
            return value, (at[-1] * _PIECE + step).astype("float32")

        return _best(x.shape[:-1], _PIECE, candidate, length)

    def of_rows(values: te.Tensor, indices: te.Tensor) -> te.Tensor:
        shape = values.shape[:-1]
        _, first = _best(shape, count, lambda at, i: (values(*at, i), indices(*at, i)), length)
        return te.compute(shape, lambda *at: first(*at).astype(call.ty.dtype), name="index")

    whole = builder.emit_te(padded, x) if length % _PIECE else x
    cut = builder.emit(relax.op.reshape(whole, [*[*x.ty.shape][:-1], count, _PIECE]))
    pieces = builder.emit_te(of_pieces, cut)
    found = builder.call_te(of_rows, *(builder.emit(pieces[at]) for at in range(2)))
    return relax.op.expand_dims(found, -1) if call.attrs.keepdims else found


def _best(
    shape: Sequence[tirx.Expr], count: int, candidate: _Candidate, length: int
) -> list[te.Tensor]:
    """The largest of `count` values, and its first index."""
    a, b = (te.reduce_axis((0, ex.i64(count)), name) for name in "ab")
    top = te.compute(shape, lambda *at: te.max(candidate(at, a)[0], a), name="top")

    def index_if_top(*at: tirx.Var) -> tirx.Expr:
        (value, index), last = candidate(at, b), tirx.const(length - 1, "float32")
        return te.min(tirx.Select(value >= top(*at), index, last), b)

    return [top, te.compute(shape, index_if_top, name="first")]
