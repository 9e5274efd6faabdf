"""The options and the loops that the products share."""

from collections.abc import Callable
from typing import Annotated

from tvm import te, tirx

from tirsched.tir_kernels._operator import TensorType, is_one, shape_of
from tirsched.tir_kernels._options import Arguments, Choice, Length, Size
from tirsched.tir_kernels._tensors import Declared

Rows = Annotated[int | None, Length("rows of activations; with groups, those of an average one")]
Columns = Annotated[int, Size("columns of the output")]
Depth = Annotated[int, Size("the length of each sum")]
GroupedDepth = Annotated[int, Size("the length of each sum", unit="group")]
Matrices = Annotated[
    int | None, Length("products; unless it is 1, each tensor has this leading axis", typical=8)
]
Layout = Annotated[str, Choice("the order of the weights' axes", ("nk", "kn"))]
Groups = Annotated[int, Size("groups of rows, each with its own weights")]
GROUP_MEANING = "weights along the sum that share a scale"


def batch_axis(arguments: Arguments) -> str:
    return "" if arguments["batch"] == 1 else "batch"


def batch_of(x: TensorType) -> dict[str, int | None]:
    """To the kernels, a batch of 1 means no such axis."""
    *batch, _, _ = shape_of("x", x, 2, 3)
    return {"batch": 1} if not batch else {"batch": None} if is_one(batch[0]) else {}


def grouped_rows(arguments: Arguments) -> str:
    return "rows" if arguments["m"] is None else "groups*m"


def weight_axes(arguments: Arguments) -> str:
    return "k n" if arguments.get("layout") == "kn" else "n k"


def weight(declared: Declared, w: te.Tensor, *index: tirx.Expr) -> tirx.Expr:
    """At `(*leading, n, k)`, in either layout."""
    *leading, j, k = index
    return w(*leading, k, j) if declared.arguments.get("layout") == "kn" else w(*index)


def summed(
    declared: Declared, inputs: dict[str, te.Tensor], term: Callable[..., tirx.Expr]
) -> tirx.PrimFunc:
    """`out[index]` is the float32 sum of `term(*index, k)` over `k`, rounded once."""
    out, k = declared.tensors["out"], te.reduce_axis((0, declared.extent("k")), "k")
    total = te.compute(out.shape, lambda *index: te.sum(term(*index, k), k), name="sum")
    rounded = te.compute(out.shape, lambda *index: total(*index).astype(out.dtype), name="out")
    return te.create_prim_func([*inputs.values(), rounded])


def summed_by_group(
    declared: Declared, inputs: dict[str, te.Tensor], term: Callable[..., tirx.Expr]
) -> tirx.PrimFunc:
    """`summed` for `term(group, i, j, k)`. A row that no group takes is zero."""
    counts, groups, rows = inputs["counts"], declared.extent("groups"), inputs["x"].shape[0]
    earlier, passed = (te.reduce_axis((0, groups), name) for name in ("earlier", "passed"))

    def end(g: tirx.Var) -> tirx.Expr:
        taken = tirx.Select(earlier <= g, tirx.max(counts(earlier), 0), 0)
        return te.sum(taken.astype("int64"), earlier)

    ends = te.compute((groups,), end, name="end")
    group = te.compute(
        (rows,), lambda i: te.sum((ends(passed) <= i).astype("int64"), passed), name="group"
    )

    def own_term(i: tirx.Var, j: tirx.Var, k: tirx.Expr) -> tirx.Expr:
        product = term(tirx.min(group(i), groups - 1), i, j, k)
        return tirx.Select(group(i) < groups, product, tirx.const(0, "float32"))

    return summed(declared, inputs, own_term)
