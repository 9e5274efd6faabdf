"""The attention of `tir_kernels` as steps, so that what surrounds it can be fused in."""

import math
from collections.abc import Mapping

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched._graph.kernel import Kernel, Step
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.labels import verified_label
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._attention.spec import ATTENTION

_LEFT_ALONE = ("packed", "split", "lse", "sinks", "score_mod", "mask_mod")


def read_attention(func: tirx.PrimFunc, sizes: Mapping[Var, Expr]) -> Kernel:
    label = verified_label(func, ATTENTION)
    if label is None or any(label.arguments[name] for name in _LEFT_ALONE):
        raise Declined("it is not plain attention")
    require(all(hasattr(parameter, "shape") for parameter in func.params), "it takes a number")
    own = {
        old: blocks.buffer(old.name, ex.substitute(old.shape, sizes), str(old.dtype))
        for old in func.params
    }
    require(0 not in (ex.static(n) for t in [*own.values()][:3] for n in t.shape), "it is empty")
    attention = Attention.of(ATTENTION.declared(label.arguments, [*own.values()]))
    q, k, v = (attention[name] for name in "qkv")
    b, i, h, j, d = map(blocks.index_var, "bihjd")
    rows, keys = dict(zip((b, i, h), list(q.shape)[:3], strict=True)), {j: k.shape[1]}
    zero, hidden = (tirx.const(number, "float32") for number in (0, -math.inf))
    steps: list[Step] = []

    def reduced(
        name: str,
        axes: dict[Var, Expr],
        over: dict[Var, Expr],
        term: Expr,
        combine: type = tirx.Add,
    ) -> Expr:
        total, buffer = Var("total", "float32"), blocks.buffer(name, [*axes.values()], "float32")
        start = zero if combine is tirx.Add else hidden
        steps.append(Step(buffer, (*axes,), combine(total, term), over, total, start))
        return buffer[(*axes,)]

    def of_keys(tensor: tirx.Buffer) -> Expr:
        return ex.cast("float32", tensor[b, j, h // attention.group, d])

    term = ex.cast("float32", q[b, i, h, d]) * of_keys(k)
    product = reduced("products", rows | keys, {d: q.shape[-1]}, term)
    sequence = attention.sequence(ex.i32(b))._replace(queries=q.shape[1], keys=k.shape[1])
    pair, (first, end) = (sequence, h, i, j), attention.visible(sequence, i)
    seen = [j >= ex.widened(first), j < ex.widened(end), *attention.conditions(pair)]
    score = tirx.Select(ex.all_of(seen), attention.score(product, pair), hidden)
    weight = tirx.exp(score - reduced("largest", rows, keys, score, tirx.Max))
    total = reduced("total", rows, keys, weight)
    columns = rows | {d: v.shape[-1]}
    mean = reduced("values", columns, keys, weight * of_keys(v)) / total
    out = Step.over("out", columns, ex.cast(attention.dtype, tirx.Select(total > zero, mean, zero)))
    return Kernel("attention", (*own.values(),)[:-2], (*steps,), (out,), is_product=True)
