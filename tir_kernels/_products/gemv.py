"""Matrix-vector products: dense, q4f16_1, and their mixture-of-experts forms."""

from collections.abc import Iterator
from typing import Annotated

from tvm import te, tirx

from tirsched.tir_kernels._indexing import f32
from tirsched.tir_kernels._operator import Request, Tensor, operator, request, shape_of
from tirsched.tir_kernels._options import Arguments, Choice, Half, Length, Size, one_of
from tirsched.tir_kernels._products import weights
from tirsched.tir_kernels._products.common import (
    GROUP_MEANING,
    Columns,
    Depth,
    GroupedDepth,
    Layout,
    Rows,
    summed,
    weight,
    weight_axes,
)
from tirsched.tir_kernels._products.quantize import Q4_GROUPS
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

MAX_ROWS = 8
FewRows = Annotated[int | None, Length("rows of activations", most=MAX_ROWS, typical=MAX_ROWS)]
Group = Annotated[int, Choice(GROUP_MEANING, Q4_GROUPS)]
Experts = Annotated[int, Size("matrices of weights")]
TopK = Annotated[int, Size("the experts that are multiplied")]
ExpertRows = Annotated[int, Size("1 if all of those share a row of activations, or else `top_k`")]


def gemv(
    *, n: Columns, k: Depth, m: FewRows = 1, dtype: Half = "float16", layout: Layout = "nk"
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k], out[m,n])`, or `w[k,n]` with `layout="kn"`.

    `m` is 1 to 8, or `None` for a symbolic count.
    """
    return GEMV.make(**locals())


def gemv_q4(
    *, n: Columns, k: GroupedDepth, m: Rows = 1, group: Group = 32, dtype: Half = "float16"
) -> tirx.PrimFunc:
    """`(x[m,k], words[n,k/8], scales[n,k/group], out[m,n])` in MLC-LLM's q4f16_1 layout.

    `m` may be any count, so that one copy of the weights also serves prefill.
    """
    return GEMV_Q4.make(**locals())


def moe_gemv(
    *,
    experts: Experts,
    top_k: TopK,
    n: Columns,
    k: Depth,
    x_rows: ExpertRows = 1,
    dtype: Half = "float16",
) -> tirx.PrimFunc:
    """`(x[x_rows,k], w[experts,n,k], ids[1,top_k], out[top_k,n])`; `x_rows` is 1 or `top_k`.

    An id outside `[0, experts)` gives a row of zeros.
    """
    return MOE_GEMV.make(**locals())


def moe_gemv_q4(
    *,
    experts: Experts,
    top_k: TopK,
    n: Columns,
    k: GroupedDepth,
    x_rows: ExpertRows = 1,
    group: Group = 32,
    dtype: Half = "float16",
) -> tirx.PrimFunc:
    """`moe_gemv` with `words[experts,n,k/8], scales[experts,n,k/group]` in place of `w`."""
    return MOE_GEMV_Q4.make(**locals())


def _weights(arguments: Arguments, leading: str = "") -> Iterator[Parameter]:
    if "group" in arguments:
        yield from weights.parameters("q4", ("words", "scales"), leading, "n", "k")
    else:
        yield Parameter("w", f"{leading} {weight_axes(arguments)}")


def _weight(declared: Declared, inputs: dict[str, te.Tensor], *index: tirx.Expr) -> tirx.Expr:
    """At `(*leading, n, k)`."""
    if "w" in inputs:
        return weight(declared, inputs["w"], *index)
    dtype, group = declared.arguments["dtype"], declared.extent("group")
    return weights.value("q4", inputs["words"], inputs["scales"], dtype, group, *index)


def _parameters(arguments: Arguments) -> list[Parameter]:
    return [Parameter("x", "m k"), *_weights(arguments), Parameter("out", "m n")]


def _loops(declared: Declared) -> tirx.PrimFunc:
    inputs = declared.placeholders()

    def term(i: tirx.Expr, j: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
        return f32(inputs["x"](i, k)) * f32(_weight(declared, inputs, j, k))

    return summed(declared, inputs, term)


def _expert_parameters(arguments: Arguments) -> Iterator[Parameter]:
    yield Parameter("x", "x_rows k")
    yield from _weights(arguments, "experts")
    yield Parameter("ids", "1 top_k", "int32")
    yield Parameter("out", "top_k n")


def _expert_loops(declared: Declared) -> tirx.PrimFunc:
    inputs, out = declared.placeholders(), declared.tensors["out"]
    experts, x_rows = (int(declared.arguments[name]) for name in ("experts", "x_rows"))
    ids, k = inputs["ids"], te.reduce_axis((0, declared.extent("k")), "k")

    def total_of(e: tirx.Var, j: tirx.Var) -> tirx.Expr:
        expert = tirx.min(tirx.max(ids(0, e), 0), experts - 1).astype("int64")
        value = inputs["x"](e if x_rows > 1 else 0, k)
        return te.sum(f32(value) * f32(_weight(declared, inputs, expert, j, k)), k)

    def result(e: tirx.Var, j: tirx.Var) -> tirx.Expr:
        exists = tirx.all(ids(0, e) >= 0, ids(0, e) < experts)
        return tirx.Select(exists, total(e, j).astype(out.dtype), tirx.const(0, str(out.dtype)))

    total = te.compute(out.shape, total_of, name="sum")
    return te.create_prim_func([*inputs.values(), te.compute(out.shape, result, name="out")])


def _check_rows(arguments: Arguments) -> None:
    one_of("x_rows", arguments["x_rows"], (1, arguments["top_k"]))


GEMV = Spec(gemv, _parameters, _loops)
GEMV_Q4 = Spec(gemv_q4, _parameters, _loops)
MOE_GEMV = Spec(moe_gemv, _expert_parameters, _expert_loops, _check_rows)
MOE_GEMV_Q4 = Spec(moe_gemv_q4, _expert_parameters, _expert_loops, _check_rows)


@operator(GEMV)
def gemv_operator(x: Tensor, w: Tensor, *, layout: str = "nk") -> Request:
    """`x[m,k]` times `w[n,k]`, or `w[k,n]` with `layout="kn"`."""
    given, rows = dict(locals()), shape_of("x", x, 2)[0]
    many = isinstance(rows, int) and rows > MAX_ROWS  # only the symbolic kernel takes those
    return request(GEMV, given, m=None) if many else request(GEMV, given)


@operator(GEMV_Q4)
def gemv_q4_operator(x: Tensor, words: Tensor, scales: Tensor) -> Request:
    """`x[m,k]` times q4f16_1 weights, `words[n,k/8]` and `scales[n,k/group]`, for any `m`."""
    return request(GEMV_Q4, locals())


@operator(MOE_GEMV)
def moe_gemv_operator(x: Tensor, w: Tensor, ids: Tensor) -> Request:
    """`x[1|top_k,k]` times the experts `ids[1,top_k]` of `w[experts,n,k]`."""
    return request(MOE_GEMV, locals())


@operator(MOE_GEMV_Q4)
def moe_gemv_q4_operator(x: Tensor, words: Tensor, scales: Tensor, ids: Tensor) -> Request:
    """`moe_gemv` with `words[experts,n,k/8]` and `scales[experts,n,k/group]`."""
    return request(MOE_GEMV_Q4, locals())
