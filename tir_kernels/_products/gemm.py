"""Matrix products: plain, batched and grouped."""

from collections.abc import Iterator
from typing import Annotated

from tvm import tirx

from tirsched.tir_kernels._indexing import f32
from tirsched.tir_kernels._operator import Request, Tensor, operator, request
from tirsched.tir_kernels._options import Arguments, Choice, Half, one_of
from tirsched.tir_kernels._products import weights as stored
from tirsched.tir_kernels._products.common import (
    Columns,
    Depth,
    Groups,
    Layout,
    Matrices,
    Rows,
    batch_axis,
    batch_of,
    grouped_rows,
    summed,
    summed_by_group,
    weight,
    weight_axes,
)
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

Weights = Annotated[
    str | None, Choice("a smaller format of `w`, which adds `scales`", (None, "fp8", "mxfp4"))
]


def gemm(
    *,
    m: Rows,
    n: Columns,
    k: Depth,
    batch: Matrices = 1,
    dtype: Half = "float16",
    layout: Layout = "nk",
    weights: Weights = None,
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k], scales?, out[m,n])`, or `w[k,n]` with `layout="kn"`.

    With a `batch` other than 1 each tensor has that leading dimension. `None` makes `m` or `batch`
    symbolic.
    """
    return GEMM.make(**locals())


def grouped_gemm(
    *, groups: Groups, m: Rows, n: Columns, k: Depth, dtype: Half = "float16", layout: Layout = "nk"
) -> tirx.PrimFunc:
    """`(x[rows,k], w[groups,n,k], counts[groups], out[rows,n])`, or `w[groups,k,n]`.

    Group `g` takes the next `counts[g]` rows. A negative count is 0, counts stop at the last row,
    and rows that no group takes give zeros. `rows` is `groups * m`, or symbolic if `m` is `None`.
    """
    return GROUPED_GEMM.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    batch = batch_axis(arguments)
    yield Parameter("x", f"{batch} m k")
    yield from stored.parameters(
        arguments["weights"], ("w", "scales"), batch, *weight_axes(arguments).split()
    )
    yield Parameter("out", f"{batch} m n")


def _loops(declared: Declared) -> tirx.PrimFunc:
    x, w, *scales = (inputs := declared.placeholders()).values()
    kind, dtype = declared.arguments["weights"], declared.arguments["dtype"]

    def term(*index: tirx.Expr) -> tirx.Expr:
        *b, i, j, k = index
        own = (
            stored.value(kind, w, *scales, dtype, 0, *b, j, k)
            if kind
            else weight(declared, w, *b, j, k)
        )
        return f32(x(*b, i, k)) * f32(own)

    return summed(declared, inputs, term)


def _check(arguments: Arguments) -> None:
    stored.check_depth("k", arguments["k"], arguments["weights"])
    if arguments["weights"]:
        one_of("with weights, layout", arguments["layout"], ["nk"])


def _grouped_parameters(arguments: Arguments) -> Iterator[Parameter]:
    yield Parameter("x", f"{grouped_rows(arguments)} k")
    yield Parameter("w", f"groups {weight_axes(arguments)}")
    yield Parameter("counts", "groups", "int32")
    yield Parameter("out", f"{grouped_rows(arguments)} n")


def _grouped_loops(declared: Declared) -> tirx.PrimFunc:
    x, w, _ = (inputs := declared.placeholders()).values()
    return summed_by_group(
        declared, inputs, lambda g, i, j, k: f32(x(i, k)) * f32(weight(declared, w, g, j, k))
    )


GEMM = Spec(gemm, _parameters, _loops, _check)
GROUPED_GEMM = Spec(grouped_gemm, _grouped_parameters, _grouped_loops, labelled=True)


@operator(GEMM)
def gemm_operator(
    x: Tensor, w: Tensor, *, layout: str = "nk", scales: Tensor | None = None
) -> Request:
    """`x[batch?,m,k]` times `w[batch?,n,k]`, or `w[batch?,k,n]` with `layout="kn"`.

    An e4m3 `w`, or an mxfp4 one in uint8, comes with its `scales`.
    """
    given, kind = dict(locals()), stored.KINDS.get(w.dtype)
    if (kind is None) != (scales is None):
        raise ValueError("scales must be given if w is e4m3 or mxfp4, and only then")
    return request(GEMM, given, weights=kind, **batch_of(x))


@operator(GROUPED_GEMM)
def grouped_gemm_operator(x: Tensor, w: Tensor, counts: Tensor, *, layout: str = "nk") -> Request:
    """The next `counts[g]` rows of `x[rows,k]` times `w[g]`, for each `g` in turn."""
    return request(GROUPED_GEMM, locals())
