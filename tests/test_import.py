"""`from_torch` keeps PyTorch's meaning, or refuses by name."""

import math
import os
import random
import re

import opinfo
import pytest
import torch
from support import ROOT, both_devices, builds_for_a_gpu, imported, one_in, relax_main
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_leaves

from tirsched._torch.aten import CONVERTERS

HALF, BRAIN = torch.float16, torch.bfloat16
INTS = torch.arange(-7, 9)
ODD = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0, 1.0, -2.5, 3e38])


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.manual_seed(math.prod(shape))).to(dtype)


def put(x, where, values):
    x = x.clone()
    x[where] = values
    return x


CASES = {
    "negative index": (lambda w: w[torch.tensor([-1, 3])], normal(5, 8)),
    "two indices apart": (lambda w, i: w[i % 3 - 3, :, i % 4], normal(3, 5, 4), INTS),
    "ints times a float": (lambda i: i * 0.5, INTS),
    "ints over an int": (lambda i: i / 2, INTS),
    "whole quotients": (lambda i: (i.div(-3, rounding_mode="trunc"), i // -3, i % -3), INTS),
    "float quotients": (
        lambda x: (x.div(0.1, rounding_mode="trunc"), x // 0.1, x % 3),
        INTS.float(),
    ),
    "integer powers": (lambda i: (i**3, i ** i.abs(), 2 ** i.abs()), INTS),
    "bytes wrap": (lambda i: ((i * 40 - 3) // 2, -i, i.sum()), INTS.to(torch.uint8)),
    "alpha": (lambda x: (torch.add(x, x.flip(0), alpha=2), x.sub(3, alpha=2)), normal(8)),
    "scalars out of range": (lambda x: x * 1e-8 * 1e5, normal(16, dtype=HALF) * 1e4),
    "small functions": (lambda x: (x.expm1(), x.log1p(), x.tanh()), normal(16) * 1e-9),
    "softplus": (lambda x: F.softplus(x).log(), INTS * 6.0),
    "large angles": (lambda i: ((i + 131072.0).sin(), (i + 131072.0).cos()), INTS),
    "NaN passes": (lambda x: (x.relu(), x.clamp(-1, 1), x.maximum(x.flip(0)), x * 0, x - x), ODD),
    "NaN compares": (lambda x: (x != x, ~(x < 1), x == x.flip(0), x.bool(), x.isinf()), ODD),
    "NaN wins": (lambda x: (x.amax(), x.argmin(), x[1:].min(0), x.sort(stable=True)), ODD),
    "NaN and infinity in bfloat16": (
        lambda x: (x.masked_fill(x > 0, -math.inf), x[1:].where(x[1:] > 0, math.nan)),
        normal(16, dtype=BRAIN),
    ),
    "NaN wins in bfloat16": (lambda x: (x.amax(), x.amin()), ODD.bfloat16()),
    "rounding by sums": (lambda x: (x + 12582912.0) - 12582912.0, normal(16) * 9),
    "bfloat16 pow": (lambda x: (x.pow(2), x.abs() ** x), normal(16, dtype=BRAIN)),
    "layer norm": (
        lambda x, w: F.layer_norm(x, (24,), w),
        normal(3, 24, dtype=BRAIN),
        normal(24, dtype=BRAIN),
    ),
    "layer norm far from 0": (lambda x: F.layer_norm(x + 1000, (500,)), normal(3, 500)),
    "any": (lambda i: ((i > 7).any(), (i.view(4, 4) > 2).any(1), (i > -9).all()), INTS),
    "convolution": (F.conv1d, *(normal(*s, dtype=HALF) for s in ((2, 4, 9), (6, 4, 3), (6,)))),
    "patches": (
        lambda x, w, b: F.conv2d(x, w, b, stride=4),
        *(normal(*s, dtype=BRAIN) for s in ((2, 3, 8, 8), (5, 3, 4, 4), (5,))),
    ),
    "pools": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 3)),
        normal(1, 2, 7, 8),
    ),
    "a product of bytes": (
        lambda x: torch.baddbmm(x, x, x, beta=3),
        INTS.byte().view(1, 4, 4).repeat(5, 3, 3),
    ),
    "slice by data": (lambda x, i: x[i[9].item() : i[12].item()] * 2, normal(8), INTS),
    "vector weight": (F.linear, normal(3, 8, dtype=HALF), normal(8, dtype=HALF)),
    "shared keys": (
        lambda q, k: sdpa(q, k, k),
        normal(3, 2, 5, 8, dtype=HALF),
        normal(1, 2, 7, 8, dtype=HALF),
    ),
    "five axes": (
        lambda q, k, bias: sdpa(q, k, k, bias),
        *(normal(*s, dtype=HALF) for s in ((2, 3, 2, 5, 8), (2, 1, 2, 7, 8), (3, 1, 5, 7))),
    ),
    "no keys": (lambda q: sdpa(q, q[:, :, :0], q[:, :, :0]), normal(1, 2, 5, 8, dtype=HALF)),
    "running sums": (
        lambda x: (x.cumsum(0), x.cumsum(1), (x > 0).cumsum(1)),
        normal(9, 300, dtype=BRAIN),
    ),
    "top k": (lambda x: x.topk(3), normal(4, 50)),
    "stores": (
        lambda x, i: (put(x, i[:3], 1.5), put(x, x > 0, 0.0), x.index_add(0, i.abs(), x)),
        normal(16, 3),
        INTS,
    ),
    "masks": (lambda x: (x[x > 0], x.nonzero()), normal(4, 5).relu()),
    "empty mask": (lambda x: (x[:0][x[:0] > 0].sum(), x + 1), normal(4, 5)),
    "cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1, normal(8)),
    "item": (lambda x, i: (x * x[0].item(), x + i[3].item()), normal(8), INTS),
    "nothing": (lambda x: (x[:0] * 2, x[:0].sum(), torch.cat([torch.tensor([]), x])), normal(8)),
}


def assert_like_eager(call, function, inputs, device):
    def exact():
        return tree_leaves(function(*(t.double() if t.is_floating_point() else t for t in inputs)))

    got = tree_leaves(call(*(t.to(device) for t in inputs)))
    for at, (ours, theirs) in enumerate(zip(got, tree_leaves(function(*inputs)), strict=True)):
        opinfo.assert_as_good(ours.cpu(), theirs, lambda at=at: exact()[at])


@both_devices
@pytest.mark.parametrize("name", one_in(2, CASES))
def test_each_case(name, device):
    function, *inputs = CASES[name]
    mod = imported(function, *inputs)
    assert_like_eager(relax_main(mod, device), function, inputs, device)
    assert device == "cuda" or builds_for_a_gpu(mod) or name in ("no keys", "nothing")


@both_devices
def test_sizes_as_values_with_a_dynamic_length(device):
    def function(x):
        n = x.shape[0]
        padded = F.pad(x, (0, 0, 1, n))[::2] / n**0.5
        return padded, x.mean(0), x[-3:].flatten() + torch.arange(12) * n, x.var(0), x[n // 2]

    length = {0: 2 * torch.export.Dim("half", min=3, max=99)}
    call = relax_main(imported(function, normal(8, 4), dynamic_shapes=((length,),)), device)
    for rows in (6, 50):
        assert_like_eager(call, function, [normal(rows, 4)], device)


@both_devices
def test_an_index_out_of_range_reads_nan_and_writes_nothing(device):
    x, ids = normal(3, 8), torch.tensor([0, 1])
    mod = imported(lambda x, i: (F.embedding(i, x), x[i], put(x, i, 0.0)), x, ids)
    *reads, written = relax_main(mod, device)(
        x.to(device), torch.tensor([2**40, -4], device=device)
    )
    assert all(read.isnan().all() for read in reads) and torch.equal(written.cpu(), x)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + torch.randn_like(x), "cannot import: randn_like"),
        (lambda x: F.dropout(x, training=True), "cannot import: native_dropout"),
        (lambda x: x.scatter_reduce(0, x.long(), x, "mean"), "scatter_reduce.*must be sum or prod"),
        (lambda x: x.to(torch.complex64), "_to_copy.*got torch.complex64"),
    ],
)
def test_what_has_no_translation_is_refused_by_name(function, message):
    with pytest.raises(ValueError, match=message):
        imported(function, torch.eye(4))


