"""The experts of a mixture: two products for each token and expert, and their weighted sum."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from tvm import tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._indexing import at, f32, i64
from tirsched.tir_kernels._loops import assign, clear, each, function, in_order, scratch, when
from tirsched.tir_kernels._moe.activation import ACTIVATIONS
from tirsched.tir_kernels._moe.routing import Experts, Tokens, TopK
from tirsched.tir_kernels._operator import Request, Tensor, operator, request, shape_of
from tirsched.tir_kernels._options import Arguments, Choice, Half, Size, size
from tirsched.tir_kernels._products import weights as stored
from tirsched.tir_kernels._products.common import GROUP_MEANING
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

Weights = Annotated[
    str | None,
    Choice("a smaller format of the weights, which adds scales", (None, "q4", "fp8", "mxfp4")),
]
Group = Annotated[int, Choice(f"for q4, the {GROUP_MEANING}", (32, 64, 128))]


def moe(
    *,
    tokens: Tokens,
    experts: Experts,
    top_k: TopK,
    hidden: Annotated[int, Size("columns of `x` and of the output", 2**20, unit=8)],
    inner: Annotated[int, Size("columns between an expert's two products", 2**20, unit=8)],
    dtype: Half = "float16",
    weights: Weights = None,
    group: Group = 32,
    activation: Annotated[
        str, Choice("of the gate; `clamped` is gpt-oss's", tuple(ACTIVATIONS))
    ] = "silu",
    interleaved: Annotated[bool, Choice("the gate has the even rows of `w_up`")] = False,
    bias: Annotated[bool, Choice("both products add one")] = False,
) -> tirx.PrimFunc:
    """`(x[T,H], ids[T,K], gates[T,K], w_up[E,2I,H], up_scales?, w_down[E,H,I], down_scales?,
    up_bias[E,2I]?, down_bias[E,H]?, workspace, out[T,H])`.

    `out[t]` sums `gates[t,k]` times expert `ids[t,k]`'s result for `x[t]`. The first half of
    `w_up`'s rows are the gate's. An id out of range adds nothing.
    """
    return MOE.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    kind = arguments["weights"]
    yield Parameter("x", "tokens hidden")
    yield Parameter("ids", "tokens top_k", "int32")
    yield Parameter("gates", "tokens top_k", "float32")
    yield from stored.parameters(kind, ("w_up", "up_scales"), "experts", "2*inner", "hidden")
    yield from stored.parameters(kind, ("w_down", "down_scales"), "experts", "hidden", "inner")
    if arguments["bias"]:
        yield Parameter("up_bias", "experts 2*inner")
        yield Parameter("down_bias", "experts hidden")
    yield Parameter("workspace", "workspace_size", "float32")
    yield Parameter("out", "tokens hidden")


def _check(arguments: Arguments) -> None:
    for name in ("hidden", "inner"):
        stored.check_depth(name, arguments[name], arguments["weights"], arguments["group"])
    size("tokens * top_k", (arguments["tokens"] or 1) * arguments["top_k"])


def workspace_parts(pairs: Any, experts: int, hidden: int, inner: int) -> dict[str, Any]:
    """Their words, in order, for some pairs of a token and an expert. Rows are 16-byte aligned."""
    return {
        "activated": pairs * (inner // 2),
        "results": pairs * (hidden // 2),
        "tokens": pairs,  # of the sorted rows
        "places": pairs,  # of the pairs among those rows
        "starts": experts + 1,  # of each expert's rows
    }


def _workspace(arguments: Arguments) -> Any:
    pairs = arguments["tokens"] * arguments["top_k"]
    return sum(
        workspace_parts(pairs, *(arguments[n] for n in ("experts", "hidden", "inner"))).values()
    )


def _loops(declared: Declared) -> tirx.PrimFunc:
    arguments, tensors = declared.arguments, declared.tensors
    hidden, inner, dtype = (arguments[name] for name in ("hidden", "inner", "dtype"))
    sums, activated, total = scratch("sums", 2), scratch("h", inner), scratch("total", hidden)

    def product(name: str, into: int, expert: Expr, row: Expr, x: Any, depth: int) -> Stmt:
        def add(k: Expr) -> Stmt:
            weight = values = partial(at, tensors[f"w_{name}"])
            if kind := arguments["weights"]:
                scales = partial(at, tensors[f"{name}_scales"])
                weight = partial(stored.value, kind, values, scales, dtype, arguments["group"])
            return assign(sums[into], sums[into] + f32(x(k)) * f32(weight(expert, row, k)))

        first = at(tensors[f"{name}_bias"], expert, row) if arguments["bias"] else 0
        return in_order(assign(sums[into], f32(first)), each("k", depth, add))

    def pair(t: Expr, slot: Expr) -> Stmt:
        expert, gate = (at(tensors[name], t, slot) for name in ("ids", "gates"))

        def up(i: Expr) -> Stmt:
            rows = (2 * i, 2 * i + 1) if arguments["interleaved"] else (i, inner + i)
            x = partial(at, tensors["x"], t)
            value = ACTIVATIONS[arguments["activation"]](sums[0], sums[1])
            return in_order(
                *(product("up", part, expert, row, x, hidden) for part, row in enumerate(rows)),
                assign(activated[i], f32(value.astype(dtype))),
            )

        def down(j: Expr) -> Stmt:
            summed = product("down", 0, expert, j, partial(at, activated), inner)
            return in_order(summed, assign(total[j], total[j] + gate * sums[0]))

        known = tirx.all(expert >= 0, expert < arguments["experts"])
        return when(known, in_order(each("i", inner, up), each("j", hidden, down)))

    def token(t: Expr) -> Stmt:
        return in_order(
            clear(total),
            each("slot", arguments["top_k"], partial(pair, t)),
            each("j", hidden, lambda j: assign(at(tensors["out"], t, j), total[j].astype(dtype))),
        )

    body = each("t", i64(tensors["x"].shape[0]), token)
    return function(list(tensors.values()), [sums, activated, total], body)


MOE = Spec(moe, _parameters, _loops, _check, workspace=_workspace, labelled=True)


@operator(MOE)
def moe_operator(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    interleaved: bool = False,
) -> Request:
    """Sums `gates[T,K]` times the results of the experts `ids[T,K]` for `x[T,H]`.

    `w_up[E,2I,H]` has the gate's rows first, and `w_down` is `[E,H,I]`. Weights in uint32 (q4),
    e4m3 or uint8 (mxfp4) come with their scales.
    """
    given, kind = dict(locals()), stored.KINDS.get(w_up.dtype)
    if {up_scales is None, down_scales is None} != {kind is None}:
        raise ValueError("up_scales and down_scales must be given if, and only if, w_up is packed")
    if (up_bias is None) != (down_bias is None):
        raise ValueError("up_bias and down_bias must be given together")
    inner, group = shape_of("w_up", w_up, 3)[1] // 2, MOE.defaults["group"]
    if kind == "q4" and up_scales is not None:
        group = shape_of("x", x, 2)[1] // max(shape_of("up_scales", up_scales, 3)[2], 1)
    return request(MOE, given, weights=kind, group=group, inner=inner, bias=up_bias is not None)
