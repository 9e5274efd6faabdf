"""Attention with the signatures that TVM's paged KV cache calls."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.tir_kernels._attention.keys import Sequence
from tirsched.tir_kernels._attention.loops import plain_attention
from tirsched.tir_kernels._attention.meaning import Attention
from tirsched.tir_kernels._attention.spec import Dim, Heads, KeyHeads, Page
from tirsched.tir_kernels._indexing import Index, at, i32, i64
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import (
    Arguments,
    Choice,
    Half,
)
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

_SIGNATURES = {
    "decode": "q pages table_offsets table last_lengths k_positions q_positions out lse",
    "prefill": "q q_offsets pages table_offsets table last_lengths k_positions q_positions out lse",
    "ragged": "q q_offsets k v kv_offsets q_positions k_positions out lse",
}
_SCALARS = {
    "causal": "int32",
    "rotary_mode": "int32",
    "rope_scale": "float32",
    "rope_theta": "float32",
    "sm_scale": "float32",
}
_EMPTY_LSE = -5e4  # what the cache's merge expects of a row without keys


Role = Annotated[str, Choice("which of the cache's functions it is", list(_SIGNATURES))]


def _cache_attention(
    *, role: Role, heads: Heads, kv_heads: KeyHeads, dim: Dim, dtype: Half, page: Page = 16
) -> tirx.PrimFunc:
    """The cache's "decode", paged "prefill" or "ragged" prefill, for keys already rotated."""
    return CACHE_ATTENTION.make(**locals())


@dataclass(frozen=True, eq=False)
class CacheAttention(Attention):
    """Its scale, and whether it is causal, are parameters."""

    scalars: dict[str, Var]

    @property
    def parameters(self) -> list[Buffer | Var]:
        return [*self.tensors.values(), *self.scalars.values()]

    @property
    def checks(self) -> list[Stmt]:
        return [
            host_check(self.scalars["rotary_mode"] < 1, "rotary_mode must be 0"),
            host_check(self.scalars["sm_scale"] > 0, "sm_scale must be above 0"),
        ]

    @property
    def q_len(self) -> Expr:
        return super().q_len if self.packed else i64(1)

    def visible(self, sequence: Sequence, i: Expr) -> tuple[Expr, Expr]:
        if "causal" not in self.scalars:
            return i32(0), sequence.keys
        later = tirx.max(sequence.queries - 1 - i, 0)
        return i32(0), sequence.keys - tirx.Select(self.scalars["causal"] > 0, later, 0)

    def of_query(self, name: str, sequence: Sequence, i: Index, *rest: Index) -> ir.TensorLoad:
        return at(self[name], sequence.first_query + i if self.packed else sequence.b, *rest)

    def stored_lse(self, natural: Expr) -> Expr:
        return tirx.max(natural * math.log2(math.e), _EMPTY_LSE)


def cache_meaning(role: str, parameters: list[Any]) -> Attention:
    """Over a function's parameters: the tensors, and then the scalars."""
    names = _SIGNATURES[role].split()
    scalars = dict(zip(_scalar_names(role), parameters[len(names) :], strict=True))
    return CacheAttention(
        dict(zip(names, parameters, strict=False)),
        causal=role == "ragged",  # as the cache calls it; `visible` follows the argument
        alignment="bottom_right",
        scale=scalars["sm_scale"],
        window=0,
        softcap=0,
        split=0,
        axes={},
        zeroed=False,
        mods={},
        scalars=scalars,
    )


def _scalar_names(role: str) -> list[str]:
    return [name for name in _SCALARS if name != "causal" or role != "decode"]


def _parameters(arguments: Arguments) -> list[Parameter]:
    tokens = "batch" if arguments["role"] == "decode" else "tokens"
    every = [
        *(Parameter(name, f"{tokens} heads dim") for name in ("q", "out")),
        *(Parameter(name, "keys kv_heads dim") for name in "kv"),
        *(Parameter(f"{name}_offsets", "batch+1", "int32") for name in ("q", "kv", "table")),
        *(Parameter(name, "batch", "int32") for name in ("last_lengths", "k_positions")),
        Parameter("pages", "page_count 2 kv_heads page dim"),
        Parameter("table", "entries", "int32"),
        Parameter("q_positions", tokens, "int32"),
        Parameter("lse", f"{tokens} heads", "float32"),
    ]
    by_name = {parameter.name: parameter for parameter in every}
    return [by_name[name] for name in _SIGNATURES[arguments["role"]].split()]


def _loops(declared: Declared) -> tirx.PrimFunc:
    def as_passed(tensor: Buffer) -> Buffer:
        """The cache's lists are views into one array."""
        if str(tensor.dtype) != "int32":
            return tensor
        start = Var(f"{tensor.name}_start", "int64")
        return tirx.decl_buffer(tensor.shape, "int32", tensor.name, elem_offset=start, layout=None)

    role, tensors = declared.arguments["role"], map(as_passed, declared.tensors.values())
    scalars = [Var(name, _SCALARS[name]) for name in _scalar_names(role)]
    return plain_attention(cache_meaning(role, [*tensors, *scalars]))


CACHE_ATTENTION = Spec(_cache_attention, _parameters, _loops, labelled=True)
