"""Attention with the signatures that TVM's paged KV cache calls."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.tir_kernels._attention.expressions import from_text
from tirsched.tir_kernels._attention.keys import CachePages, KeySource, Row, Sequence, key_source
from tirsched.tir_kernels._attention.latent import DIMS, MOST_ROPE
from tirsched.tir_kernels._attention.loops import plain_attention
from tirsched.tir_kernels._attention.meaning import Attention, Pair
from tirsched.tir_kernels._attention.spec import (
    MAX_DIM,
    Heads,
    KeyHeads,
    Page,
    Window,
)
from tirsched.tir_kernels._indexing import Index, at, f32, i32, i64
from tirsched.tir_kernels._loops import host_check
from tirsched.tir_kernels._options import (
    Arguments,
    Choice,
    Half,
    Mod,
    Size,
    one_of,
    size,
)
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter

_ROTARY = "rotary_mode rope_scale rope_theta sm_scale"
_PAGED = "pages table_offsets table last_lengths k_positions q_positions out lse"
_SLIDING = _PAGED.replace("last_lengths", "length_info")
_RAGGED = "q q_offsets k v kv_offsets q_positions"
_SIGNATURES = {
    "decode": f"q {_PAGED} {_ROTARY}",
    "prefill": f"q q_offsets {_PAGED} causal {_ROTARY}",
    "ragged": f"{_RAGGED} k_positions out lse causal {_ROTARY}",
    "sliding_decode": f"q {_SLIDING} {_ROTARY}",
    "sliding_prefill": f"q q_offsets {_SLIDING} causal {_ROTARY}",
    "tree_prefill": f"q q_offsets {_PAGED} {_ROTARY} tree_offsets tree",
    "tree_ragged": f"{_RAGGED} tree_offsets tree out lse {_ROTARY}",
    "latent_prefill": "q q_offsets pages table_offsets table last_lengths out lse causal sm_scale",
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
    *,
    role: Role,
    heads: Heads,
    kv_heads: KeyHeads,
    dim: Annotated[int, Size("a head's size", unit=8)],
    dtype: Half,
    page: Page = 16,
    v_dim: Annotated[int | None, Size("a value head's size", unit=8, optional=True)] = None,
    window: Window = None,
    cos: Annotated[str | None, Mod("the text of an inline rotation's cosine")] = None,
    sin: Annotated[str | None, Mod("and of its sine")] = None,
    pooled: Annotated[bool, Choice("the pages are a view into all layers' pages")] = False,
) -> tirx.PrimFunc:
    """One of the cache's functions. Without `cos` and `sin`, its keys must be rotated already.

    `window` is the layers' window of "sliding_prefill".
    """
    return CACHE_ATTENTION.make(**locals())


def _check(arguments: Arguments) -> None:
    dim, v_dim = arguments["dim"], arguments["v_dim"] or arguments["dim"]
    if arguments["role"] == "latent_prefill":
        one_of("the latent's size", v_dim, DIMS)
        size("the rotary part's size", dim - v_dim, MOST_ROPE)
    else:
        size("dim", max(dim, v_dim), MAX_DIM)


@dataclass(frozen=True, eq=False)
class CacheAttention(Attention):
    """Its scale, and whether it is causal, are parameters."""

    scalars: dict[str, Var]
    signature: list[str]
    turns: tuple[str, ...] = ()  # the texts of a rotation's cosine and sine, if it may have one

    @property
    def parameters(self) -> list[Buffer | Var]:
        return [(self.tensors | self.scalars)[name] for name in self.signature]

    @property
    def checks(self) -> list[Stmt]:
        checks = {"sm_scale must be above 0": self.scalars["sm_scale"] > 0}
        if "rotary_mode" in self.scalars and not self.turns:
            checks["rotary_mode must be 0"] = ~self.rotates
        if "pages" in self and isinstance(start := self["pages"].elem_offset, Var):
            checks["pages must start at a multiple of 16 bytes"] = start % 8 < 1
        return [host_check(holds, message) for message, holds in checks.items()]

    @cached_property
    def keys(self) -> KeySource:
        keys = key_source(self.tensors)
        return (
            replace(keys, rotates=self.rotates)
            if self.turns and isinstance(keys, CachePages)
            else keys
        )

    @property
    def rotates(self) -> Expr:
        return self.scalars["rotary_mode"].equal(1)

    def key_position(self, sequence: Sequence, j: Expr) -> Expr:
        return at(self["k_positions"], sequence.b) + j

    def turn(self, position: Expr, d: Expr) -> list[Expr]:
        """The cosine and the sine for column `d`."""
        values = self.scalars | {"position": i64(position), "d": i64(d)}
        return [from_text("a rotation", text, values, [], False) for text in self.turns]

    def rotated(self, own: Expr, other: Expr, is_low: Expr | bool, cos: Expr, sin: Expr) -> Expr:
        """`other` lies half a head from `own`."""
        partner = tirx.Select(is_low, -f32(other), f32(other))
        return (cos * f32(own) + sin * partner).astype(self.dtype)

    def term(self, pair: Pair, key: Row, d: Expr) -> Expr:
        if not self.turns:
            return super().term(pair, key, d)
        (sequence, head, i, j), half = pair, self.dim // 2
        rows: list[Row] = [partial(self.of_query, "q", sequence, i, head), key]
        positions = self.of_query("q_positions", sequence, i), self.key_position(sequence, j)
        q, k = (
            self.rotated(row(d), row((d + half) % self.dim), d < half, *self.turn(position, d))
            for row, position in zip(rows, positions, strict=True)
        )
        return tirx.if_then_else(self.rotates, f32(q) * f32(k), super().term(pair, key, d))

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


class WindowAttention(CacheAttention):
    """Here `causal` says that the queries follow the keys, and share a window with them."""

    def visible(self, sequence: Sequence, i: Expr) -> tuple[Expr, Expr]:
        first = tirx.max(sequence.keys - tirx.max(self.window - 1 - i, 0), 0)
        return tirx.Select(self.scalars["causal"] > 0, first, 0), sequence.keys


class TreeAttention(CacheAttention):
    """The last keys are the nodes of a tree, of which a query sees itself and its ancestors.

    A node's row of `tree` has its place in depth-first order, and the place after its subtree.
    """

    def conditions(self, pair: Pair, guarded: bool = True) -> list[Expr]:
        sequence, _, i, j = pair
        first, end = (i64(at(self["tree_offsets"], i64(sequence.b) + side)) for side in (0, 1))
        query, key = end - i64(sequence.queries) + i64(i), end - i64(sequence.keys) + i64(j)

        def place(node: Expr, column: int) -> Expr:
            load, exists = at(self["tree"], node, column), node < self["tree"].shape[0]
            return tirx.if_then_else(tirx.all(node >= 0, exists), load, 0) if guarded else load

        descends = tirx.all(place(query, 0) >= place(key, 0), place(query, 0) < place(key, 1))
        return [tirx.any(key < first, descends)]


def cache_meaning(arguments: Arguments, parameters: list[Any]) -> Attention:
    """Over a function's parameters."""
    role = arguments["role"]
    named = dict(zip(_SIGNATURES[role].split(), parameters, strict=True))
    kind = TreeAttention if "tree" in named else CacheAttention
    return (WindowAttention if role == "sliding_prefill" else kind)(
        {name: one for name, one in named.items() if name not in _SCALARS},
        causal=role == "ragged",  # as the cache calls it; `visible` follows the argument
        alignment="bottom_right",
        scale=named["sm_scale"],
        window=arguments["window"] or 0,
        softcap=0,
        split=0,
        axes={},
        zeroed=False,
        mods={},
        scalars={name: one for name, one in named.items() if name in _SCALARS},
        signature=list(named),
        turns=(arguments["cos"], arguments["sin"]) if arguments["cos"] else (),
    )


