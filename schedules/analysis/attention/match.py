"""Reads a user's function as attention, by its structure alone."""

from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention import algebra
from tirsched.schedules.analysis.attention.description import Description
from tirsched.schedules.analysis.attention.expansion import (
    DEPTH,
    Expansion,
    Reductions,
    has_exponential,
)
from tirsched.schedules.analysis.attention.fills import without_fills
from tirsched.schedules.analysis.attention.loops import match_loops
from tirsched.schedules.analysis.attention.passes import passes
from tirsched.schedules.analysis.attention.places import (
    BATCH,
    COLUMN,
    HEAD,
    KEY,
    PRODUCT,
    QUERY,
    Ranges,
)
from tirsched.schedules.analysis.attention.roles import roles_of
from tirsched.schedules.analysis.attention.softmax import Softmax, read_softmax
from tirsched.schedules.analysis.attention.views import PIECE, View, ViewedOperands
from tirsched.schedules.analysis.split_axes import SplitAxes
from tirsched.schedules.analysis.stages import Stage, read_stages, require_plain_reads
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require
from tirsched.tir_kernels._attention.spec import ATTENTION, MAX_DIM
from tirsched.tir_kernels._integers import round_up
from tirsched.tir_kernels._options import HALF_DTYPES


def match_attention(func: tirx.PrimFunc) -> Description:
    """Raises `Declined`, with no reason if `func` does not even look like attention."""
    if description := match_loops(func):
        return description
    kinds = [
        [axis.iter_type for axis in block.iter_vars] for block in ex.find(func.body, s_tir.SBlock)
    ]
    if sum(tirx.IterVar.CommReduce in one for one in kinds) < 3 or not has_exponential(func.body):
        raise Declined
    function = Reductions(read_stages(func))
    output, tensors = _only_output(func, function), [p for p in func.params if hasattr(p, "shape")]
    axes = SplitAxes(output.buffer.shape)
    while True:
        expansion = Expansion(function, tensors, axes.extents)
        value = expansion.element(output, axes.index, {})
        require(expansion.product is not None, "its output does not use the scores")
        if not axes.split_for(expansion.product):
            break
    columns = [axis for axis in axes.extents if not ex.used(expansion.product, [axis])]
    softmax = read_softmax(value, expansion.reductions, columns)
    terms = [reduction.term for reduction in expansion.reductions.values()]
    require_plain_reads(func, [value, expansion.product, *terms], output.buffer)
    return _described(function, expansion, softmax, axes, output.buffer[tuple(axes.index)], tensors)


def _only_output(func: tirx.PrimFunc, function: Reductions) -> Stage:
    outputs = [stage for buffer, stage in function.stages.items() if buffer in set(func.params)]
    require(outputs, "it has no output")
    for stage in outputs if len(outputs) > 1 else ():
        of_scores = not stage.reduce and any(s is function.first for s in function.read_by(stage))
        require(
            stage is not function.first and not of_scores,
            "its scores or weights are also an output",
        )
    require(len(outputs) == 1, "it has more than one output")
    return outputs[0]


def _described(
    function: Reductions,
    expansion: Expansion,
    softmax: Softmax,
    axes: SplitAxes,
    out: Expr,
    tensors: Sequence[Buffer],
) -> Description:
    parts = algebra.factors(expansion.product, [DEPTH])
    scale = algebra.product(part for part in parts if not ex.used(part, [DEPTH]))
    summed = [part for part in parts if ex.used(part, [DEPTH])]
    q, k = (
        [part for part in summed if bool(ex.used(part, [KEY])) == side] for side in (False, True)
    )
    require(q and k, "its scores are not products of queries and keys")
    dtypes = {ex.dtype_of(part) for part in (*q, *k, *softmax.values)}
    require(
        len(dtypes) == 1 and dtypes <= {*HALF_DTYPES},
        "its queries, keys and values are not all float16, or all bfloat16",
    )
    (dtype,) = dtypes

    score = ex.substitute(algebra.total(softmax.score), {PRODUCT: PRODUCT * scale})
    require(ex.used(score, [PRODUCT]), "its weights do not depend on the scores")
    masks = softmax.gates + [fill.seen for fill in without_fills(algebra.terms(score))[1]]
    roles = roles_of(axes, expansion.product, k + softmax.values, masks)
    dim, v_dim = ex.static(function.depth), ex.static(roles.columns.size)
    require(dim and v_dim, "a head's size is symbolic, or zero")
    require(max(dim or 0, v_dim or 0) <= MAX_DIM, f"a head is larger than {MAX_DIM}")
    require(
        0 not in map(ex.static, (function.keys, *axes.extents.values())),
        "it has no keys, or no queries",
    )

    def view(parts: list[Expr], columns: Expr, of_keys: bool) -> View:
        element = parts[0] if len(parts) == 1 else ex.cast(dtype, algebra.product(parts))
        places = (roles.of_keys if of_keys else roles.of_queries) | {DEPTH: COLUMN, KEY: QUERY}
        rows, heads = (
            (function.keys, roles.key_heads.size)
            if of_keys
            else (roles.queries.size, roles.heads.size)
        )
        shape = roles.batch.size, rows, heads, columns
        ranges = Ranges(tensors, dict(zip((BATCH, QUERY, HEAD, COLUMN), shape, strict=True)))
        return View(ranges.tidy(ex.substitute(element, places)), shape, ranges)

    values = softmax.values
    of_queries = roles.of_queries.keys() - roles.of_keys.keys()
    if shields := [shield for shield in softmax.shields if not ex.used(shield, of_queries)]:
        value = ex.cast(dtype, algebra.product(values))
        values = [tirx.if_then_else(ex.all_of(shields), value, ex.cast(dtype, 0))]
    views = {
        "q": view(q, function.depth, of_keys=False),
        "k": view(k, function.depth, of_keys=True),
        "v": view(values, roles.columns.size, of_keys=True),
        "out": view([out], roles.columns.size, of_keys=False),
    }
    own = {
        name: blocks.buffer(name, [*one.shape[:-1], round_up(int(one.shape[-1]), PIECE)], dtype)
        for name, one in views.items()
    }
    copies = {name: views.pop(name) for name in "qkv" if views[name].matrix is None}
    operands = ViewedOperands(own, 0, False, views)
    variant, second_pass = passes(
        operands, softmax._replace(score=algebra.terms(score)), roles, tensors
    )
    lengths = {"batch": operands.batch, "q_len": operands.q_len, "kv_len": operands.capacity}
    arguments = {name: ex.static(length) for name, length in lengths.items()}
    arguments |= {"heads": operands.heads, "kv_heads": operands.keys.heads, "dim": operands.dim}
    return Description(
        operands, variant, ATTENTION.name, {**arguments, "dtype": dtype}, copies, second_pass
    )
