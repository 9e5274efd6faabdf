"""The options of Mamba-2's scan: whole, in stages, and one token at a time."""

import math
from functools import partial
from typing import Annotated, Any

from tvm import tirx

from tirsched.tir_kernels._options import (
    PACKINGS,
    Arguments,
    Batch,
    Choice,
    Choices,
    Half,
    Interval,
    Length,
    Size,
)
from tirsched.tir_kernels._scan.loops import STAGES, stage_loops, whole_loops
from tirsched.tir_kernels._scan.tensors import parameters
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared

SIZES, WIDE_OR_HALF = (64, 128, 256), ("float32", "dtype")
Seq = Annotated[int | None, Length("tokens of a sequence; it need not be a multiple of `chunk`")]
Heads = Annotated[int, Size("heads, each with its own state", 2**20, unit="groups")]
Dim = Annotated[int, Size("a head's size", 256, unit=8)]
Groups = Annotated[int, Size("groups of heads that share B and C")]
State = Annotated[int, Choice("the size of B and C", SIZES)]
Chunk = Annotated[int, Choice("tokens of a chunk; on a GPU, `ssd` picks its own", SIZES)]
WeightTypes = Annotated[
    str | tuple[str, str, str],
    Choices("the type of A, D and `dt_bias`, or a tuple of one each", WIDE_OR_HALF, count=3),
]
StateType = Annotated[str, Choice("the type of the states", WIDE_OR_HALF)]
CbType = Annotated[
    str | None, Choice("the type of CB, which a GPU rounds to `dtype`", (None, *WIDE_OR_HALF))
]
StateLayout = Annotated[
    str, Choice("the states' last axes; TensorRT-LLM has `dim` last", ("pn", "np"))
]
Skip = Annotated[str | None, Choice("`D[heads]`, `D[heads,dim]`, or none", ("head", "full", None))]
Added = Annotated[bool, Choice("adds that tensor")]
Softplus = Annotated[bool, Choice("is applied to `dt` after its bias")]
Limit = Annotated[tuple[float, float], Interval("clamps `dt` last")]
Lengths = Annotated[
    bool, Choice("for a padded batch; the padding may hold NaN, and its output is zero")
]
Packed = Annotated[bool | str, Choice("sequences of unequal length, without `lengths`", PACKINGS)]
Slots = Annotated[bool, Choice("`state` is a pool, in which `slots[b]` is sequence `b`'s place")]
Together = Annotated[bool, Choice("one tensor `xBC` takes the place of x, B and C")]
ZRow = Annotated[
    int | None,
    Size("z is the first `heads * dim` columns of rows this wide", unit=8, optional=True),
]


def ssd(
    *,
    batch: Batch,
    seq: Seq,
    heads: Heads,
    dim: Dim,
    groups: Groups = 1,
    state: State = 128,
    chunk: Chunk = 256,
    dtype: Half = "float16",
    weight_dtype: WeightTypes = "float32",
    state_dtype: StateType = "float32",
    d: Skip = "head",
    z: Added = False,
    dt_bias: Added = False,
    softplus: Softplus = False,
    dt_limit: Limit = (0.0, math.inf),
    initial_states: Added = False,
    final_states: Added = False,
    lengths: Lengths = False,
    packed: Packed = False,
    xbc: Together = False,
    z_row: ZRow = None,
) -> tirx.PrimFunc:
    """The whole operator: `(x[B,L,H,P], dt[B,L,H], A[H], B[B,L,G,N], C, D[H], out)` by default.

    docs/mamba2.md defines each option, and the tensor that it adds.
    """
    return SSD.make(**locals())


def chunk_scan(
    *,
    batch: Batch,
    seq: Seq,
    heads: Heads,
    dim: Dim,
    groups: Groups = 1,
    state: State = 128,
    chunk: Chunk = 256,
    dtype: Half = "float16",
    weight_dtype: WeightTypes = "float32",
    cb_dtype: CbType = None,
    state_layout: StateLayout = "pn",
    d: Skip = "head",
    z: Added = False,
    lengths: Lengths = False,
    packed: Packed = False,
    xbc: Together = False,
    z_row: ZRow = None,
) -> tirx.PrimFunc:
    """The last stage: `(CB[B,chunks,G,Q,Q], x, dt[B,H,chunks,Q], a, C, states, D, out)`."""
    return CHUNK_SCAN.make(**locals())


def ssd_step(
    *,
    batch: Batch,
    heads: Heads,
    dim: Dim,
    groups: Groups = 1,
    state: State = 128,
    dtype: Half = "float16",
    weight_dtype: WeightTypes = "float32",
    state_dtype: StateType = "float32",
    d: Skip = "head",
    z: Added = False,
    dt_bias: Added = False,
    softplus: Softplus = False,
    dt_limit: Limit = (0.0, math.inf),
    xbc: Together = False,
    z_row: ZRow = None,
    slots: Slots = False,
) -> tirx.PrimFunc:
    """One token: `(state[B,H,P,N], x[B,H,P], dt, A, B, C, D, out)`. The state changes in place."""
    return SSD_STEP.make(**locals())


def ssd_stages(**arguments: Any) -> dict[str, tirx.PrimFunc]:
    """The five stages of `ssd(**arguments)`, in order. Tensors of the same name connect them."""
    given = SSD.checked(arguments)
    first = {n: stage_loops(n, Declared(parameters(n, given), given)) for n in STAGES[:-1]}
    return first | {"chunk_scan": chunk_scan(**CHUNK_SCAN.known(given))}


def check_ragged(arguments: Arguments) -> None:
    if arguments.get("lengths") and arguments["packed"]:
        raise ValueError("lengths must be left out with packed, whose offsets give them")


def _check(arguments: Arguments) -> None:
    check_ragged(arguments)
    z_row = arguments["z_row"]
    if z_row is not None and (not arguments["z"] or z_row < arguments["heads"] * arguments["dim"]):
        raise ValueError(f"z_row needs z, and must be at least heads * dim, got {z_row}")


def _spec(function: Any, loops: Any = None, **more: Any) -> Spec:
    name = function.__name__
    loops = loops or partial(stage_loops, name)
    return Spec(function, partial(parameters, name), loops, _check, labelled=True, **more)


SSD, CHUNK_SCAN = _spec(ssd, whole_loops), _spec(chunk_scan)
SSD_STEP = _spec(ssd_step, mutates=lambda arguments: "state", unlabelled_defaults=("slots",))
