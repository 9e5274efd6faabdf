"""Decoding over a paged cache. Each call appends the new token's key and value, then attends."""

import torch
from common import DEVICE, build, exact_attention, normal

from tirsched import schedules, tir_kernels

BATCH, HEADS, KV_HEADS, DIM, PAGE, PAGES_EACH = 3, 28, 4, 128, 16, 64
func = tir_kernels.paged_attention(
    batch=BATCH,
    q_len=1,
    kv_len=PAGE * PAGES_EACH,
    heads=HEADS,
    kv_heads=KV_HEADS,
    dim=DIM,
    page=PAGE,
    append=True,
)
kernel, workspace = build(func), torch.empty(schedules.workspace_size(func), device=DEVICE)
pages = normal(BATCH * PAGES_EACH, 2, KV_HEADS, PAGE, DIM)
table = torch.randperm(len(pages), dtype=torch.int32, device=DEVICE).view(BATCH, -1)
lengths = torch.tensor([1000, 15, 0], dtype=torch.int32, device=DEVICE)

for step in range(3):
    q, new_k, new_v = (normal(BATCH, 1, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out = torch.empty_like(q)
    lengths += 1  # a length counts the token that is being appended
    kernel(q, pages, table, lengths, new_k, new_v, workspace, out)

    for b, length in enumerate(lengths.tolist()):
        k, v = pages[table[b]].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]
        assert torch.equal(k[-1], new_k[b, 0])
        exact = exact_attention(q[b], k, v, torch.ones(1, length, dtype=torch.bool, device=DEVICE))
        torch.testing.assert_close(out[b].double(), exact, rtol=0, atol=3e-3)
    print(f"step {step}, lengths {lengths.tolist()}: right on {DEVICE}")
