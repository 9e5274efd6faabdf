"""Attention with the signatures that TVM's paged KV cache calls."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.tir_kernels._arguments import HALF_DTYPES, identified, multiple, one_of, tensor
from tirsched.tir_kernels._attention import MAX_DIM
from tirsched.tir_kernels._attention_loops import plain_attention
from tirsched.tir_kernels._attention_meaning import Attention, Sequence
from tirsched.tir_kernels._indexing import Index, Keep, at, clamp, i32, i64, span
from tirsched.tir_kernels._loops import require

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


def cache_attention(
    *, role: str, heads: int, kv_heads: int, dim: int, dtype: str, page: int = 16
) -> tirx.PrimFunc:
    """The cache's "decode", paged "prefill" or "ragged" prefill, for keys already rotated."""
    arguments = dict(locals())
    return identified(plain_attention(describe_cache(arguments)), "cache_attention", arguments)


@dataclass(frozen=True, eq=False)
class CacheAttention(Attention):
    """All page tables lie in one list, in which a sequence's `first_key` is its first entry."""

    scalars: dict[str, Var]

    @property
    def parameters(self) -> list[Buffer | Var]:
        return [*self.tensors.values(), *self.scalars.values()]

    @property
    def checks(self) -> list[Stmt]:
        return [
            require(self.scalars["rotary_mode"] < 1, "rotary_mode must be 0"),
            require(self.scalars["sm_scale"] > 0, "sm_scale must be above 0"),
        ]

    @property
    def ragged_keys(self) -> bool:
        return True

    @property
    def q_len(self) -> Expr:
        return super().q_len if self.packed else i64(1)

    @property
    def capacity(self) -> Expr:
        return self["table"].shape[0] * self.page if self.page else super().capacity

    def sequence(self, b: Expr, keep: Keep = lambda value: value) -> Sequence:
        if not self.page:
            return super().sequence(b, keep)
        first, pages = span(self["table_offsets"], b, self["table"].shape[0], keep)
        last = clamp(at(self["last_lengths"], b), 0, self.page)
        keys = keep(tirx.max((pages - 1) * self.page + last, 0))
        return Sequence(b, *span(self.tensors.get("q_offsets"), b, self.q_len, keep), first, keys)

    def visible(self, sequence: Sequence, i: Expr) -> tuple[Expr, Expr]:
        if "causal" not in self.scalars:
            return i32(0), sequence.keys
        later = tirx.max(sequence.queries - 1 - i, 0)
        return i32(0), sequence.keys - tirx.Select(self.scalars["causal"] > 0, later, 0)

    def of_query(self, name: str, sequence: Sequence, i: Index, *rest: Index) -> ir.TensorLoad:
        return at(self[name], sequence.first_query + i if self.packed else sequence.b, *rest)

    def page_id(self, sequence: Sequence, j: Index) -> Expr:
        last = i32(self["table"].shape[0]) - 1
        return at(self["table"], tirx.min(sequence.first_key + j // self.page, last))

    def stored_lse(self, natural: Expr) -> Expr:
        return tirx.max(natural * math.log2(math.e), _EMPTY_LSE)


def describe_cache(arguments: dict[str, Any], parameters: list[Any] | None = None) -> Attention:
    """Over `parameters`, those of a function that these arguments made, or over new ones."""
    role = arguments["role"]
    one_of("role", role, list(_SIGNATURES))
    names, numbers = _SIGNATURES[role].split(), list(_SCALARS)[role == "decode" :]
    if parameters is None:
        declared = _declare(**arguments)
        parameters = [declared[name] for name in names] + [Var(n, _SCALARS[n]) for n in numbers]
    scalars = dict(zip(numbers, parameters[len(names) :], strict=True))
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
        scalars=scalars,
    )


def _declare(
    role: str, heads: int, kv_heads: int, dim: int, dtype: str, page: int
) -> dict[str, Buffer]:
    one_of("dtype", dtype, HALF_DTYPES)
    multiple("dim", dim, 8, limit=MAX_DIM)
    multiple("heads", heads, kv_heads, "kv_heads")
    tokens, keys, batch, entries, pages = (
        Var(name, "int64") for name in ("tokens", "keys", "batch", "entries", "page_count")
    )
    tokens = batch if role == "decode" else tokens
    values: dict[str, list[Any]] = {
        **{name: [tokens, heads, dim] for name in ("q", "out")},
        **{name: [keys, kv_heads, dim] for name in "kv"},
        "pages": [pages, 2, kv_heads, page, dim],
    }
    lists = {
        **dict.fromkeys(("q_offsets", "kv_offsets", "table_offsets"), batch + 1),
        **dict.fromkeys(("last_lengths", "k_positions"), batch),
        "table": entries,
        "q_positions": tokens,
    }
    return {
        **{name: tensor(name, shape, dtype) for name, shape in values.items()},
        "lse": tensor("lse", [tokens, heads], "float32"),
        # The cache's lists are views into one array.
        **{
            name: tirx.decl_buffer(
                [size], "int32", name, elem_offset=Var(f"{name}_start", "int64"), layout=None
            )
            for name, size in lists.items()
        },
    }
