"""Whatever the attention rule takes must give the plain function's result, if that is a number.

The function is TVMScript with slots. Each slot lists its usual text, and then its mutations.
"""

import os
import random

import pytest
import torch
from support import A100, H100, both_devices, cpu_kernel, guarded, kernel_on, one_in
from test_mutations import function, is_taken

pytestmark = pytest.mark.filterwarnings("error:the .* rule failed")

ATTENTION = (
    """
def main(q: T.Buffer((2, 24, 16), "float16"), k: T.Buffer((2, 24, 16), "float16"),
         v: T.Buffer((2, 24, 16), "float16"), x: T.Buffer((24, 24), "float16"),
         ids: T.Buffer((24,), "int32"), y: T.Buffer((2, 24, 16), "float32")):
    p = T.sblock_alloc_buffer((2, 24, 24), "float32")
    s = T.sblock_alloc_buffer((2, 24, 24), "float32")
    e = T.sblock_alloc_buffer((2, 24, 24), "float32")
    m = T.sblock_alloc_buffer((2, 24), "float32")
    z = T.sblock_alloc_buffer((2, 24), "float32")
    o = T.sblock_alloc_buffer((2, 24, 16), "float32")
    for a, b, c, r in T.grid(2, 24, 24, 16):
        with T.sblock("products"):
            h, i, j, d = T.axis.remap("SSSR", [a, b, c, r])
            with T.init():
                p[h, i, j] = f32(0)
            p[h, i, j] = p[h, i, j] + f32({q}) * f32({k})
    for a, b, c in T.grid(2, 24, 24):
        with T.sblock("scores"):
            h, i, j = T.axis.remap("SSS", [a, b, c])
            s[h, i, j] = T.if_then_else({mask}, {score}, T.float32({fill}))
    for a, b, r in T.grid(2, 24, 24):
        with T.sblock("largest"):
            h, i, j = T.axis.remap("SSR", [a, b, r])
            with T.init():
                m[h, i] = T.float32({floor})
            m[h, i] = T.max(m[h, i], {compared})
    for a, b, c in T.grid(2, 24, 24):
        with T.sblock("weights"):
            h, i, j = T.axis.remap("SSS", [a, b, c])
            e[h, i, j] = {weight}
    for a, b, r in T.grid(2, 24, 24):
        with T.sblock("total"):
            h, i, j = T.axis.remap("SSR", [a, b, r])
            with T.init():
                z[h, i] = f32({start})
            z[h, i] = z[h, i] + {counted}
    for a, b, c, r in T.grid(2, 24, 16, 24):
        with T.sblock("sums"):
            h, i, d, j = T.axis.remap("SSSR", [a, b, c, r])
            with T.init():
                o[h, i, d] = f32(0)
            o[h, i, d] = o[h, i, d] + {used} * f32({v})
    for a, b, c in T.grid(2, 24, 16):
        with T.sblock("out"):
            h, i, d = T.axis.remap("SSS", [a, b, c])
            y[h, i, d] = {result}
""",
    {
        "q": [
            "q[h, i, d]",
            "q[1 - h, 23 - i, d]",
            "q[0, i, 15 - d]",
            "q[h, i // 4, d]",
            "q[h, j, d]",
        ],
        "k": [
            "k[h, j, d]",
            "k[0, 23 - j, d]",
            "k[h, ids[j] + 1, d]",
            "k[h, (i + j) % 24, d]",
            "q[h, j, d]",
        ],
        "v": [
            "v[h, j, d]",
            "v[1 - h, j // 2, d]",
            "v[h, j, 0]",
            "v[h, i, d]",
            "v[0, j, d] + v[1, j, d]",
        ],
        "mask": [
            "j < i",
            "ids[i] == ids[j] + 1",
            "i - j < 3 and j + h < i",
            "j * 2 > i + 30",
            "j % 5 == i // 5 or i > 20",
            "i > 4",
            "f32(j) < f32(i) * 0.5",
            "x[i, j] > T.float16(0.5)",
            "p[h, i, j] > f32(0)",
            "not (j >= i * i or j > 9)",
        ],
        "score": [
            "p[h, i, j] * T.float32(0.25)",
            "f32(0) - p[h, i, j]",
            "p[h, i, j] * f32(x[i, 0]) + f32(x[j, i])",
            "p[h, i, j] - f32(i - j) * f32(x[h, 0]) - f32(12)",
            "T.tanh(p[h, i, j] + f32(j)) * f32(4) + f32(j) / f32(8)",
            "T.max(p[h, i, j], f32(0))",
            "p[h, j, i]",
            "p[h, i, j] + T.Select(ids[j] > 0, T.float32(-1e9), f32(0))",
        ],
        "fill": ['"-inf"', "-1e30", "-1e4", "-3"],
        "floor": ['"-inf"', "-1e30", "-1e9", "0"],
        "compared": ["s[h, i, j]", "p[h, i, j]", "s[h, j, i]"],
        "weight": [
            "T.exp(s[h, i, j] - m[h, i])",
            "T.exp(s[h, i, j])",
            "T.exp2(s[h, i, j] - T.max(m[h, i], T.float32(-2e4)))",
            "T.exp((s[h, i, j] - m[h, i]) * T.float32(0.5))",
            "T.exp(s[h, i, j] - m[h, j])",
            "T.Select(j != 3, T.exp(s[h, i, j] - m[h, i]), f32(0))",
            'T.Select(s[h, i, j] == T.float32("-inf"), f32(0), T.exp(s[h, i, j] - m[h, i]))',
            'T.exp(s[h, i, j] - T.Select(m[h, i] == T.float32("-inf"), f32(0), m[h, i]))',
        ],
        "start": ["0", "0", "1"],
        "counted": ["e[h, i, j]", "e[h, i, j]", "e[h, i, j] * f32(2)", "e[h, i, 23 - j]"],
        "used": [
            "e[h, i, j]",
            "e[h, i, j] * f32(x[i, 1])",
            "e[h, i, j] * f32(x[1, j])",
            "e[h, j, i]",
        ],
        "result": [
            "o[h, i, d] / z[h, i]",
            "o[h, i, d] / (z[h, i] + T.float32(1e-6))",
            "o[h, i, d] / (z[h, i] + f32(1))",
            "o[h, i, d] / T.max(z[h, i], T.float32(1e-35))",
            "T.Select(z[h, i] > f32(0), o[h, i, d] / z[h, i], f32(7))",
            "T.Select(m[h, i] < T.float32(-1e20), f32(5), o[h, i, d] / z[h, i])",
            "o[h, i, d] / T.Select(z[h, i] == f32(0), f32(1), z[h, i])",
            "o[h, i, d] / (z[h, i] + T.exp(f32(x[h, 2]) - m[h, i]))",
            "o[1 - h, i, 15 - d] / z[1 - h, i] + f32(x[i, d])",
            "o[h, i, d] / z[0, i]",
            "o[h, i, d] / z[h, i] + m[h, i]",
        ],
    },
)


