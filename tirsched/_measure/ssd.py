"""Inputs, references and peers for Mamba-2's scan."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tirsched._measure.subject import Call, Subject
from tirsched.tir_kernels._ssd_meaning import Scan
from tirsched.tir_kernels._ssd_tensors import describe

Tensors = dict[str, Tensor]


class _Scanning(Subject):
    kernel: ClassVar[str]

    @cached_property
    def scan(self) -> Scan:
        return describe(self.kernel, self.arguments)

    def named(self, tensors: Sequence[Tensor]) -> Tensors:
        return dict(zip(self.scan.tensors, tensors, strict=False))

    def inputs(self) -> list[Tensor]:
        """As in a freshly initialised model: A from -16 to -1, and dt from 0.001 to 0.1."""
        made: Tensors = {}
        for name in list(self.scan.tensors)[: list(self.scan.tensors).index("out")]:
            dtype = getattr(torch, str(self.scan[name].dtype))
            made[name] = self._input(name, [int(e) for e in self.scan[name].shape], made).to(dtype)
        return list(made.values())

    def _input(self, name: str, shape: list[int], made: Tensors) -> Tensor:
        if name in ("dt", "steps"):
            steps = self._uniform(shape, math.log(1e-3), math.log(0.1)).exp()
            return steps.expm1().log() if self.scan.softplus else steps
        if name == "A":
            return self._uniform(shape, -16, -1)
        if name == "a":
            return (made["steps"] * self._uniform([shape[1], 1, 1], -16, -1)).cumsum(-1)
        if name == "lengths":
            return torch.full(shape, self.arguments["seq"], device=self.device)
        if name == "offsets":
            return torch.arange(shape[0], device=self.device) * self.arguments["seq"]
        scales = {"CB": self.scan.state**0.5, "dt_bias": 1 if self.scan.softplus else 0.01}
        return self.normal(*shape, scale=scales.get(name, 0.2 if "state" in name else 1))

    def _uniform(self, shape: list[int], low: float, high: float) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def _apart(self, tensors: Tensors) -> Tensors:
        """With x, B, C and z as views of their own."""
        scan, inner = self.scan, self.scan.heads * self.scan.dim
        views = dict(tensors)
        if "xBC" in tensors:
            x, b, c = tensors["xBC"].split([inner, *[scan.groups * scan.state] * 2], -1)
            views |= {"x": x.unflatten(-1, (scan.heads, -1))}
            views |= {n: t.unflatten(-1, (scan.groups, -1)) for n, t in (("B", b), ("C", c))}
        if self.arguments["z_row"]:
            views["z"] = tensors["z"][..., :inner].unflatten(-1, (scan.heads, -1))
        return views

    def _batches(self, tensors: Tensors) -> Iterator[tuple[slice, Any]]:
        """`(sequences, the index that gives their tokens as [batch, length, ...])`."""
        if "offsets" in tensors:
            bounds = tensors["offsets"].tolist()
            yield from (
                (slice(b, b + 1), (None, slice(*bounds[b : b + 2]))) for b in range(len(bounds) - 1)
            )
        elif "lengths" in tensors:
            for b, length in enumerate(tensors["lengths"].clamp_min(0).tolist()):
                yield slice(b, b + 1), (slice(b, b + 1), slice(length))
        else:
            yield slice(None), (slice(None), None if self.scan.capacity is None else slice(None))

    def _by_head(self, grouped: Tensor) -> Tensor:
        return grouped.repeat_interleave(self.scan.heads // self.scan.groups, -2)

    def _finished(self, y: Tensor, views: Tensors, tokens: Any) -> Tensor:
        if "D" in views:
            y = y + views["D"].to(y.dtype).view(self.scan.heads, -1) * views["x"][tokens].to(
                y.dtype
            )
        return y * silu(views["z"][tokens].to(y.dtype)) if "z" in views else y

    def _scanned(
        self, cb: Tensor, x: Tensor, dt: Tensor, a: Tensor, c: Tensor, state: Tensor
    ) -> Tensor:
        """One chunk, with products in `x`'s type. Each tensor starts [batch, head]."""
        decay = (a[..., None] - a[..., None, :]).clamp_max(0).exp()
        weights = (cb * decay * dt[..., None, :]).tril().to(x.dtype)
        return weights @ x + ((c @ state.to(x.dtype).mT) * a.exp()[..., None]).to(x.dtype)


