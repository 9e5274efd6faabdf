"""Reads attention in the loops of `tir_kernels`, whose statement for the score may be edited."""

import itertools
from collections.abc import Iterator
from typing import Any

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention import places
from tirsched.schedules.analysis.attention.description import Description, Variant
from tirsched.schedules.analysis.attention.mask import Mask
from tirsched.schedules.analysis.attention.places import (
    BATCH,
    HEAD,
    KEY,
    MEAN,
    PRODUCT,
    QUERY,
    Ranges,
)
from tirsched.schedules.analysis.attention.score import read_score
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.labels import Label, claimed_label, is_made_by, verified_label
from tirsched.tir_kernels._attention.cache import CACHE_ATTENTION, cache_meaning
from tirsched.tir_kernels._attention.latent import LATENT_ATTENTION
from tirsched.tir_kernels._attention.meaning import POSITIONS, Attention
from tirsched.tir_kernels._attention.spec import ATTENTION, PAGED_ATTENTION
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._spec import KERNELS


def match_loops(func: tirx.PrimFunc) -> Description | None:
    """`None` if `func` neither has those loops nor claims to."""
    if label := verified_label(func, CACHE_ATTENTION):
        meaning = cache_meaning(label.arguments, list(func.params))
        lengths = {"batch": None, "q_len": None if meaning.packed else 1, "kv_len": None}
        options = {"causal": True, "packed": meaning.packed, "lse": True}
        like = PAGED_ATTENTION if meaning.keys.page else ATTENTION
        return _described(meaning, Label(like.name, label.arguments | lengths | options))
    if label := verified_label(func, LATENT_ATTENTION):
        return _described(
            Attention.of(LATENT_ATTENTION.declared(label.arguments, func.params)), label
        )
    claimed, statement = claimed_label(func, ATTENTION, PAGED_ATTENTION), _score_statement(func)
    for kernel, given in itertools.chain([claimed] if claimed else [], _guesses(func, statement)):
        spec = KERNELS[kernel]
        if is_made_by(func, spec, given, _without_score):
            label = Label(kernel, spec.checked(given))
            meaning = Attention.of(spec.declared(label.arguments, func.params))
            edited = not is_made_by(func, spec, given)
            return _described(meaning, label, _edited(func, statement, meaning) if edited else None)
    if claimed:
        raise Declined(f"it is no longer the {claimed.kernel} that tir_kernels made")
    return None


def _described(attention: Attention, label: Label, edited: Expr | None = None) -> Description:
    sequence = attention.sequence(ex.i32(BATCH))
    if attention.packed:
        sequence = sequence._replace(queries=ex.i32(places.QUERIES))
    if attention.keys.is_ragged:
        sequence = sequence._replace(keys=ex.i32(places.KEYS))
    pair, ranges = (
        (sequence, HEAD, ex.i32(QUERY), KEY),
        Ranges.in_kernel(attention, attention.tensors.values()),
    )
    score = attention.score(PRODUCT, pair, guarded=False) if edited is None else edited
    mask = Mask(
        *attention.visible(sequence, ex.i32(QUERY)),
        causal=attention.causal,
        window=attention.window,
    )
    variant = Variant(
        ranges,
        read_score(score, ranges, ex.scalars([attention.scale])),
        mask.narrowed(attention.conditions(pair, guarded=False), ranges, not attention.packed),
        sink=f32(at(attention["sinks"], HEAD)) if "sinks" in attention else None,
        result=None if (result := attention.result(MEAN, HEAD)) is MEAN else result,
    )
    return Description(attention, variant, *label)


def _score_statement(func: tirx.PrimFunc) -> tirx.BufferStore | None:
    """It follows the loop that sums a query's product with a key."""
    for steps in ex.find(func.body, tirx.SeqStmt):
        if [type(step) for step in steps.seq][:3] == [tirx.BufferStore, tirx.For, tirx.BufferStore]:
            return steps.seq[2]
    return None


def _without_score(func: tirx.PrimFunc) -> tirx.Stmt:
    """With its loops' extents simplified, as TVMScript's parser has them."""

    def simplified(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, ex.simplify(loop.extent), loop.kind, loop.body)

    body = ex.replace(func.body, tirx.BufferStore, {_score_statement(func): tirx.Evaluate(0)})
    return ex.rewrite(body, tirx.For, simplified)


def _loops_around(func: tirx.PrimFunc, statement: tirx.Stmt) -> list[tirx.For]:
    """The innermost first."""
    loops = ex.find(func.body, tirx.For)
    return [loop for loop in loops if statement in set(ex.find(loop, tirx.BufferStore))]


def _edited(func: tirx.PrimFunc, statement: tirx.BufferStore, attention: Attention) -> Expr:
    own = tirx.BufferLoad(statement.buffer, statement.indices)
    score = ex.replace_load(statement.value, own, PRODUCT)
    inputs = set(func.params) - {*attention.outputs, attention["workspace"]}
    require(set(ex.buffers_of(score)) <= inputs, "its score reads what the softmax has written")
    j, head, i, b = (loop.loop_var for loop in _loops_around(func, statement))
    first = attention.visible(attention.sequence(b), i)[0]
    score = ex.substitute(score, {j: ex.i32(KEY) - first})
    return ex.substitute(score, {head: ex.i32(HEAD), i: ex.i32(QUERY), b: ex.i32(BATCH)})


def _guesses(func: tirx.PrimFunc, statement: tirx.Stmt | None) -> Iterator[Label]:
    """Over whole sequences no loop's bounds are data, so the function itself tells enough."""
    shapes = [[*map(ex.static, getattr(tensor, "shape", ()))] for tensor in func.params]
    loops = [] if statement is None else _loops_around(func, statement)
    if len(loops) != 4 or len(shapes) < 5 or [*map(len, shapes[:3])] != [4] * 3:
        return
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, _), (*_, v_dim) = shapes[:3]
    given: dict[str, Any] = {"batch": batch, "q_len": q_len, "kv_len": kv_len, "heads": heads}
    given |= {"kv_heads": kv_heads, "dim": dim, "v_dim": None if v_dim == dim else v_dim}
    given |= {"dtype": str(func.params[0].dtype), "lse": len(shapes[-1]) == 3}
    for tensor, shape in list(zip(func.params, shapes, strict=True))[3 : -2 - given["lse"]]:
        dtype = str(getattr(tensor, "dtype", ""))
        if len(shape) == 4:
            letters = zip(shape, ("b", "h" if shape[1] == heads else "g", "q", "k"), strict=True)
            given["mask" if dtype == "bool" else "bias"] = "".join(
                "1" if n == 1 else a for n, a in letters
            )
        else:
            given["sinks"] = dtype == "float32" or dtype
    starts = [node.a for node in ex.find(loops[0], tirx.Max) if ex.dtype_of(node) == "int32"]
    windows = {1} | {abs(int(number)) + 1 for number in ex.find(starts, tirx.IntImm)}
    for window, causal in itertools.product([None, *sorted(windows)], [False, *POSITIONS]):
        yield Label(ATTENTION.name, given | {"window": window, "causal": causal})
