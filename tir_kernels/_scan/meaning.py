"""Where a scan finds its tokens and chunks. The plain loops and the schedules share it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels._indexing import Index, Keep, at, clamp, f32, i32, span
from tirsched.tir_kernels._scan.tensors import batch_size, token_count
from tirsched.tir_kernels._tensors import Declared


class Sequence(NamedTuple):
    b: Expr
    first: Expr
    length: Expr
    room: Expr  # the rows of output that it owns; those past its length are zero


@dataclass(frozen=True, eq=False)
class Scan:
    tensors: dict[str, Buffer]
    batch: Expr
    capacity: Expr | None  # the token axis; a decoding step has none
    heads: int
    dim: int
    groups: int
    state: int
    chunk: int
    dtype: str
    softplus: bool
    dt_limit: tuple[float, float]
    state_layout: str
    zeroed: bool  # rows of the output that no packed sequence owns
    scale: float = 1.0  # of the delta rule's output
    l2norm: bool = False
    may_grow: bool = False  # otherwise a decay is held to at most 1

    @staticmethod
    def of(function: str, declared: Declared, **sizes: int) -> "Scan":
        given = {**declared.arguments, **sizes}
        low, high = given.get("dt_limit", (0, math.inf))
        return Scan(
            declared.tensors,
            batch=declared.extent(batch_size(function, given)),
            capacity=declared.extent(token_count(function, given)) if "seq" in given else None,
            heads=int(given["heads"]),
            dim=int(given["dim"]),
            groups=int(given["groups"]),
            state=int(given["state"]),
            chunk=int(given.get("chunk", 1)),
            dtype=given["dtype"],
            softplus=bool(given.get("softplus")),
            dt_limit=(float(low), float(high)),
            state_layout=given.get("state_layout", "pn"),
            zeroed=given.get("packed") == "zeros",
        )

    def __getitem__(self, name: str) -> Buffer:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def is_delta(self) -> bool:
        return "g" in self or "decay" in self

    def group_of(self, head: Index) -> Index:
        return head // (self.heads // self.groups)

    def sequence(self, b: Expr, keep: Keep = lambda value: value) -> Sequence:
        """Lengths and offsets are clamped, so that bad ones never lead outside a tensor."""
        size = i32(1) if self.capacity is None else self.capacity
        first, room = span(self.tensors.get("offsets"), b, size, keep)
        length = keep(clamp(at(self["lengths"], b), 0, room)) if "lengths" in self else room
        return Sequence(b, first, length, room)

    def of_token(self, name: str, sequence: Sequence, t: Index, *rest: Index) -> ir.TensorLoad:
        """An element of x, B, C, z, dt or the output, wherever it lies."""
        row = [sequence.first + t] if "offsets" in self else [sequence.b, sequence.first + t]
        row = row[:1] if self.capacity is None else row
        inner, states = self.heads * self.dim, self.groups * self.state
        columns = {"x": (0, self.dim), "B": (inner, self.state), "C": (inner + states, self.state)}
        if name in columns and "xBC" in self:
            start, width = columns[name]
            return at(self["xBC"], *row, start + rest[0] * width + rest[1])
        if name == "z" and len(self["z"].shape) == len(row) + 1:
            return at(self["z"], *row, rest[0] * self.dim + rest[1])
        return at(self[name], *row, *rest)

    def slot(self, b: Expr) -> Expr:
        return at(self["slots"], b) if "slots" in self else b

    def has_state(self, b: Expr) -> Expr:
        """A server pads its batch with slots out of range. Their output is zero."""
        if "slots" not in self:
            return tirx.const(True, "bool")
        return tirx.all(self.slot(b) >= 0, self.slot(b) < self["state"].shape[0])

    def chunk_place(self, sequence: Sequence, c: Index) -> tuple[Index, Index]:
        """The batch and chunk indices of a sequence's `c`-th chunk."""
        if "offsets" in self:
            return 0, sequence.first // self.chunk + sequence.b + c
        return sequence.b, c

    def incoming(self, b: Index, c: Index, head: Index, p: Index, n: Index) -> ir.TensorLoad:
        return at(self["states"], b, c, head, *((p, n) if self.state_layout == "pn" else (n, p)))

    def step_size(self, raw: Expr, head: Index) -> Expr:
        dt = f32(raw) + f32(at(self["dt_bias"], head)) if "dt_bias" in self else f32(raw)
        if self.softplus:
            dt = tirx.Select(dt > 20, dt, tirx.log1p(tirx.exp(dt)))
        low, high = self.dt_limit
        dt = tirx.max(dt, low) if low > -math.inf else dt
        return tirx.min(dt, high) if high < math.inf else dt

    def skip(self, head: Index, p: Index) -> Expr:
        """D, which carries x past the state."""
        return f32(at(self["D"], *(head, p)[: len(self["D"].shape)]))

    def finished(self, y: Expr, sequence: Sequence, t: Index, head: Index, p: Index) -> Expr:
        if "D" in self:
            y = y + self.skip(head, p) * f32(self.of_token("x", sequence, t, head, p))
        if "z" in self:
            y = y * silu(f32(self.of_token("z", sequence, t, head, p)))
        return y.astype(self.dtype)


def silu(z: Expr) -> Expr:
    return z / (1 + tirx.exp(-z))


def inverse_norm(squares: Expr) -> Expr:
    return tirx.rsqrt(squares + 1e-6)  # FLA's epsilon
