"""Where attention finds its queries, keys and values, and where its results go.

The plain loops and the schedules both index through this. Positions are int32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias, TypeVar

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels._attention.keys import KeySource, Row, Sequence, key_source
from tirsched.tir_kernels._indexing import Index, Keep, at, span
from tirsched.tir_kernels._loops import when

_Own = TypeVar("_Own", bound="Operands")


@dataclass(frozen=True, eq=False)
class Operands:
    tensors: dict[str, Buffer]
    split: int  # keys of each split, or 0 if the schedule may choose
    zeroed: bool  # rows of the outputs that no packed sequence owns

    @cached_property
    def keys(self) -> KeySource:
        return key_source(self.tensors)

    def with_tensors(self: _Own, **tensors: Buffer) -> _Own:
        return replace(self, tensors=self.tensors | tensors)

    def __getitem__(self, name: str) -> Buffer:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def parameters(self) -> list[Buffer | tirx.Var]:
        return list(self.tensors.values())

    @property
    def outputs(self) -> list[Buffer]:
        return [self[name] for name in ("out", "lse") if name in self]

    @property
    def checks(self) -> list[tirx.Stmt]:
        """Of the parameters that are not tensors."""
        return []

    @property
    def dtype(self) -> str:
        return str(self["q"].dtype)

    @property
    def heads(self) -> int:
        return int(self["q"].shape[-2])

    @property
    def dim(self) -> int:
        return int(self["q"].shape[-1])

    @property
    def v_dim(self) -> int:
        return int(self["out"].shape[-1])

    @property
    def group(self) -> int:
        return self.heads // self.keys.heads

    @property
    def packed(self) -> bool:
        return "q_offsets" in self

    @property
    def batch(self) -> Expr:
        return self["q_offsets"].shape[0] - 1 if self.packed else self["q"].shape[0]

    @property
    def q_len(self) -> Expr:
        """The most queries that a sequence can have."""
        return self["q"].shape[-3]

    @property
    def tokens(self) -> Expr:
        return math.prod(list(self["q"].shape)[:-2])

    @property
    def capacity(self) -> Expr:
        """The most keys that a sequence can have."""
        return self.keys.capacity

    def sequence(self, b: Expr, keep: Keep = lambda value: value) -> Sequence:
        """Lengths and offsets are clamped, so that bad ones never lead outside a tensor."""
        keys = self.keys.keys_of(b, self.capacity, keep)
        queries = span(self.tensors.get("q_offsets"), b, self.q_len, keep)
        return Sequence(b, *queries, *keys)

    def of_query(self, name: str, sequence: Sequence, i: Index, *rest: Index) -> ir.TensorLoad:
        """An element of a tensor that has an entry for each query."""
        leading = [sequence.first_query + i] if self.packed else [sequence.b, i]
        return at(self[name], *leading, *rest)

    def of_token(self, name: str, token: Expr, *rest: Index) -> ir.TensorLoad:
        """`of_query`, with the queries of all sequences numbered in one run."""
        queries = tirx.max(self.q_len, 1)
        flat = len(self["q"].shape) == 3
        return at(self[name], *([token] if flat else [token // queries, token % queries]), *rest)

    def stored_lse(self, natural: Expr) -> Expr:
        return natural

    def append(self, sequence: Sequence, i: Expr, head: Index, copy: "Copy") -> tirx.Stmt:
        """Puts new token `i` among its sequence's last keys, if that place exists."""
        j = i + (sequence.keys - sequence.queries)
        statement = tirx.SeqStmt(
            [
                copy(
                    self.keys.row(name, sequence, j, head),
                    partial(self.of_query, f"new_{name}", sequence, i, head),
                    partial(self.keys.stored, name, head),
                )
                for name in "kv"
            ]
        )
        return when(j >= 0, self.keys.if_writable(sequence, j, statement))


Copy: TypeAlias = Callable[[Row, Row, Keep], tirx.Stmt]  # target, source, and a conversion
