"""Where attention finds its queries, and which keys a query sees.

The plain loops and the schedules both index through this. Positions are int32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.tir_kernels._attention.keys import KeySource, Row, Sequence, key_source
from tirsched.tir_kernels._indexing import Index, Keep, at, i32, i64, span
from tirsched.tir_kernels._loops import when
from tirsched.tir_kernels._options import Arguments
from tirsched.tir_kernels._tensors import Declared

# How far ahead of its index a query stands, given the keys less the queries.
POSITIONS: dict[str, Callable[[Expr], Index]] = {
    "bottom_right": lambda surplus: surplus,
    "top_left": lambda surplus: 0,
    "absolute": lambda surplus: tirx.max(surplus, -surplus),
}


# The letters for a mask's or a bias's axes: batch, head or key head, query and key, or 1 to
# broadcast. Then the axes that `True` stands for.
BROADCAST = ("b1", "hg1", "q1", "k1"), "11qk"


def broadcast_axes(arguments: Arguments) -> dict[str, str]:
    given = {name: arguments[name] for name in ("mask", "bias") if arguments[name]}
    return {name: BROADCAST[1] if value == 1 else str(value) for name, value in given.items()}


@dataclass(frozen=True, eq=False)
class Attention:
    tensors: dict[str, Buffer]
    causal: bool
    alignment: str  # where a query stands among the keys: a key of POSITIONS
    scale: float | Expr
    window: int  # 0 for none, as are the next two
    softcap: float
    split: int
    axes: dict[str, str]  # of the mask and the bias
    zeroed: bool  # rows of the outputs that no packed sequence owns

    @staticmethod
    def of(declared: Declared) -> "Attention":
        given = declared.arguments
        return Attention(
            declared.tensors,
            causal=bool(given["causal"]),
            alignment=given["causal"] if given["causal"] in POSITIONS else "bottom_right",
            scale=float(given["scale"] or given["dim"] ** -0.5),
            window=int(given["window"] or 0),
            softcap=float(given["softcap"] or 0),
            split=int(given["split"] or 0),
            axes=broadcast_axes(given),
            zeroed=given["packed"] == "zeros",
        )

    @cached_property
    def keys(self) -> KeySource:
        return key_source(self.tensors)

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
        """The most keys that a sequence can have. A mask or a bias may end inside a page."""
        for name, letters in self.axes.items():
            if letters.endswith("k"):
                return self[name].shape[-1]
        return self.keys.capacity

    def sequence(self, b: Expr, keep: Keep = lambda value: value) -> Sequence:
        """Lengths and offsets are clamped, so that bad ones never lead outside a tensor."""
        keys = self.keys.keys_of(b, self.capacity, keep)
        queries = span(self.tensors.get("q_offsets"), b, self.q_len, keep)
        return Sequence(b, *queries, *keys)

    def visible(self, sequence: Sequence, i: Expr) -> tuple[Expr, Expr]:
        """Query `i` sees the keys from the first value up to the second, which may be lower."""
        position = i + POSITIONS[self.alignment](sequence.keys - sequence.queries)
        first = tirx.max(position - (self.window - 1), 0) if self.window else i32(0)
        ahead = 1 if self.causal else self.window
        return first, tirx.min(position + ahead, sequence.keys) if ahead else sequence.keys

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

    def broadcast_index(self, name: str, b: Index, head: Index, i: Index, j: Index) -> list[Expr]:
        values = {"1": 0, "b": b, "h": head, "g": head // self.group, "q": i, "k": j}
        return [i64(values[letter]) for letter in self.axes[name]]

    def of_score(self, name: str, b: Index, head: Index, i: Index, j: Index) -> ir.TensorLoad:
        """An element of the mask or the bias."""
        return at(self[name], *self.broadcast_index(name, b, head, i, j))

    def append(self, sequence: Sequence, i: Expr, head: Index, copy: "Copy") -> tirx.Stmt:
        """Puts new token `i` among its sequence's last keys, if that place exists."""
        j = i + (sequence.keys - sequence.queries)
        statement = tirx.SeqStmt(
            [
                copy(
                    self.keys.row(name, sequence, j, head),
                    lambda d, name=name: self.of_query(f"new_{name}", sequence, i, head, d),  # type: ignore[misc]
                )
                for name in "kv"
            ]
        )
        return when(j >= 0, self.keys.if_writable(sequence, j, statement))


Copy: TypeAlias = Callable[[Row, Row], tirx.Stmt]  # target, source