class Ssd(_Scanning):
    kernel = "ssd"

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """In float64 it is the recurrence, token by token. In 16 bits it is the chunked form."""
        scan, views = self.scan, self._apart(self.named(inputs))
        wide = torch.promote_types(dtype, torch.float32)
        out = torch.zeros(views["x"].shape, dtype=dtype, device=self.device)
        shape = (self.arguments["batch"], scan.heads, scan.dim, scan.state)
        states = torch.zeros(shape, dtype=wide, device=self.device)
        states += views.get("initial_states", views.get("state", 0))
        for sequences, tokens in self._batches(views):
            dt = views["dt"][tokens].to(wide) + views.get("dt_bias", 0)
            dt = (softplus(dt) if scan.softplus else dt).clamp(*scan.dt_limit)
            x, b, c = (views[name][tokens].to(dtype) for name in "xBC")
            method = self._recurrence if dtype == torch.float64 else self._chunked
            y = method(x, dt, dt * views["A"], b, c, states[sequences])
            out[tokens] = self._finished(y, views, tokens)
        if "final_states" not in scan:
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
        for first in range(0, x.shape[1], self.scan.chunk):
            at = slice(first, first + self.scan.chunk)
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

    def peers(self) -> list[tuple[str, Call]]:
        return [("mamba-ssm", lambda *tensors: self.by_mamba(tensors))]

    def by_mamba(self, tensors: Sequence[Tensor]) -> Any:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        views, scan = self._apart(self.named(tensors)), self.scan
        for name in {"x", "dt", "B", "C", "z"} & views.keys() if "offsets" in scan else ():
            views[name] = views[name].unflatten(0, (self.arguments["batch"], -1))
        return mamba_chunk_scan_combined(
            *(views[name] for name in ("x", "dt", "A", "B", "C")),
            scan.chunk,
            **{name: views.get(name) for name in ("D", "z", "dt_bias", "initial_states")},
            dt_softplus=scan.softplus,
            dt_limit=scan.dt_limit,
            return_final_states="final_states" in scan,
        )


class SsdStep(Ssd):
    kernel = "ssd_step"

    def fresh(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].clone(), *inputs[1:]]

    def peers(self) -> list[tuple[str, Call]]:
        return [("read", lambda state, *_: state.sum())]


class ChunkScan(_Scanning):
    kernel = "chunk_scan"

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        scan, views = self.scan, self._apart(self.named(inputs))
        wide, q = torch.promote_types(dtype, torch.float32), scan.chunk
        out = torch.zeros(views["x"].shape, dtype=dtype, device=self.device)
        for sequences, tokens in self._batches(views):
            x, c = (views[name][tokens].to(dtype) for name in "xC")
            y, first = torch.empty_like(x), 0
            if "offsets" in scan:
                sequences, first = slice(1), tokens[1].start // q + sequences.start
            for number, start in enumerate(range(0, x.shape[1], q), first):
                at, count = slice(start, start + q), min(x.shape[1] - start, q)
                cb = views["CB"][sequences, number, :, :count, :count].to(dtype)
                dt, a = (
                    views[name][sequences, :, number, :count].to(wide) for name in ("steps", "a")
                )
                state = views["states"][sequences, number]
                y[:, at] = self._scanned(
                    cb.repeat_interleave(scan.heads // scan.groups, 1),
                    x[:, at].transpose(1, 2),
                    dt,
                    a,
                    self._by_head(c[:, at]).transpose(1, 2),
                    state if scan.state_layout == "pn" else state.mT,
                ).transpose(1, 2)
            out[tokens] = self._finished(y, views, tokens)
        return [out]

    def peers(self) -> list[tuple[str, Call]]:
        if "offsets" in self.scan:  # mamba-ssm numbers the chunks of packed sequences otherwise
            return [("read", lambda *tensors: self._apart(self.named(tensors))["x"].sum())]
        return [("mamba-ssm", lambda *tensors: self.by_mamba(tensors))]

    def by_mamba(self, tensors: Sequence[Tensor]) -> Any:
        from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd

        views = self._apart(self.named(tensors))
        states = views["states"] if self.scan.state_layout == "pn" else views["states"].mT
        given = (views[name] for name in ("CB", "x", "steps", "a", "C"))
        return _chunk_scan_fwd(*given, states, D=views.get("D"), z=views.get("z"))[0]
