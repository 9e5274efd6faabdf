"""The merge of two partial results, with the signature that TVM's paged cache calls."""

from typing import Annotated

from tvm import tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._loops import assign, each, function, grid, in_order
from tirsched.tir_kernels._options import Arguments, Half, Size
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter


def _merge_states(
    *,
    heads: Annotated[int, Size("heads")],
    dim: Annotated[int, Size("a head's size", unit=8)],
    dtype: Half,
) -> tirx.PrimFunc:
    """`out` and its base-2 `lse` take in `other` and `other_lse`."""
    return MERGE_STATES.make(**locals())


def merged(lse: Expr, other: Expr) -> tuple[Expr, Expr, Expr]:
    """Each side's part of the whole, and the `lse` of that."""
    largest = tirx.max(lse, other)
    first, second = tirx.exp2(lse - largest), tirx.exp2(other - largest)
    total = first + second
    return first / total, second / total, largest + tirx.log2(total)


def _parameters(arguments: Arguments) -> list[Parameter]:
    return [
        Parameter("out", "tokens heads dim"),
        Parameter("lse", "tokens heads", "float32"),
        Parameter("other", "tokens heads dim"),
        Parameter("other_lse", "tokens heads", "float32"),
    ]


def _loops(declared: Declared) -> tirx.PrimFunc:
    out, lse, other, other_lse = tensors = [*declared.tensors.values()]

    def row(*index: Expr) -> Stmt:
        own, theirs, both = merged(at(lse, *index), at(other_lse, *index))

        def element(d: Expr) -> Stmt:
            mean = f32(at(out, *index, d)) * own + f32(at(other, *index, d)) * theirs
            return assign(at(out, *index, d), mean.astype(str(out.dtype)))

        return in_order(each("d", out.shape[-1], element), assign(at(lse, *index), both))

    return function(tensors, [], grid(list(lse.shape), row))


MERGE_STATES = Spec(_merge_states, _parameters, _loops, labelled=True)
