"""Inputs and references for the GEMV kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject


def dequantize_q4(words: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = words.view(torch.uint8)
    levels = torch.stack([pairs & 15, pairs >> 4], dim=-1).to(dtype) - 7
    return (levels.reshape(*scales.shape, -1) * scales.to(dtype)[..., None]).flatten(-2)


class _Weighted(Subject):
    def _weights(self, *leading: int) -> list[Tensor]:
        n, k, group = self.arguments["n"], self.arguments["k"], self.arguments.get("group")
        if group is None:
            shape = (k, n) if self.arguments.get("layout") == "kn" else (n, k)
            return [self.normal(*leading, *shape, scale=k**-0.5)]
        pairs = torch.empty((*leading, n, k // 2), dtype=torch.uint8, device=self.device)
        scales = (self.normal(*leading, n, k // group, scale=0.2) + 1) * (k**-0.5 / 4)
        scales *= self.normal(*scales.shape).sign()  # so that the weights' mean is zero
        return [pairs.random_(0, 256, generator=self.generator).view(torch.uint32), scales]

    def matrix(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The weights as [k, n]."""
        if len(weights) == 2:
            return dequantize_q4(weights[0], weights[1], dtype).T
        return (
            weights[0].to(dtype) if self.arguments.get("layout") == "kn" else weights[0].to(dtype).T
        )


class Gemv(_Weighted):
    def inputs(self) -> list[Tensor]:
        return [self.normal(self.arguments["m"], self.arguments["k"]), *self._weights()]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [inputs[0].to(dtype) @ self.matrix(inputs[1:], dtype)]


class MoeGemv(_Weighted):
    def inputs(self) -> list[Tensor]:
        experts, top_k = self.arguments["experts"], self.arguments["top_k"]
        order = torch.randperm(experts, generator=self.generator, device=self.device)
        ids = order.repeat(top_k)[None, :top_k].int().contiguous()
        x = self.normal(self.arguments["x_rows"], self.arguments["k"])
        return [x, *self._weights(experts), ids]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, *weights, ids = inputs
        out = torch.zeros(ids.numel(), self.arguments["n"], dtype=dtype, device=self.device)
        for row, expert in enumerate(ids[0].tolist()):
            if 0 <= expert < self.arguments["experts"]:
                matrix = self.matrix([tensor[expert] for tensor in weights], dtype)
                out[row] = x[row % len(x)].to(dtype) @ matrix
        return [out]

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        share = min(self.arguments["top_k"] / self.arguments["experts"], 1)
        return int(super().bytes_read(inputs) * share)
