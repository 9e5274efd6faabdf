"""Inputs and references for Mamba-2's scan."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tirsched._measure.references.subject import Subject

Tensors = dict[str, Tensor]


def ragged_batches(tensors: Tensors, has_token_axis: bool) -> Iterator[tuple[slice, Any]]:
    """`(sequences, the index that gives their tokens as [batch, length, ...])`."""
    if "offsets" in tensors:
        bounds = tensors["offsets"].tolist()
        for b in range(len(bounds) - 1):
            yield slice(b, b + 1), (None, slice(*bounds[b : b + 2]))
    elif "lengths" in tensors:
        for b, length in enumerate(tensors["lengths"].clamp_min(0).tolist()):
            yield slice(b, b + 1), (slice(b, b + 1), slice(length))
    else:
        yield slice(None), (slice(None), slice(None) if has_token_axis else None)


def with_pool(tensors: Tensors) -> tuple[Tensor | int, Tensor]:
    """The sequences' first states, and which of the sequences have one."""
    states = tensors.get("initial_states", tensors.get("state", 0))
    if "slots" not in tensors:
        return states, torch.tensor(True)
    slots, pool = tensors["slots"], tensors["state"]
    served = (slots >= 0) & (slots < len(pool))
    return pool[slots * served], served


class _Scanning(Subject):
    order: ClassVar[str]  # of the inputs, as far as the arguments call for them

    def __init__(self, arguments: dict[str, Any], device: str, workspace: int = 0) -> None:
        super().__init__(arguments, device, workspace)
        self.heads, self.dim, self.groups, self.state, self.chunk = (
            arguments.get(name, 1) for name in ("heads", "dim", "groups", "state", "chunk")
        )

    def _layouts(self) -> dict[str, tuple[list[int], str]]:
        given, heads, dim, state, q = self.arguments, self.heads, self.dim, self.state, self.chunk
        batch, seq, half, weights = (
            given["batch"],
            given.get("seq", 1),
            given["dtype"],
            given["weight_dtype"],
        )
        row, outer, chunks = [batch, seq] if "seq" in given else [batch], batch, math.ceil(seq / q)
        if given.get("packed"):
            row, outer, chunks = [batch * seq], 1, batch * seq // q + batch
        a_type, d_type, bias_type = [weights] * 3 if isinstance(weights, str) else weights
        matrix = [state, dim] if given.get("state_layout") == "np" else [dim, state]
        states = [batch, heads, dim, state], given.get("state_dtype", "")
        every = {
            "x": (not given["xbc"], [*row, heads, dim], half),
            **{name: (not given["xbc"], [*row, self.groups, state], half) for name in "BC"},
            "xBC": (given["xbc"], [*row, heads * dim + 2 * self.groups * state], half),
            "z": (
                given["z"],
                [*row, *([given["z_row"]] if given["z_row"] else [heads, dim])],
                half,
            ),
            "dt": (True, [*row, heads], half),
            "A": (True, [heads], a_type),
            "D": (given["d"], [heads, dim] if given["d"] == "full" else [heads], d_type),
            "dt_bias": (given.get("dt_bias"), [heads], bias_type),
            "state": (True, *states),
            "initial_states": (given.get("initial_states"), *states),
            "lengths": (given.get("lengths"), [batch], "int32"),
            "slots": (given.get("slots"), [batch], "int32"),
            "offsets": (given.get("packed"), [batch + 1], "int32"),
            **{name: (True, [outer, heads, chunks, q], "float32") for name in ("steps", "a")},
            "states": (True, [outer, chunks, heads, *matrix], half),
            "CB": (True, [outer, chunks, self.groups, q, q], given.get("cb_dtype") or half),
        }
        return {name: every[name][1:] for name in self.order.split() if every[name][0]}

    def named(self, tensors: Sequence[Tensor]) -> Tensors:
        return dict(zip(self._layouts(), tensors, strict=False))

    def inputs(self) -> list[Tensor]:
        """As in a freshly initialised model: A from -16 to -1, and dt from 0.001 to 0.1."""
        made: Tensors = {}
        for name, (shape, dtype) in self._layouts().items():
            made[name] = self._input(name, shape, made).to(getattr(torch, dtype))
        return list(made.values())

    def _input(self, name: str, shape: list[int], made: Tensors) -> Tensor:
        if name in ("dt", "steps"):
            steps = self._uniform(shape, math.log(1e-3), math.log(0.1)).exp()
            return steps.expm1().log() if self.arguments.get("softplus") else steps
        if name == "A":
            return self._uniform(shape, -16, -1)
        if name == "a":
            return (made["steps"] * self._uniform([shape[1], 1, 1], -16, -1)).cumsum(-1)
        if name == "lengths":
            return torch.full(shape, self.arguments["seq"], device=self.device)
        if name == "slots":
            return torch.arange(shape[0], device=self.device).flip(0)
        if name == "offsets":
            return torch.arange(shape[0], device=self.device) * self.arguments["seq"]
        scales = {"CB": self.state**0.5, "dt_bias": 1 if self.arguments.get("softplus") else 0.01}
        return self.normal(*shape, scale=scales.get(name, 0.2 if "state" in name else 1))

    def _uniform(self, shape: list[int], low: float, high: float) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def apart(self, tensors: Tensors) -> Tensors:
        """With x, B, C and z as views of their own."""
        inner = self.heads * self.dim
        views = dict(tensors)
        if "xBC" in tensors:
            x, b, c = tensors["xBC"].split([inner, *[self.groups * self.state] * 2], -1)
            views |= {"x": x.unflatten(-1, (self.heads, -1))}
            views |= {n: t.unflatten(-1, (self.groups, -1)) for n, t in (("B", b), ("C", c))}
        if self.arguments["z_row"]:
            views["z"] = tensors["z"][..., :inner].unflatten(-1, (self.heads, -1))
        return views

    def _by_head(self, grouped: Tensor) -> Tensor:
        return grouped.repeat_interleave(self.heads // self.groups, -2)

    def _finished(self, y: Tensor, views: Tensors, tokens: Any) -> Tensor:
        if "D" in views:
            y = y + views["D"].to(y.dtype).view(self.heads, -1) * views["x"][tokens].to(y.dtype)
        return y * silu(views["z"][tokens].to(y.dtype)) if "z" in views else y

    def _scanned(
        self, cb: Tensor, x: Tensor, dt: Tensor, a: Tensor, c: Tensor, state: Tensor
    ) -> Tensor:
        """One chunk, with products in `x`'s type. Each tensor starts [batch, head]."""
        decay = (a[..., None] - a[..., None, :]).clamp_max(0).exp()
        weights = (cb * decay * dt[..., None, :]).tril().to(x.dtype)
        return weights @ x + ((c @ state.to(x.dtype).mT) * a.exp()[..., None]).to(x.dtype)


class Ssd(_Scanning):
    order = "x xBC dt A B C D z dt_bias initial_states lengths offsets"

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """In float64 it is the recurrence, token by token. In 16 bits it is the chunked form."""
        views = self.apart(self.named(inputs))
        wide = torch.promote_types(dtype, torch.float32)
        out = torch.zeros(views["x"].shape, dtype=dtype, device=self.device)
        shape = (self.arguments["batch"], self.heads, self.dim, self.state)
        states = torch.zeros(shape, dtype=wide, device=self.device)
        start, served = with_pool(views)
        states += start
        for sequences, tokens in ragged_batches(views, "seq" in self.arguments):
            dt = views["dt"][tokens].to(wide) + views.get("dt_bias", 0)
            dt = (softplus(dt) if self.arguments.get("softplus") else dt).clamp(
                *self.arguments["dt_limit"]
            )
            x, b, c = (views[name][tokens].to(dtype) for name in "xBC")
            method = self._recurrence if dtype == torch.float64 else self._chunked
            y = method(x, dt, dt * views["A"], b, c, states[sequences])
            out[tokens] = self._finished(y, views, tokens)
        out[~served] = 0
        if not self.arguments.get("final_states"):
            return [out]
        stored = getattr(torch, self.arguments["state_dtype"])
        return [out, states if dtype == torch.float64 else states.to(stored)]

    def _recurrence(
        self, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, state: Tensor
    ) -> Tensor:
        y, kept, x = (
            torch.empty_like(x),
            rate.exp()[..., None, None],
            (x * dt[..., None])[..., None],
        )
        for t in range(y.shape[1]):
            state.mul_(kept[:, t]).addcmul_(x[:, t], self._by_head(b[:, t])[..., None, :])
            y[:, t] = (state @ self._by_head(c[:, t])[..., None])[..., 0]
        return y

    def _chunked(
        self, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, state: Tensor
    ) -> Tensor:
        y = torch.empty_like(x)
        for first in range(0, x.shape[1], self.chunk):
            at = slice(first, first + self.chunk)
            own = (
                x[:, at],
                dt[:, at],
                rate[:, at].cumsum(1),
                self._by_head(b[:, at]),
                self._by_head(c[:, at]),
            )
            xs, steps, a, bs, cs = (t.transpose(1, 2) for t in own)
            y[:, at] = self._scanned(cs @ bs.mT, xs, steps, a, cs, state).transpose(1, 2)
            weighted = (xs * ((a[..., -1:] - a).clamp_max(0).exp() * steps)[..., None]).to(x.dtype)
            state.mul_(a[..., -1:, None].exp()).add_(weighted.mT @ bs)
        return y


class SsdStep(Ssd):
    order = "state x xBC dt A B C D z dt_bias slots"

    def fresh(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].clone(), *inputs[1:]]


