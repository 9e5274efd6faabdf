"""The gated delta rule, token by token, with FLA's layouts.

It is Mamba-2's recurrence with `beta` for `dt`, on what the state fails to recall of `v`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

from tvm import tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._loops import assign, clear, each, function, grid, in_order, scratch, when
from tirsched.tir_kernels._operator import Request, Tensor, operator, request, shape_of
from tirsched.tir_kernels._options import Arguments, Batch, Choice, Half, Length, Positive, Size
from tirsched.tir_kernels._scan.meaning import Scan, Sequence, inverse_norm
from tirsched.tir_kernels._scan.spec import (
    SIZES,
    WIDE_OR_HALF,
    Added,
    Lengths,
    Packed,
    Slots,
    check_ragged,
)
from tirsched.tir_kernels._scan.tensors import batch_size
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter, token_axes

Heads = Annotated[int, Size("value heads, each with its own state", 2**20, unit="key_heads")]
KeyHeads = Annotated[int, Size("heads of q and k")]
Dim = Annotated[int, Choice("the size of a key head", SIZES)]
ValueDim = Annotated[
    int | None, Size("of a value head; by default `dim`", 256, unit=8, optional=True)
]
Scale = Annotated[float | None, Positive("multiplies the output; by default `dim ** -0.5`")]
Normalised = Annotated[bool, Choice("q and k are first divided by their L2 norms")]
GateType = Annotated[str, Choice("the type of `g`", WIDE_OR_HALF)]
BetaType = Annotated[str | None, Choice("of `beta`; by default `dtype`", (None, *WIDE_OR_HALF))]


def gated_delta(
    *,
    batch: Batch,
    seq: Annotated[int | None, Length("tokens of a sequence")],
    heads: Heads,
    key_heads: KeyHeads,
    dim: Dim,
    v_dim: ValueDim = None,
    dtype: Half = "float16",
    g_dtype: GateType = "float32",
    beta_dtype: BetaType = None,
    scale: Scale = None,
    l2norm: Normalised = False,
    initial_states: Added = False,
    final_states: Added = False,
    lengths: Lengths = False,
    packed: Packed = False,
) -> tirx.PrimFunc:
    """`(q[B,L,Hk,K], k, v[B,L,H,V], g[B,L,H], beta[B,L,H], out)` by default.

    `g` is the decay's logarithm. States are `[B,H,K,V]` in float32.
    """
    return GATED_DELTA.make(**locals())


def gated_delta_step(
    *,
    batch: Batch,
    heads: Heads,
    key_heads: KeyHeads,
    dim: Dim,
    v_dim: ValueDim = None,
    dtype: Half = "float16",
    g_dtype: GateType = "float32",
    beta_dtype: BetaType = None,
    scale: Scale = None,
    l2norm: Normalised = False,
    slots: Slots = False,
) -> tirx.PrimFunc:
    """One token: `(state[B,H,K,V], q[B,Hk,K], k, v, g, beta, out)`. The state changes in place."""
    return GATED_DELTA_STEP.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    whole, values = "seq" in arguments, "v_dim" if arguments["v_dim"] else "dim"
    row = token_axes(arguments, "seq", arguments["packed"]) if whole else "batch"
    state = f"heads dim {values}", "float32"
    if not whole:
        yield Parameter(
            "state", f"{'pool' if arguments['slots'] else 'batch'} {state[0]}", state[1]
        )
    yield from (Parameter(name, f"{row} key_heads dim") for name in "qk")
    yield Parameter("v", f"{row} heads {values}")
    yield Parameter("g", f"{row} heads", "g_dtype")
    yield Parameter("beta", f"{row} heads", "beta_dtype|dtype")
    if arguments.get("initial_states"):
        yield Parameter("initial_states", f"batch {state[0]}", state[1])
    yield from (Parameter(n, "batch", "int32") for n in ("lengths", "slots") if arguments.get(n))
    if arguments.get("packed"):
        count = "batch+1" if batch_size("ssd", arguments) == "batch" else "offset_count"
        yield Parameter("offsets", count, "int32")
    yield Parameter("out", f"{row} heads {values}")
    if arguments.get("final_states"):
        yield Parameter("final_states", f"batch {state[0]}", state[1])


def delta_scan(declared: Declared) -> Scan:
    """In Mamba-2's names, so that the schedules share their parts."""
    given, names = declared.arguments, {"q": "C", "k": "B", "v": "x", "beta": "dt"}
    sizes = {
        "groups": given["key_heads"],
        "state": given["dim"],
        "dim": given["v_dim"] or given["dim"],
    }
    return replace(
        Scan.of("ssd", declared, **sizes),
        tensors={names.get(name, name): tensor for name, tensor in declared.tensors.items()},
        dt_limit=(-math.inf, math.inf),
        state_layout="np",
        scale=float(given["scale"] or given["dim"] ** -0.5),
        l2norm=bool(given["l2norm"]),
        may_grow=True,
    )


