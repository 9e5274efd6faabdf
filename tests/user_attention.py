"""Attention as users write it in te, and the same in PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch
from support import A100, H100, guarded, kernel_on
from tvm import te, tirx

from tirsched._measure.checker import allowed_error, largest_error
from tirsched.schedules.attention.problem import Mma, Wgmma

FORMS = {
    "hopper": Wgmma(128, 64, 2),
    "ampere": Mma(64, 32, 2, 1, 3),
    "split": Mma(16, 64, 1, 4, 4, 4),
}
# A score or a mask is written once, for either of these.
TVM = SimpleNamespace(
    tanh=tirx.tanh, exp2=tirx.exp2, abs=tirx.abs, where=tirx.Select, log=tirx.log,
    both=tirx.all, either=tirx.any, real=lambda x: x.astype("float32"),
    whole=lambda x: x.astype("int64"), clip=lambda x, a, b: tirx.min(tirx.max(x, a), b),
)  # fmt: skip
TORCH = SimpleNamespace(
    tanh=torch.tanh, exp2=torch.exp2, abs=torch.abs, where=torch.where, log=torch.log,
    both=torch.logical_and, either=torch.logical_or, real=lambda x: x.float(),
    whole=lambda x: x.long(), clip=torch.clamp,
)  # fmt: skip


@dataclass(frozen=True)
class Variant:
    """`score(f, s, b, h, i, j, *tensors)` and `mask(f, b, h, i, j, *tensors)`; `f` is above."""

    score: Callable | None = None
    mask: Callable | None = None
    tensors: Callable = lambda sizes: []


def _documents(z):
    return [(torch.arange(max(z.q_len, z.kv_len)) // torch.tensor([[70], [201]]))[: z.batch].int()]


def _tree(z):
    """Each query sees the first keys, and its ancestors among the last ones."""
    seen = torch.eye(z.q_len, dtype=torch.int32)
    for node in range(1, z.q_len):
        seen[node] |= seen[(node - 1) // 2]
    return [torch.cat([seen.new_ones(z.q_len, z.kv_len), seen], 1)[:, -z.kv_len :].contiguous()]


def _causal(f, b, h, i, j, *tensors):
    return j <= i


VARIANTS = {
    "plain": Variant(),
    "causal": Variant(mask=_causal),
    "alibi": Variant(
        lambda f, s, b, h, i, j, slopes: s + slopes[h] * f.real(j - i),
        _causal,
        lambda z: [2 ** -(torch.arange(z.heads) + 1.0)],
    ),
    "alibi both ways": Variant(
        lambda f, s, b, h, i, j: s - f.exp2(-f.real(h + 1)) * f.real(f.abs(i - j))
    ),
    "relative table": Variant(
        lambda f, s, b, h, i, j, table: s + f.real(table[h, f.clip(j - i, -20, 20) + 20]),
        tensors=lambda z: [torch.randn(z.heads, 41).half()],
    ),
    "matrix": Variant(
        lambda f, s, b, h, i, j, bias: (s + f.real(bias[b, i, j])) * 0.5,
        tensors=lambda z: [torch.randn(z.batch, z.q_len, z.kv_len).bfloat16()],
    ),
    "biases that cancel": Variant(
        lambda f, s, b, h, i, j, times: s + (times[i] - times[j]) * 0.01,
        tensors=lambda z: [1e9 + 64.0 * (torch.arange(max(z.q_len, z.kv_len)) % 5)],
    ),
    "documents": Variant(
        mask=lambda f, b, h, i, j, ids: f.both(j <= i, ids[b, i] == ids[b, j]), tensors=_documents
    ),
    "prefix": Variant(
        mask=lambda f, b, h, i, j, ends: f.either(j <= i, j < ends[b]),
        tensors=lambda z: [torch.tensor([130, 0], dtype=torch.int32)[: z.batch]],
    ),
    "window": Variant(mask=lambda f, b, h, i, j: f.both(j <= i, i - j < 50)),
    "capped window": Variant(
        lambda f, s, b, h, i, j: 3.0 * f.tanh(s / 3.0), lambda f, b, h, i, j: f.abs(i - j) < 40
    ),
    "chunked": Variant(mask=lambda f, b, h, i, j: i // 96 == j // 96),
    "tree": Variant(mask=lambda f, b, h, i, j, seen: seen[i, j] != 0, tensors=_tree),
    "rows without keys": Variant(
        mask=lambda f, b, h, i, j, first: f.both(j < i - h, j >= first[b]),
        tensors=lambda z: [torch.tensor([1, 140], dtype=torch.int64)[: z.batch]],
    ),
    "strided by head": Variant(mask=lambda f, b, h, i, j: (i + j + h) % 3 == 0),
}


@dataclass(frozen=True)
class Written:
    """One way to write it. In a layout, `x` is a head and its columns in one axis."""

    variant: Variant = VARIANTS["plain"]
    batch: int = 2
    q_len: int = 150
    kv_len: int = 264
    heads: int = 2
    group: int = 1
    dim: int = 32
    v_dim: int = 0
    dtype: str = "float16"
    work: str = "float32"
    out: str = ""
    layouts: tuple = ("bshd",) * 4
    symbolic: bool = False
    fill: float = -math.inf
    softmax: str = "before"
    sinks: bool = False
    epilogue: Callable = field(default=lambda f, y, d: y)

    def but(self, **changes):
        return replace(self, **changes)

    def inputs(self):
        """q, k and v as [b, s, h, d], and the others."""
        torch.manual_seed(0)
        dtype, kv_heads = getattr(torch, self.dtype), self.heads // self.group
        shapes = [(self.q_len, self.heads, self.dim), (self.kv_len, kv_heads, self.dim)]
        shapes.append((self.kv_len, kv_heads, self.v_dim or self.dim))
        others = self.variant.tensors(self) + [torch.randn(self.heads) + 2] * self.sinks
        return [torch.randn(self.batch, *shape).to(dtype) for shape in shapes], others

    def func(self, index=None):
        operands, others = self.inputs()
        batch, n, m = self.batch, self.q_len, self.kv_len
        if self.symbolic:
            batch, n, m = (te.var(name, "int64") for name in "bnm")
        sizes = [(batch, rows, *t.shape[2:]) for rows, t in zip((n, m, m), operands, strict=True)]
        q, k, v = (_Laid(*one) for one in zip(self.layouts, sizes, strict=False))
        tensors = [
            te.placeholder(one.shape, self.dtype, name)
            for one, name in zip((q, k, v), "qkv", strict=True)
        ]
        extra = [
            te.placeholder(t.shape, str(t.dtype)[6:], f"extra{at}") for at, t in enumerate(others)
        ]
        own, work, g = extra[: len(extra) - self.sinks], self.work, self.group
        d, rows = te.reduce_axis((0, self.dim), "d"), (batch, self.heads, n)

        def product(b, h, i, j):
            pair = tensors[0][q.at(b, i, h, d)], tensors[1][k.at(b, j, h // g, d)]
            return te.sum(pair[0].astype(work) * pair[1].astype(work), d)

        def score(b, h, i, j):
            s = products[b, h, i, j] * tirx.const(self.dim**-0.5, work)
            if self.variant.score:
                s = self.variant.score(TVM, s.astype("float32"), b, h, i, j, *own).astype(work)
            if self.variant.mask:
                seen = self.variant.mask(TVM, b, h, i, j, *own)
                return tirx.if_then_else(seen, s, tirx.const(self.fill, work))
            return s

        products = te.compute((*rows, m), product, "products")
        scores = te.compute((*rows, m), score, "scores")
        sink = (lambda h: extra[-1][h].astype(work)) if self.sinks else None
        weights, finish = _softmax(scores, self.softmax, sink)
        r, shape = te.reduce_axis((0, m), "r"), (batch, n, self.heads, sizes[2][-1])
        sums = te.compute(
            shape,
            lambda b, i, h, c: te.sum(
                tensors[2][v.at(b, r, h // g, c)].astype(work) * weights[b, h, i, r], r
            ),
        )
        laid = _Laid(self.layouts[3], shape)

        def result(*index):
            b, i, h, c = laid.place(index)
            return self.epilogue(TVM, finish(sums[b, i, h, c], b, h, i), c).astype(
                self.out or self.dtype
            )

        return te.create_prim_func([*tensors, *extra, te.compute(laid.shape, result, "out")], index)

    def reference(self, operands, others, dtype):
        q, k, v = (t.to(dtype).transpose(1, 2) for t in operands)
        k, v = (t.repeat_interleave(self.group, 1) for t in (k, v))
        own, scores = others[: len(others) - self.sinks], q @ k.mT * self.dim**-0.5
        index = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        if self.variant.score:
            scores = self.variant.score(TORCH, scores, *index, *own).to(dtype)
        if self.variant.mask:
            fill = max(self.fill, torch.finfo(dtype).min) if self.fill > -math.inf else self.fill
            scores = scores.masked_fill(~self.variant.mask(TORCH, *index, *own), fill)
        if self.sinks:
            sinks = others[-1].to(dtype)[:, None, None].expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
        means = (scores.softmax(-1).nan_to_num(0)[..., : self.kv_len] @ v).transpose(1, 2)
        return self.epilogue(TORCH, means, torch.arange(means.shape[-1])).to(dtype)

    def assert_right(self, got, operands, others, part=...):
        exact, plain = (
            self.reference(operands, others, t)[part] for t in (torch.float64, operands[0].dtype)
        )
        assert largest_error(got.cpu(), exact) <= allowed_error(plain, exact)

    def check(self, device, form=None):
        operands, others = self.inputs()
        laid = [_Laid(name, t.shape).of(t) for name, t in zip(self.layouts, operands, strict=False)]
        layout = _Laid(self.layouts[3], (*operands[0].shape[:3], operands[2].shape[3]))
        out = torch.full(
            layout.shape, torch.nan, dtype=getattr(torch, self.out or self.dtype), device=device
        )
        kernel = kernel_on(device, self.func(), A100 if form == "ampere" else H100, FORMS.get(form))
        guarded(kernel)(*(t.to(device) for t in (*laid, *others)), out)
        self.assert_right(layout.back(out), operands, others)


class _Laid:
    def __init__(self, letters, sizes):
        self.letters, self.sizes = letters, dict(zip("bshd", sizes, strict=True))
        self.shape = [(self.sizes | {"x": sizes[2] * sizes[3]})[one] for one in letters]

    def at(self, b, s, h, d):
        values = {"b": b, "s": s, "h": h, "d": d, "x": h * self.sizes["d"] + d}
        return tuple(values[one] for one in self.letters)

    def place(self, index):
        values = dict(zip(self.letters, index, strict=True))
        if "x" in values:
            values |= {"h": values["x"] // self.sizes["d"], "d": values["x"] % self.sizes["d"]}
        return [values[one] for one in "bshd"]

    def of(self, tensor):
        return (
            torch.einsum(f"bshd->{self.letters.replace('x', 'hd')}", tensor)
            .reshape(self.shape)
            .contiguous()
        )

    def back(self, tensor):
        letters = self.letters.replace("x", "hd")
        return torch.einsum(
            f"{letters}->bshd", tensor.reshape([self.sizes[one] for one in letters])
        )


def _softmax(scores, style, sink):
    """The weights, and what finishes their product with the values."""
    *rows, keys = scores.shape
    zero, one = (tirx.const(n, scores.dtype) for n in (0, 1))

    def along_keys(combine, tensor):
        r = te.reduce_axis((0, keys), "r")
        return te.compute(rows, lambda b, h, i: combine(tensor[b, h, i, r], r))

    def each(function):
        return te.compute(scores.shape, lambda b, h, i, j: function((b, h, i), (b, h, i, j)))

    largest = along_keys(te.max, scores)

    def shifted(value, row):
        if style == "no maximum":
            return te.exp(value)
        top = tirx.max(largest[row], sink(row[1])) if sink else largest[row]
        if style == "base 2":
            return tirx.exp2(value * math.log2(math.e) - top * math.log2(math.e))
        return te.exp(
            value - (tirx.Select(top == -math.inf, zero, top) if style == "guarded" else top)
        )

    exps = each(lambda row, at: shifted(scores[at], row))
    sums = along_keys(te.sum, exps)

    def total(*row):
        return sums[row] + shifted(sink(row[1]), row) if sink else sums[row]

    finishes = {
        "after": lambda y, *row: y / total(*row),
        "inverse": lambda y, *row: (one / total(*row)) * y,
        "epsilon": lambda y, *row: y / (total(*row) + 1e-9),
        "floor": lambda y, *row: y / tirx.max(total(*row), 1e-20),
        "guarded": lambda y, *row: tirx.if_then_else(total(*row) > 0, y / total(*row), zero),
    }
    if style in finishes:
        return exps, finishes[style]
    if style == "log":
        weights = each(lambda row, at: te.exp(scores[at] - (largest[row] + te.log(total(*row)))))
    else:
        weights = each(lambda row, at: exps[at] / total(*row))
    if style == "no NaN":
        divided = weights
        weights = each(lambda row, at: tirx.Select(tirx.isnan(divided[at]), zero, divided[at]))
    return weights, lambda y, *row: y
