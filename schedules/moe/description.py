"""A mixture's tensors, as its kernels address them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.formats import Q4, Dense, Format, Mxfp4, ScaledFp8
from tirsched.tir_kernels._indexing import at, f32, i64
from tirsched.tir_kernels._moe.activation import ACTIVATIONS
from tirsched.tir_kernels._moe.experts import workspace_parts
from tirsched.tir_kernels._options import Arguments
from tirsched.tir_kernels._products.quantize import FP8_BLOCK, Q4_ZERO

Matrix = Callable[[Value, Value], ir.TensorLoad]  # where a row's 16-bit column lies


def format_of(kind: str | None, group: int, dtype: str) -> Format:
    formats = {None: Dense(), "q4": Q4(group, dtype, Q4_ZERO), "fp8": ScaledFp8(), "mxfp4": Mxfp4()}
    return formats[kind]


@dataclass(frozen=True)
class Weights:
    """One product's. With an activation, each of the `n` columns has a gate's row and another."""

    format: Format
    dtype: str
    n: int
    k: int
    values: Buffer
    scales: Buffer | None = None
    bias: Buffer | None = None
    activation: str | None = None
    interleaved: bool = False

    @property
    def experts(self) -> int:
        return int(self.values.shape[0])

    @property
    def parts(self) -> int:
        return 2 if self.activation else 1

    def row(self, column: Value, part: Value) -> Expr:
        """Past the edge the last column repeats, whose result is then dropped."""
        column = tirx.min(ex.i32(column), self.n - 1)
        return column * 2 + part if self.interleaved else column + part * self.n

    def tile_row(self, first_column: Expr, row: Expr) -> Expr:
        """A gate's rows lie one band above the others, so that one thread sums both."""
        band, within = row // wgmma.ROWS, row % wgmma.ROWS
        return self.row(first_column + band // self.parts * wgmma.ROWS + within, band % self.parts)

    def items(self, depth: Value) -> Value:
        """The 16-bit items that some weights take."""
        return depth * self.format.bits // 16

    def item(self, expert: Expr, row: Value, item: Value) -> ir.TensorLoad:
        return at(self.values, expert, row, item * 2 // ex.item_bytes(self.values.dtype))

    def scale(self, expert: Expr, row: Value, depth: Value) -> ir.TensorLoad:
        rows = FP8_BLOCK if isinstance(self.format, ScaledFp8) else 1
        return at(self.scales, expert, row // rows, depth // self.format.group)

    def bias_of(self, expert: Expr, row: Expr) -> Expr:
        return f32(0 if self.bias is None else at(self.bias, expert, row))

    def activated(self, sums: list[Expr]) -> Expr:
        """From a column's sums, with their biases."""
        if self.activation is None:
            return sums[0]
        return accurate(ACTIVATIONS[self.activation](*sums), rounded=True)


@dataclass(frozen=True)
class Grouped:
    """Each expert's run of sorted rows, times its weights."""

    weights: Weights
    rows: Expr  # at most
    start: Callable[[Expr], Expr]  # of an expert's run; the one after the last has the end
    source: Callable[[Expr], Expr]  # a sorted row's place in `x`
    x: Matrix
    out: Matrix
    plainly_read: list[Buffer]


def expert_runs(arguments: Arguments, tensors: dict[str, Buffer]) -> Grouped:
    """The product of `tir_kernels`' `EXPERT_RUNS`."""
    x, w, *scales, starts, out = read = list(tensors.values())
    own = format_of(arguments["weights"], arguments["group"], arguments["dtype"])
    weights = Weights(own, arguments["dtype"], arguments["n"], arguments["k"], w, *scales)

    def start(expert: Expr) -> Expr:
        return at(starts, expert) - at(starts, 0)

    return Grouped(weights, i64(x.shape[0]), start, ex.i32, partial(at, x), partial(at, out), read)


@dataclass(frozen=True)
class Layer:
    """`tir_kernels.moe`."""

    arguments: Arguments
    tensors: dict[str, Buffer]

    def __getitem__(self, name: str) -> Buffer:
        return self.tensors[name]

    @property
    def top_k(self) -> int:
        return int(self.arguments["top_k"])

    @property
    def tokens(self) -> Expr:
        return i64(self["x"].shape[0])

    @property
    def pairs(self) -> Expr:
        return ex.simplify(self.tokens * self.top_k)

    @cached_property
    def up(self) -> Weights:
        gated = self.arguments["activation"], bool(self.arguments["interleaved"])
        return self._weights("up", "inner", "hidden", *gated)

    @cached_property
    def down(self) -> Weights:
        return self._weights("down", "hidden", "inner", None, False)

    def _weights(self, name: str, n: str, k: str, gate: str | None, interleaved: bool) -> Weights:
        given, optional = self.arguments, map(self.tensors.get, (f"{name}_scales", f"{name}_bias"))
        own = format_of(given["weights"], given["group"], given["dtype"])
        sizes = int(given[n]), int(given[k])
        scales, bias = optional
        return Weights(
            own, given["dtype"], *sizes, self[f"w_{name}"], scales, bias, gate, interleaved
        )

    @cached_property
    def offsets(self) -> dict[str, Expr]:
        """Of the workspace's parts, and of its end."""
        parts = workspace_parts(self.pairs, self.up.experts, self.down.n, self.up.n)
        ends = itertools.accumulate(parts.values(), initial=i64(0))
        return dict(zip([*parts, "end"], map(ex.simplify, ends), strict=True))

    def word(self, part: str, index: Value) -> ir.TensorLoad:
        return at(self["workspace"], self.offsets[part] + i64(index))

    def number(self, part: str, index: Value) -> Expr:
        return tirx.reinterpret("int32", self.word(part, index))

    def x(self, token: Value, column: Value) -> ir.TensorLoad:
        return at(self["x"], token, column)

    def activated(self, row: Value, column: Value) -> ir.TensorLoad:
        return self.word("activated", i64(row) * (self.up.n // 2) + i64(column // 2))

    def results(self, row: Value, column: Value) -> ir.TensorLoad:
        return self.word("results", i64(row) * (self.down.n // 2) + i64(column // 2))

    def is_expert(self, number: Expr) -> Expr:
        return tirx.all(number >= 0, number < self.up.experts)

    @property
    def products(self) -> list[Grouped]:
        def start(expert: Expr) -> Expr:
            return self.number("starts", expert)

        def token(row: Expr) -> Expr:
            return self.number("tokens", row)

        read = list(self.tensors.values())
        return [
            Grouped(self.up, self.pairs, start, token, self.x, self.activated, read),
            Grouped(self.down, self.pairs, start, ex.i32, self.activated, self.results, read),
        ]
