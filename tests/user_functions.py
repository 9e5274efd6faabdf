"""Products as users write them, each with its meaning in PyTorch."""

import torch
import tvm
from tvm import relax, te, tirx, topi
from tvm.script import tirx as T

from tirsched._measure.references.weights import dequantize


def _linear(x, w, accumulate="float32", name="matmul"):
    r = te.reduce_axis((0, x.shape[-1]), "r")

    def element(*at):
        return te.sum(x(*at[:-1], r).astype(accumulate) * w[at[-1], r].astype(accumulate), r)

    return te.compute((*x.shape[:-1], w.shape[0]), element, name=name)


def _rows(m):
    return tirx.Var("m", "int64") if m is None else m


def half_accumulator(m, n, k):
    x, w = te.placeholder((1, _rows(m), k), "float16"), te.placeholder((n, k), "float16")
    return te.create_prim_func([x, w, _linear(x, w, "float16")]), lambda x, w: x @ w.T


def bias_silu_residual(m, n, k):
    m = _rows(m)
    x, w = te.placeholder((1, m, k), "bfloat16"), te.placeholder((n, k), "bfloat16")
    bias, residual = te.placeholder((n,), "bfloat16"), te.placeholder((1, m, n), "bfloat16")
    y = topi.add(_linear(x, w), topi.cast(bias, "float32"))
    out = topi.add(topi.multiply(y, topi.sigmoid(y)), topi.cast(residual, "float32"))
    func = te.create_prim_func([x, w, bias, residual, topi.cast(out, "bfloat16")])
    return func, lambda x, w, bias, residual: torch.nn.functional.silu(x @ w.T + bias) + residual


def gated_in_half(m, n, k, dtype, gated):
    x, w, gate = (te.placeholder(shape, dtype) for shape in ((m, k), (n, k), (m, n)))
    y = _linear(x, w, dtype)
    return te.create_prim_func([x, w, gate, gated(y * topi.sigmoid(y), gate)])


def float32_output_with_logic(m, n, k):
    x, w = te.placeholder((_rows(m), k), "float16"), te.placeholder((n, k), "float16")
    y = _linear(x, w)

    def leaky(i, j):
        kept = tirx.any(tirx.Not(y[i, j] < 0), (j ^ 1) & 3 == 3)
        return tirx.if_then_else(kept, y[i, j], y[i, j] * 0.125)

    def meaning(x, w):
        y = x @ w.T
        return torch.where((y >= 0) | (torch.arange(n, device=y.device) % 4 == 2), y, y / 8)

    return te.create_prim_func([x, w, te.compute(y.shape, leaky)]), meaning


def float32_residual(m, n, k):
    m = _rows(m)
    x, w, residual = (
        te.placeholder((m, k), "float16"),
        te.placeholder((n, k), "float16"),
        te.placeholder((m, n), "float32"),
    )
    func = te.create_prim_func([x, w, residual, topi.add(residual, _linear(x, w))])
    return func, lambda x, w, residual: x @ w.T + residual


def transposed_weights_and_output(m, n, k):
    x, w = te.placeholder((_rows(m), k), "float16"), te.placeholder((k, n), "float16")
    out = topi.cast(topi.transpose(_linear(x, topi.transpose(w))), "float16")
    return te.create_prim_func([x, w, out]), lambda x, w: (x @ w).T


def _q4(n, k):
    words, scales = te.placeholder((n, k // 8), "uint32"), te.placeholder((n, k // 32), "float16")

    def level(j, c):
        shift = c.astype("uint32") % tirx.const(8, "uint32") * tirx.const(4, "uint32")
        return ((words[j, c // 8] >> shift) & tirx.const(15, "uint32")).astype("float16")

    levels = te.compute((n, k), level, name="compute")
    w = te.compute(
        (n, k), lambda j, c: (levels[j, c] - tirx.const(7, "float16")) * scales[j, c // 32]
    )
    return words, scales, w


def _times_q4(words, scales, x):
    return x @ dequantize([words, scales.half()], torch.half).to(x).T


def dequantised(m, n, k):
    x, (words, scales, w) = te.placeholder((1, _rows(m), k), "float16"), _q4(n, k)
    return te.create_prim_func([words, scales, x, _linear(x, w, "float16")]), _times_q4


def dequantised_with_residual(m, n, k):
    """Two axes of rows, and an epilogue that tells rows from columns."""
    x = te.placeholder((2, _rows(m), k), "float16")
    words, scales, w = _q4(n, k)
    bias, residual = te.placeholder((n,), "float32"), te.placeholder((*x.shape[:2], n), "float16")
    out = topi.cast(_linear(x, w) + bias + topi.cast(residual, "float32"), "float16")
    return (
        te.create_prim_func([words, scales, x, bias, residual, out]),
        lambda words, scales, x, bias, residual: _times_q4(words, scales, x) + bias + residual,
    )


def scaled_activations(m, n, k):
    x, w = te.placeholder((_rows(m), k), "float32"), te.placeholder((n, k), "float16")
    gain = te.placeholder((k,), "float32")
    out = topi.cast(_linear(topi.exp(topi.multiply(x, gain)), w), "float16")
    return te.create_prim_func([x, gain, w, out]), lambda x, gain, w: (x * gain).exp() @ w.T


def batched(m, n, k):
    x, w = te.placeholder((9, _rows(m), k), "float16"), te.placeholder((9, k, n), "float16")
    return te.create_prim_func([x, w, topi.nn.batch_matmul(x, w, transpose_b=False)]), torch.matmul


def script(m, n, k):
    m = _rows(m)

    @T.prim_func(s_tir=True)
    def main(
        W: T.Buffer((n, k), "float16"),
        X: T.Buffer((m, k), "float16"),
        Y: T.Buffer((m, n), "float16"),
    ):
        for c, j, i in T.grid(k, n, m):
            with T.sblock("anything"):
                vc, vj, vi = T.axis.remap("RSS", [c, j, i])
                with T.init():
                    Y[vi, vj] = T.float16(0)
                Y[vi, vj] = W[vj, vc] * X[vi, vc] + Y[vi, vj]

    return main, lambda w, x: x @ w.T


PRODUCTS = [
    half_accumulator,
    bias_silu_residual,
    float32_output_with_logic,
    float32_residual,
    transposed_weights_and_output,
    dequantised,
    scaled_activations,
    batched,
    script,
]


def legalized(operator, *shapes, dtype="float16"):
    """The function that Relax makes of an operator."""
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"in{i}", relax.TensorType(s, dtype)) for i, s in enumerate(shapes)]
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit(operator(*inputs)))
    mod = relax.transform.LegalizeOps()(builder.get())
    func = next(f for f in mod.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    return func.with_attr("global_symbol", "main")
