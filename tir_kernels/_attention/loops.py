"""Attention as plain loops: for each query, a running softmax over the keys that it sees."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._attention.keys import Row, Sequence
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._indexing import Keep, at, f32
from tirsched.tir_kernels._loops import assign, clear, each, function, in_order, scratch, when

LOWEST = -3.4028234663852886e38  # finite, so that a row without keys makes no inf - inf


def plain_attention(attention: Attention) -> tirx.PrimFunc:
    state, sums = scratch("state", 4), scratch("sums", attention.v_dim)
    score, largest, previous, total = (state[index] for index in range(4))
    dim, v_dim, zero = attention.dim, attention.v_dim, tirx.const(0, "float32")
    keys = attention.keys

    def add_key(sequence: Sequence, i: Expr, head: Expr, j: Expr) -> Stmt:
        key, value = (keys.row(t, sequence, j, head // attention.group) for t in "kv")
        pair = sequence, head, i, j
        weight, kept = tirx.exp(score - largest), tirx.exp(previous - largest)

        def add_term(d: Expr) -> Stmt:
            return assign(score, score + attention.term(pair, key, d))

        def add_value(d: Expr) -> Stmt:
            return assign(sums[d], sums[d] * kept + weight * keys.value(value(d)))

        steps = in_order(
            assign(score, zero),
            each("d", dim, add_term),
            assign(score, attention.score(score, pair)),
            assign(previous, largest),
            assign(largest, tirx.max(largest, score)),
            assign(total, total * kept + weight),
            each("d", v_dim, add_value),
        )
        conditions = attention.conditions(pair)
        return when(tirx.all(*conditions), steps) if conditions else steps

    def attend(sequence: Sequence, i: Expr, head: Expr) -> Stmt:
        first, end = attention.visible(sequence, i)

        def store(d: Expr) -> Stmt:
            mean = sums[d] * tirx.Select(total > 0, 1 / total, zero)
            out = attention.of_query("out", sequence, i, head, d)
            return assign(out, attention.result(mean, head).astype(attention.dtype))

        lowest = tirx.const(LOWEST, "float32")
        # A sink is a first key, whose value is zero.
        sink = f32(at(attention["sinks"], head)) if "sinks" in attention else None
        steps = [
            assign(largest, lowest if sink is None else tirx.max(sink, lowest)),
            assign(total, zero if sink is None else tirx.exp(sink - largest)),
            each("d", v_dim, lambda d: assign(sums[d], zero)),
            each("j", end - first, lambda j: add_key(sequence, i, head, first + j)),
            each("d", v_dim, store),
        ]
        if "lse" in attention:
            lse = attention.of_query("lse", sequence, i, head)
            steps.append(assign(lse, attention.stored_lse(largest + tirx.log(total))))
        return in_order(*steps)

    def copy(target: Row, source: Row, stored: Keep) -> Stmt:
        size = int(source(0).source.shape[-1])
        return each("d", size, lambda d: assign(target(d), stored(source(d))))

    def append(sequence: Sequence, i: Expr, head: Expr) -> Stmt:
        return attention.append(sequence, i, head, copy)

    def for_queries(heads: int, work: Callable[[Sequence, Expr, Expr], Stmt]) -> Stmt:
        def for_sequence(b: Expr) -> Stmt:
            sequence = attention.sequence(b)
            return each(
                "i", sequence.queries, lambda i: each("h", heads, lambda h: work(sequence, i, h))
            )

        return each("b", attention.batch, for_sequence)

    stages = [for_queries(attention.keys.heads, append)] if "new_k" in attention else []
    stages += map(clear, attention.outputs if attention.zeroed else [])
    body = in_order(*attention.checks, *stages, for_queries(attention.heads, attend))
    return function(attention.parameters, [state, sums], body)