class ChunkScan(_Scanning):
    order = "CB x xBC steps a C states D z lengths offsets"

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        views = self.apart(self.named(inputs))
        wide, q = torch.promote_types(dtype, torch.float32), self.chunk
        out = torch.zeros(views["x"].shape, dtype=dtype, device=self.device)
        for sequences, tokens in ragged_batches(views, "seq" in self.arguments):
            x, c = (views[name][tokens].to(dtype) for name in "xC")
            y, first = torch.empty_like(x), 0
            if "offsets" in views:
                sequences, first = slice(1), tokens[1].start // q + sequences.start
            for number, start in enumerate(range(0, x.shape[1], q), first):
                at, count = slice(start, start + q), min(x.shape[1] - start, q)
                cb = views["CB"][sequences, number, :, :count, :count].to(dtype)
                dt, a = (
                    views[name][sequences, :, number, :count].to(wide) for name in ("steps", "a")
                )
                state = views["states"][sequences, number]
                y[:, at] = self._scanned(
                    cb.repeat_interleave(self.heads // self.groups, 1),
                    x[:, at].transpose(1, 2),
                    dt,
                    a,
                    self._by_head(c[:, at]).transpose(1, 2),
                    state if self.arguments["state_layout"] == "pn" else state.mT,
                ).transpose(1, 2)
            out[tokens] = self._finished(y, views, tokens)
        return [out]
