"""Inputs and references for a mixture of experts, and for its routing."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tirsched._measure.references.subject import Subject
from tirsched._measure.references.weights import dequantize, random_weights


class Moe(Subject):
    def inputs(self) -> list[Tensor]:
        tokens, experts, top_k = (self.arguments[n] for n in ("tokens", "experts", "top_k"))
        logits = self.normal(tokens, max(experts, top_k)).float()
        best, ids = logits.topk(top_k)
        x, room = self.normal(tokens, self.arguments["hidden"]), self.workspace
        workspace = torch.full((room,), torch.nan, device=self.device)
        return [x, (ids % experts).int(), best.softmax(-1), *self.weights(), workspace]

    def weights(self) -> list[Tensor]:
        experts, hidden, inner = (self.arguments[n] for n in ("experts", "hidden", "inner"))
        stored, shapes = (
            (self.arguments["weights"], self.arguments["group"]),
            ((2 * inner, hidden), (hidden, inner)),
        )
        tensors = [t for shape in shapes for t in random_weights(self, *stored, experts, *shape)]
        return tensors + [self.normal(experts, n) for n, _ in shapes if self.arguments["bias"]]

    def named(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        weights = (
            "w_up up_scales w_down down_scales" if self.arguments["weights"] else "w_up w_down"
        )
        names = f"x ids gates {weights} {'up_bias down_bias' * self.arguments['bias']} workspace"
        return dict(zip(names.split(), inputs, strict=True))

    def matrix(
        self, tensors: dict[str, Tensor], name: str, expert: int, dtype: torch.dtype
    ) -> Tensor:
        own = [tensors[n][expert] for n in (f"w_{name}", f"{name}_scales") if n in tensors]
        return dequantize(own, dtype)

    def activated(self, both: Tensor) -> Tensor:
        interleaved, kind = self.arguments["interleaved"], self.arguments["activation"]
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        if kind == "clamped":
            gate = gate.clamp(max=7)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        if kind == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="none" if kind == "gelu" else "tanh") * up

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        tensors = self.named(inputs)

        def linear(name: str, x: Tensor, expert: int) -> Tensor:
            bias = tensors[f"{name}_bias"][expert].to(dtype) if self.arguments["bias"] else None
            return functional.linear(x, self.matrix(tensors, name, expert, dtype), bias)

        x, ids = tensors["x"].to(dtype), tensors["ids"]
        out = torch.zeros_like(x, dtype=torch.promote_types(dtype, torch.float32))
        for expert in set(ids.unique().tolist()) & set(range(self.arguments["experts"])):
            tokens, slots = torch.where(ids == expert)
            y = linear("down", self.activated(linear("up", x[tokens], expert)), expert)
            out.index_add_(0, tokens, y * tensors["gates"][tokens, slots, None].to(out.dtype))
        return [out.to(dtype)]

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        pairs = self.arguments["tokens"] * self.arguments["top_k"]
        return int(super().bytes_read(inputs) * min(pairs / self.arguments["experts"], 1))


class MoeRoute(Subject):
    def inputs(self) -> list[Tensor]:
        shape, dtype = (
            (self.arguments["tokens"], self.arguments["experts"]),
            self.arguments["dtype"],
        )
        logits, bias = (
            torch.randn(s, device=self.device, generator=self.generator) for s in (shape, shape[1:])
        )
        return [logits.to(getattr(torch, dtype)), *[bias / 10] * self.arguments["bias"]]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        given, logits = self.arguments, inputs[0].to(torch.promote_types(dtype, torch.float32))
        scores = logits.softmax(-1) if given["score"] == "softmax" else logits.sigmoid()
        ranks = (scores + inputs[1] if given["bias"] else logits).unflatten(
            1, (given["groups"], -1)
        )
        of_groups = ranks.sort(descending=True).values[..., : 1 + given["bias"]].sum(-1)
        kept = _best(of_groups, given["top_groups"]).sort().values
        members = torch.arange(given["experts"], device=self.device).view(given["groups"], -1)
        allowed = members[kept].flatten(1)
        ids = allowed.gather(1, _best(ranks.flatten(1).gather(1, allowed), given["top_k"]))
        gates = scores.gather(1, ids)
        if given["renormalize"]:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20 * (given["score"] == "sigmoid"))
        return [ids.int(), gates * (given["scale"] or 1)]


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:, :count]
