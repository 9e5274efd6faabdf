"""Inputs, references and peers for the GEMM kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.subject import Call, Subject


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

    def _right(self, w: Tensor) -> Tensor:
        return w if self.arguments["layout"] == "kn" else w.mT


class Gemm(_Dense):
    def inputs(self) -> list[Tensor]:
        batch = [] if self.arguments["batch"] == 1 else [self.arguments["batch"]]
        return [
            self.normal(*batch, self.arguments["m"], self.arguments["k"]),
            self._weights(*batch),
        ]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [inputs[0].to(dtype) @ self._right(inputs[1].to(dtype))]

    def peers(self) -> list[tuple[str, Call]]:
        return [("cublas", lambda x, w, out: torch.matmul(x, self._right(w), out=out))]


class GroupedGemm(_Dense):
    def inputs(self) -> list[Tensor]:
        groups, m = self.arguments["groups"], self.arguments["m"]
        counts = torch.full((groups,), m, dtype=torch.int32, device=self.device)
        return [self.normal(groups * m, self.arguments["k"]), self._weights(groups), counts]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, w, counts = inputs
        return [by_group(x.to(dtype), self._right(w.to(dtype)), counts)]

    def peers(self) -> list[tuple[str, Call]]:
        groups, m = self.arguments["groups"], self.arguments["m"]
        if self.dtype != torch.bfloat16:  # PyTorch's grouped product has no other type

            def batched(x: Tensor, w: Tensor, counts: Tensor, out: Tensor) -> None:
                torch.bmm(x.view(groups, m, -1), self._right(w), out=out.view(groups, m, -1))

            return [("cublas", batched)]
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=self.device) * m
        return [
            ("torch-grouped", lambda x, w, counts, out: torch._grouped_mm(x, self._right(w), ends))
        ]
