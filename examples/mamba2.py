"""A Mamba-2 layer's scan: prefill a prompt, then decode from the state that it leaves."""

from typing import Any

import torch
from common import DEVICE, build, normal

from tirsched import tir_kernels

HEADS, DIM, STATE, PROMPT = 4, 64, 64, 100
layer: dict[str, Any] = {"heads": HEADS, "dim": DIM, "state": STATE, "softplus": True, "xbc": True}
prefill = build(tir_kernels.ssd(batch=1, seq=None, chunk=64, final_states=True, **layer))
step = build(tir_kernels.ssd_step(batch=1, **layer))

# x, B and C stay in the row that the input projection and the convolution wrote.
xbc, dt = normal(1, PROMPT + 3, HEADS * DIM + 2 * STATE), normal(1, PROMPT + 3, HEADS) - 4
a, d = -1 - 15 * torch.rand(HEADS, device=DEVICE), torch.ones(HEADS, device=DEVICE)


def scan(tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    y, state = normal(1, tokens, HEADS, DIM), torch.empty(1, HEADS, DIM, STATE, device=DEVICE)
    prefill(xbc[:, :tokens].clone(), dt[:, :tokens].clone(), a, d, y, state)
    return y, state


state, all_at_once = scan(PROMPT)[1], scan(PROMPT + 3)[0]
for t in range(PROMPT, PROMPT + 3):
    y = normal(1, HEADS, DIM)
    step(state, xbc[:, t].clone(), dt[:, t].clone(), a, d, y)
    torch.testing.assert_close(y, all_at_once[:, t], rtol=2e-3, atol=5e-3)
print(f"three steps after {PROMPT} tokens equal a longer prefill: right on {DEVICE}")
