"""Inputs and references for the GEMM kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject
from tirsched._measure.references.weights import dequantize, random_weights


def by_group(x: Tensor, w: Tensor, counts: Tensor) -> Tensor:
    """Each group's rows times its `w[group, k, n]`."""
    out, first = x.new_zeros(len(x), w.shape[-1]), 0
    for weights, count in zip(w, counts.clamp_min(0).tolist(), strict=True):
        out[first : first + count] = x[first : first + count] @ weights
        first += count
    return out


class _Dense(Subject):
    def _weights(self, *leading: int) -> Tensor:
        shape = [self.arguments[axis] for axis in self.arguments["layout"]]
        return self.normal(*leading, *shape, scale=self.arguments["k"] ** -0.5)

    def right(self, w: Tensor) -> Tensor:
        return w if self.arguments["layout"] == "kn" else w.mT


class Gemm(_Dense):
    def inputs(self) -> list[Tensor]:
        batch = [] if self.arguments["batch"] == 1 else [self.arguments["batch"]]
        m, n, k, kind = (self.arguments[name] for name in (*"mnk", "weights"))
        x = self.normal(*batch, m, k)
        return (
            [x, *random_weights(self, kind, 0, *batch, n, k)]
            if kind
            else [x, self._weights(*batch)]
        )

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [inputs[0].to(dtype) @ self.right(dequantize(inputs[1:], dtype))]


class GroupedGemm(_Dense):
    def inputs(self) -> list[Tensor]:
        groups, m = self.arguments["groups"], self.arguments["m"]
        counts = torch.full((groups,), m, dtype=torch.int32, device=self.device)
        return [self.normal(groups * m, self.arguments["k"]), self._weights(groups), counts]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, w, counts = inputs
        return [by_group(x.to(dtype), self.right(w.to(dtype)), counts)]
