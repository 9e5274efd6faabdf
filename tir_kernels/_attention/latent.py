"""DeepSeek's absorbed multi-head latent attention (MLA), over a paged cache."""

from collections.abc import Iterator
from typing import Annotated

from tvm import tirx

from tirsched.tir_kernels._attention.spec import Causal, Keys, Lse, Queries, check_rows, loops_of
from tirsched.tir_kernels._attention.workspace import latent_workspace_words
from tirsched.tir_kernels._options import PACKINGS, Arguments, Batch, Choice, Half, Positive, Size
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Parameter, token_axes

DIMS, MOST_ROPE = (128, 256, 512), 64


def latent_attention(
    *,
    batch: Batch,
    q_len: Queries,
    kv_len: Keys,
    heads: Annotated[int, Size("query heads")],
    dim: Annotated[int, Choice("the latent's columns, which are key and value", DIMS)] = 512,
    rope_dim: Annotated[int, Size("the columns after those, in keys only", MOST_ROPE, unit=8)] = 64,
    page: Annotated[int, Size("keys in a page")] = 64,
    dtype: Half = "float16",
    causal: Causal = True,
    scale: Annotated[
        float | None, Positive("multiplies the scores; by default `(dim + rope_dim) ** -0.5`")
    ] = None,
    packed: Annotated[bool | str, Choice("sequences with unequal queries", PACKINGS)] = False,
    lse: Lse = False,
) -> tirx.PrimFunc:
    """`(q[B,Sq,H,D+R], pages[P,page,D+R], table, lengths[B], q_offsets?, workspace, out, lse?)`.

    All heads share the keys, whose first `dim` columns are also the values: `out` is `[B,Sq,H,D]`.
    """
    return LATENT_ATTENTION.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    queries = token_axes(arguments, "q_len", arguments["packed"])
    pages = "table_pages" if arguments["kv_len"] is None else "ceil_div(kv_len,page)"
    yield Parameter("q", f"{queries} heads dim+rope_dim")
    yield Parameter("pages", "page_count page dim+rope_dim")
    yield Parameter("table", f"batch {pages}", "int32")
    yield Parameter("lengths", "batch", "int32")
    if arguments["packed"]:
        yield Parameter("q_offsets", "batch+1", "int32")
    yield Parameter("workspace", "workspace_size", "float32")
    yield Parameter("out", f"{queries} heads dim")
    if arguments["lse"]:
        yield Parameter("lse", f"{queries} heads", "float32")


LATENT_ATTENTION = Spec(
    latent_attention,
    _parameters,
    loops_of,
    check_rows,
    workspace=latent_workspace_words,
    labelled=True,
)