def test_the_manual_lists_what_imports():
    section = (ROOT / "docs" / "models.md").read_text().partition("### What imports")[2]
    listed = set(re.findall(r"\w+", section.partition("\n## ")[0]))
    assert {name.partition(".")[0] for name in CONVERTERS} <= listed


@both_devices
@pytest.mark.parametrize("part", one_in(8, range(8)))
def test_pytorchs_own_samples(part, device):
    """`OPINFO_SAMPLES` sets how many are drawn in all, and `OPINFO_SEED` which."""
    pytest.importorskip("expecttest", reason="PyTorch's samples need expecttest")
    draws = random.Random(f"{os.environ.get('OPINFO_SEED', 0)} {part}")
    verdicts, names = [], sorted(opinfo.operators())[part::8]
    while len(verdicts) < int(os.environ.get("OPINFO_SAMPLES", 200)) / 8:
        name, dtype = draws.choice(names), draws.choice(opinfo.DTYPES)
        if samples := opinfo.samples(name, dtype):
            print(name, dtype, (sample := draws.choice(samples)).summary())
            verdicts.append(opinfo.verdict(name, sample, device))
    assert verdicts.count("right") > len(verdicts) / 2


@pytest.mark.parametrize(
    "body, shapes",
    [
        (
            torch.conv_transpose2d,
            [(1, 2, 5, 5), (2, 4, 3, 3)],
        ),  # a stock rule's sum cannot be lowered
        (lambda x: x.amax(2), [(3, 2, 1, 2)]),
    ],
)
def test_what_only_cuda_trips_over(body, shapes):
    assert builds_for_a_gpu(imported(body, *(torch.randn(shape).half() for shape in shapes)))
