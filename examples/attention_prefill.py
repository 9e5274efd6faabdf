"""Causal prefill with grouped heads. One build serves every batch and length."""

import torch
from common import DEVICE, build, exact_attention, normal

from tirsched import schedules, tir_kernels

func = tir_kernels.attention(
    batch=None, q_len=None, kv_len=None, heads=8, kv_heads=2, dim=64, causal=True
)
kernel = build(func)
workspace = torch.empty(
    schedules.workspace_size(func, batch=2, q_len=512, kv_len=512), device=DEVICE
)

for batch, length in ((2, 300), (1, 77)):
    q, k, v = (normal(batch, length, heads, 64) for heads in (8, 2, 2))
    out = torch.empty_like(q)
    kernel(q, k, v, workspace, out)
    causal = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    torch.testing.assert_close(out.double(), exact_attention(q, k, v, causal), rtol=0, atol=3e-3)
    print(f"{batch} x {length} tokens: right on {DEVICE}")
