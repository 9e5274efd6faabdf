"""Inputs and references for the gated delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tirsched._measure.references.scan import Tensors, ragged_batches, with_pool
from tirsched._measure.references.subject import Subject

_CHUNK = 64


class GatedDelta(Subject):
    def _names(self) -> list[str]:
        given = self.arguments | {"offsets": self.arguments.get("packed")}
        added = [n for n in ("initial_states", "lengths", "slots", "offsets") if given.get(n)]
        return ["state"] * ("seq" not in given) + ["q", "k", "v", "g", "beta", *added]

    def named(self, tensors: Sequence[Tensor]) -> Tensors:
        return dict(zip(self._names(), tensors, strict=False))

    def _state_shape(self) -> list[int]:
        given = self.arguments
        return [given["batch"], given["heads"], given["dim"], given["v_dim"] or given["dim"]]

    def inputs(self) -> list[Tensor]:
        given, (batch, heads, dim, v_dim) = self.arguments, self._state_shape()
        seq = given.get("seq", 1)
        row = [batch * seq] if given.get("packed") else [batch, seq][: 1 + ("seq" in given)]
        q, k = (self.normal(*row, given["key_heads"], dim) for _ in "qk")
        g, beta = (self.normal(*row, heads).float() for _ in "gb")
        numbers = torch.arange(batch + 1, dtype=torch.int32, device=self.device)
        made = {
            "q": q if given["l2norm"] else functional.normalize(q, dim=-1),
            "k": k if given["l2norm"] else functional.normalize(k, dim=-1),
            "v": self.normal(*row, heads, v_dim),
            "g": (functional.logsigmoid(g) / 16).to(getattr(torch, given["g_dtype"])),
            "beta": beta.sigmoid().to(getattr(torch, given["beta_dtype"] or given["dtype"])),
            "lengths": torch.full_like(numbers[1:], seq),
            "slots": numbers[:-1].flip(0),
            "offsets": numbers * seq,
        }
        return [
            made[name] if name in made else self.normal(*self._state_shape(), scale=0.2).float()
            for name in self._names()
        ]

    def fresh(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].clone(), *inputs[1:]]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """In float64 it is the recurrence, token by token. In 16 bits it is the chunked form."""
        given, tensors = self.arguments, self.named(inputs)
        wide = torch.promote_types(dtype, torch.float32)
        out = torch.zeros(tensors["v"].shape, dtype=dtype, device=self.device)
        states = torch.zeros(self._state_shape(), dtype=wide, device=self.device)
        start, served = with_pool(tensors)
        states += start
        for sequences, tokens in ragged_batches(tensors, "seq" in given):
            q, k, v, g, beta = (tensors[n][tokens].to(wide) for n in ("q", "k", "v", "g", "beta"))
            if given["l2norm"]:
                q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q, k = (x.repeat_interleave(given["heads"] // given["key_heads"], 2) for x in (q, k))
            by_head = (x.transpose(1, 2) for x in (q.to(dtype), k.to(dtype), v.to(dtype), g, beta))
            method = _recurrence if dtype == torch.float64 else _chunked
            y = method(states[sequences], *by_head) * (given["scale"] or given["dim"] ** -0.5)
            out[tokens] = y.transpose(1, 2)
        out[~served] = 0
        return [out, states][: 1 + bool(given.get("final_states"))]


def _recurrence(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    y, kept = torch.empty_like(v), g.exp()[..., None]
    for t in (slice(t, t + 1) for t in range(v.shape[2])):
        state *= kept[:, :, t]
        state.addcmul_(k[:, :, t].mT, beta[:, :, t, None] * (v[:, :, t] - k[:, :, t] @ state))
        y[:, :, t] = q[:, :, t] @ state
    return y


def _chunked(state: Tensor, *series: Tensor) -> Tensor:
    """With products in 16 bits, and the triangular solve in float32."""
    outputs = []
    for q, k, v, g, beta in zip(*(x.split(_CHUNK, 2) for x in series), strict=True):
        if not g.numel():
            return v
        sums, rounded = g.double().clamp_min(-1000).cumsum(-1)[..., None], state.to(v.dtype)
        between, since = (sums - sums.mT).tril().exp().tril().float(), sums.exp().float()
        system = (k @ k.mT * between * beta[..., None]).tril(-1)
        identity = torch.eye(g.shape[-1], device=g.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        u = inverse.to(v.dtype) @ (beta[..., None] * (v - since * (k @ rounded))).to(v.dtype)
        outputs.append((since * (q @ rounded)).to(v.dtype) + (q @ k.mT * between).to(v.dtype) @ u)
        state.mul_(since[..., -1:, :]).add_((k.mT * between[..., -1:, :]).to(v.dtype) @ u)
    return torch.cat(outputs, 2)