@both_devices
@pytest.mark.parametrize("part", one_in(2, range(2)))
def test_whatever_is_taken_means_the_same(part, device):
    """`MUTATION_ROUNDS` sets how many functions are drawn."""
    draws, taken, rounds = random.Random(part), 0, int(os.environ.get("MUTATION_ROUNDS", 40)) // 2
    torch.manual_seed(0)
    inputs = [
        *torch.randn(3, 2, 24, 16).half(),
        torch.randn(24, 24).half(),
        (torch.arange(24) // 9 - 1).int(),
    ]
    for turn in range(rounds):
        slots = (
            item
            for item in ATTENTION[1].items()
            if draws.random() < (0.2, 0.7)[item[0] in ("fill", "floor", "result", "mask")]
        )
        mutations = {name: draws.choice(options) for name, options in slots}
        func, target = function(ATTENTION, **mutations), (H100, A100)[turn % 2]
        print(mutations)
        if not is_taken(func, target):
            continue
        plain, ours = torch.empty(2, 24, 16), torch.full((2, 24, 16), torch.nan, device=device)
        cpu_kernel(func)(*inputs, plain)
        guarded(kernel_on(device, func, target))(*(t.to(device) for t in inputs), ours)
        numbers = plain.isfinite()
        torch.testing.assert_close(ours.cpu()[numbers], plain[numbers], rtol=2e-3, atol=4e-3)
        taken += 1
    assert rounds / 8 < taken < rounds
