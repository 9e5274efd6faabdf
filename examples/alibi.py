"""ALiBi attention, written plainly in te. The rules read it, and make one fused kernel of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from common import DEVICE, build, exact_attention, normal
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from tvm import te, tirx

B, S, H, D = (4, 4096, 16, 128) if DEVICE == "cuda" else (1, 128, 4, 32)


def alibi() -> tirx.PrimFunc:
    q, k, v = (te.placeholder((B, S, H, D), "float16", name) for name in "qkv")
    slopes = te.placeholder((H,), "float32", "slopes")
    d, r, t, u = (te.reduce_axis((0, size)) for size in (D, S, S, S))

    def score(b: Any, h: Any, i: Any, j: Any) -> Any:
        biased = dots[b, h, i, j] / math.sqrt(D) + slopes[h] * (j - i)
        return tirx.if_then_else(j <= i, biased, -math.inf)

    q32, k32, v32 = (one.astype("float32") for one in (q, k, v))
    dots = te.compute((B, H, S, S), lambda b, h, i, j: te.sum(q32[b, i, h, d] * k32[b, j, h, d], d))
    scores = te.compute(dots.shape, score)
    top = te.compute((B, H, S), lambda b, h, i: te.max(scores[b, h, i, r], r))
    exps = te.compute(dots.shape, lambda b, h, i, j: te.exp(scores[b, h, i, j] - top[b, h, i]))
    total = te.compute(top.shape, lambda b, h, i: te.sum(exps[b, h, i, t], t))
    sums = te.compute(q.shape, lambda b, i, h, c: te.sum(exps[b, h, i, u] * v32[b, u, h, c], u))
    out = te.compute(q.shape, lambda b, i, h, c: sums[b, i, h, c] / total[b, h, i])
    return te.create_prim_func([q, k, v, slopes, out.astype("float16")])


def microseconds(call: Callable[[], object], calls: int = 20) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls


kernel = build(alibi())
q, k, v, out = (normal(B, S, H, D) for _ in range(4))
slopes = 2 ** (-8 / H * torch.arange(1, H + 1, device=DEVICE))
kernel(q, k, v, slopes, out)

ahead = torch.arange(S, device=DEVICE) - torch.arange(S, device=DEVICE)[-128:, None]
bias = (slopes.double()[:, None, None] * ahead).where(ahead <= 0, -torch.inf)
exact = exact_attention(q[:, -128:], k, v, bias)  # of the last queries
torch.testing.assert_close(out[:, -128:].double(), exact, rtol=0, atol=3e-3)
print(f"right on {DEVICE}")

if DEVICE == "cuda":
    flex = torch.compile(flex_attention)
    causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, S, S, DEVICE)
    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def biased(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + slopes[h] * (j - i)

    ours = microseconds(lambda: kernel(q, k, v, slopes, out))
    theirs = microseconds(lambda: flex(*by_head, biased, causal))
    print(f"{torch.cuda.get_device_name()}: {ours:.0f} us, and FlexAttention {theirs:.0f} us")