def _loops(declared: Declared) -> tirx.PrimFunc:
    scan = delta_scan(declared)
    state, sums = scratch("column", scan.state), scratch("sums", 4)
    recalled, total, norms = sums[0], sums[1], {"B": sums[2], "C": sums[3]}

    def summed(target: Expr, term: Callable[[Expr], Expr]) -> Stmt:
        added = each("n", scan.state, lambda n: assign(target, target + term(n)))
        return in_order(assign(target, f32(0)), added)

    def token(sequence: Sequence, h: Expr, p: Expr, t: Expr) -> Stmt:
        def own(name: str, *index: Expr) -> Expr:
            return f32(scan.of_token(name, sequence, t, *index))

        def key(name: str, n: Expr) -> Expr:
            value = own(name, scan.group_of(h), n)
            return value * inverse_norm(norms[name]) if scan.l2norm else value

        def square(name: str, n: Expr) -> Expr:
            return own(name, scan.group_of(h), n) * own(name, scan.group_of(h), n)

        def write(n: Expr) -> Stmt:
            return assign(
                state[n], state[n] + key("B", n) * own("dt", h) * (own("x", h, p) - recalled)
            )

        return in_order(
            *(summed(norms[name], partial(square, name)) for name in "BC" if scan.l2norm),
            each("n", scan.state, lambda n: assign(state[n], state[n] * tirx.exp(own("g", h)))),
            summed(recalled, lambda n: key("B", n) * state[n]),
            each("n", scan.state, write),
            summed(total, lambda n: key("C", n) * state[n]),
            assign(
                scan.of_token("out", sequence, t, h, p), (total * scan.scale).astype(scan.dtype)
            ),
        )

    def column(b: Expr, h: Expr, p: Expr) -> Stmt:
        sequence, slot = scan.sequence(b), scan.slot(b)
        first, last = (
            scan.tensors.get("state", scan.tensors.get(f"{n}_states")) for n in ("initial", "final")
        )

        def start(n: Expr) -> Stmt:
            return assign(state[n], f32(0) if first is None else at(first, slot, h, n, p))

        steps = [
            each("n", scan.state, start),
            each("t", sequence.length, partial(token, sequence, h, p)),
        ]
        if last is not None:
            steps.append(each("n", scan.state, lambda n: assign(at(last, slot, h, n, p), state[n])))
        return when(scan.has_state(b), in_order(*steps))

    cleared = [clear(scan["out"])] * (scan.zeroed or "offsets" not in scan)
    body = in_order(*cleared, grid([scan.batch, scan.heads, scan.dim], column))
    return function(list(declared.tensors.values()), [state, sums], body)


GATED_DELTA = Spec(gated_delta, _parameters, _loops, check_ragged, labelled=True)
GATED_DELTA_STEP = Spec(
    gated_delta_step, _parameters, _loops, mutates=lambda arguments: "state", labelled=True
)


@operator(GATED_DELTA, sized_by=("v",))
def gated_delta_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_states: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = False,
    final_states: bool = False,
) -> Request:
    """The gated delta rule on `q[B,L,Hk,K]`, `k` and `v[B,L,H,V]`. `g` is the decay's logarithm."""
    given = dict(locals())
    packed = {"packed": "zeros", "batch": None, "seq": None} if offsets else {}
    return request(GATED_DELTA, given, **packed, **_value_dim(k, v))


@operator(GATED_DELTA_STEP, sized_by=("state", "v"))
def gated_delta_step_operator(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    slots: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = False,
) -> Request:
    """One token `v[B,H,V]`, which changes `state[B,H,K,V]`, or the states that `slots[B]` names."""
    return request(GATED_DELTA_STEP, locals(), **_value_dim(k, v))


def _value_dim(k: Tensor, v: Tensor) -> dict[str, int | None]:
    return {"v_dim": None if v.shape[-1:] == k.shape[-1:] else shape_of("v", v, 3, 4)[-1]}