def _parameters(arguments: Arguments) -> list[Parameter]:
    names = _SIGNATURES[arguments["role"]].split()
    tokens, v_dim = "tokens" if "q_offsets" in names else "batch", arguments["v_dim"] or "dim"
    # A size cannot be worked out from `batch + 1` alone.
    lists = "q", "kv", "table", "tree"
    edges = "batch+1" if {"k_positions", "last_lengths"} & {*names} else "edges"
    heads = "" if arguments["role"] == "latent_prefill" else "2 kv_heads"
    every = [
        Parameter("q", f"{tokens} heads dim"),
        Parameter("k", "keys kv_heads dim"),
        Parameter("v", f"keys kv_heads {v_dim}"),
        Parameter("out", f"{tokens} heads {v_dim}"),
        *(Parameter(f"{name}_offsets", edges, "int32") for name in lists),
        *(Parameter(name, "batch", "int32") for name in ("last_lengths", "k_positions")),
        Parameter("length_info", "3 batch", "int32"),
        Parameter("pages", f"page_count {heads} page dim"),
        Parameter("table", "entries", "int32"),
        Parameter("tree", "nodes 2", "int32"),
        Parameter("q_positions", tokens, "int32"),
        Parameter("lse", f"{tokens} heads", "float32"),
    ]
    by_name = {parameter.name: parameter for parameter in every}
    return [by_name[name] for name in names if name not in _SCALARS]


def _loops(declared: Declared) -> tirx.PrimFunc:
    pooled = declared.arguments["pooled"]

    def as_passed(tensor: Buffer) -> Buffer:
        """The cache's lists are views into one array."""
        if str(tensor.dtype) != "int32" and not (tensor.name == "pages" and pooled):
            return tensor
        start = Var(f"{tensor.name}_start", "int64")
        return tirx.decl_buffer(
            tensor.shape, tensor.dtype, tensor.name, elem_offset=start, layout=None
        )

    parameters = [
        Var(name, _SCALARS[name]) if name in _SCALARS else as_passed(declared.tensors[name])
        for name in _SIGNATURES[declared.arguments["role"]].split()
    ]
    return plain_attention(cache_meaning(declared.arguments, parameters))


CACHE_ATTENTION = Spec(_cache_attention, _parameters, _loops, _check, labelled=True)
