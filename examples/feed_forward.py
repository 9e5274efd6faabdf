"""A layer's products, dense or as a mixture of experts, in float16 or with int4 weights."""

from typing import Any

import torch
from language_model import DTYPE, product
from tvm.relax.frontend import nn

from tirsched import relax_ops, tir_kernels

GROUP = 32


def quantized(weights: torch.Tensor) -> list[torch.Tensor]:
    return [*map(torch.from_numpy, tir_kernels.quantize_q4(weights.cpu().numpy(), group=GROUP))]


class Linear(nn.Module):
    def __init__(self, k: int, n: int, int4: bool, *experts: int) -> None:
        words, dtype = (k // 8, "uint32") if int4 else (k, DTYPE)
        self.weight = nn.Parameter((*experts, n, words), dtype)
        self.scales = nn.Parameter((*experts, n, k // GROUP), DTYPE) if int4 else None

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        if self.scales is None:
            return product(x, self.weight).astype(DTYPE)
        return relax_ops.gemv_q4(x, self.weight, self.scales)


class Gated(nn.Module):
    def __init__(self, config: Any, int4: bool) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate, self.up = Linear(hidden, inner, int4), Linear(hidden, inner, int4)
        self.down = Linear(inner, hidden, int4)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.down(nn.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, config: Any, int4: bool) -> None:
        hidden, experts = config.hidden_size, config.num_experts
        inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        self.top_k = config.num_experts_per_tok
        self.renormalize = getattr(config, "norm_topk_prob", True)
        self.router = nn.Parameter((experts, hidden), DTYPE)
        self.up = Linear(hidden, 2 * inner, int4, experts)
        self.down = Linear(inner, hidden, int4, experts)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        logits, up, down = product(x, self.router), self.up, self.down
        ids, gates = relax_ops.moe_route(logits, self.top_k, renormalize=self.renormalize)
        return relax_ops.moe(
            x, ids, gates, up.weight, down.weight, up_scales=up.scales, down_scales=down.scales
        )
