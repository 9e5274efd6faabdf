"""A mask and a bias that are computed at run time. Tiles that the mask removes are skipped."""

import torch
from common import DEVICE, build, exact_attention, normal

from tirsched import schedules, tir_kernels

LENGTH, HEADS, KV_HEADS, DIM = 768, 4, 2, 64
# The mask is [1, 1, q, k]. The bias is [batch, kv_heads, 1, k]: how much each key matters.
func = tir_kernels.attention(
    batch=1,
    q_len=LENGTH,
    kv_len=LENGTH,
    heads=HEADS,
    kv_heads=KV_HEADS,
    dim=DIM,
    mask="11qk",
    bias="bg1k",
)
q, k, v = (normal(1, LENGTH, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
position = torch.arange(LENGTH, device=DEVICE)
behind = position[:, None] - position
mask = ((behind >= 0) & ((behind < 128) | (position < 4)))[None, None]  # a window, and four sinks
bias, out = normal(1, KV_HEADS, 1, LENGTH), torch.empty_like(q)

workspace = torch.empty(schedules.workspace_size(func), device=DEVICE)
build(func)(q, k, v, mask, bias, workspace, out)

combined = bias.double().repeat_interleave(HEADS // KV_HEADS, 1).where(mask, -torch.inf)
torch.testing.assert_close(out.double(), exact_attention(q, k, v, combined), rtol=0, atol=3e-3)
print(f"{mask.float().mean():.0%} of the scores are kept: right on {DEVICE}")
