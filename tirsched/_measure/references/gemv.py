"""Inputs and references for the GEMV kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject
from tirsched._measure.references.weights import dequantize, random_weights


class _Weighted(Subject):
    def _weights(self, *leading: int) -> list[Tensor]:
        n, k, group = self.arguments["n"], self.arguments["k"], self.arguments.get("group")
        if group is None:
            shape = (k, n) if self.arguments.get("layout") == "kn" else (n, k)
            return [self.normal(*leading, *shape, scale=k**-0.5)]
        return random_weights(self, "q4", group, *leading, n, k)

    def matrix(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The weights as [k, n]."""
        if len(weights) == 2:
            return dequantize(weights, dtype).T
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
