"""A rule takes only what it understands: whatever it takes must do what the plain function does.

The functions are TVMScript with slots. Each slot lists its usual text, and then its mutations.
"""

import random

import pytest
import torch
import tvm
from support import A100, H100, both_devices, cpu_kernel, guarded, kernel_on
from test_contraction import kernel_of
from tvm.script import tirx as T

from tirsched import schedules
from tirsched.schedules._families import rules_with
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.rule import choose

pytestmark = pytest.mark.filterwarnings("error:the .* rule failed")

APART, INSIDE = "    for {}:\n        if True:", "            if True:"  # where the last block lies
PRODUCT = (
    """
def main(x: T.Buffer((2, {m}, 32), "float16"), w: T.Buffer((3, 16, 32), "{w_type}"),
         s: T.Buffer((32, 16), "{s_type}"), ids: T.Buffer((32,), "int32"),
         y: T.Buffer((2, {m}, 16), "float32")):
    t = T.sblock_alloc_buffer((2, {m}, 16), "float32")
    for b, i, j in T.grid(2, {m}, 16):
        for k in range({depth}):
            with T.sblock("sum"):
                vb, vi, vj = T.axis.remap("SSS", [b, i, j])
                vk = T.axis.reduce(32, {k})
                {guard}
                with T.init():
                    t[vb, vi, vj] = {start}
                t[vb, vi, vj] = t[vb, vi, vj] {update} f32({x}) * f32({w})
{place}
                with T.sblock("out"):
                    vb, vi, vj = T.axis.remap("SSS", [b, i, j])
                    y[vb, vi, {column}] = {result}
""",
    {
        "m": ["3", "1", "20"],
        "w_type": ["float16"],
        "s_type": ["float16", "float32", "int8", "float64"],
        "depth": ["32", "31"],
        "k": ["k", "k", "(k + 1) % 32"],
        "guard": ["", "", "T.where(k != 3)"],
        "start": ["f32(0)", "f32(0)", "f32(1)", "f32(s[0, vj])"],
        "update": ["+", "+", "-", "* f32(-1) +"],
        "x": [
            "x[vb, vi, vk]",
            "x[1 - vb, vi, 31 - vk]",
            "x[vb, 0, vk // 2]",
            'x[vb, vi, T.Cast("int32", T.Cast("uint8", vk * 24)) // 8]',
            "x[vb, vi, (ids[vk] + 1) * 7]",
            "T.if_then_else(vk > 0, x[vb, vi, vk - 1], T.float16(1))",
        ],
        "w": [
            "w[vb, vj, vk]",
            "w[0, 15 - vj, vk]",
            "w[(ids[vb] + 3) % 3, vj, vk]",
            "T.Select(ids[vb] < 0, w[2, vj, vk], w[T.max(ids[vb], 0), vj, vk])",
            "T.if_then_else(ids[vb] >= 0, w[ids[vb], vj, vk], w[2, vj, vk])",
            'w[0, vj, vk] * T.Cast("float16", s[ids[vk] + 1, vj])',
            'w[0, vj, vk] * T.Cast("float16", s[vk // 8, vj])',
            "w[vk % 3, vj, vk]",
            "w[0, vj, (vk + vj) % 32]",
            "w[0, vj, vk] + w[ids[vb] + 1, vj, vk]",
        ],
        "place": [APART.format("b, i, j in T.grid(2, y.shape[1], 16)"), "        if True:", INSIDE],
        "column": ["vj", "15 - vj"],
        "result": [
            "t[vb, vi, vj]",
            "t[vb, vi, vj] + f32(s[vi, vj])",
            "t[vb, vi, 0]",
            'f32(s[T.Cast("int32", t[vb, vi, vj]) % 32, vj])',
            "T.Select(t[vb, vi, vj] > 0, t[vb, vi, vj], f32(s[ids[vi] + 1, vj]))",
            "t[vb, vi, vj] + y[vb, vi, vj]",
        ],
    },
)
ROWS = (
    """
def main(x: T.Buffer((8, 16), "float32"), ids: T.Buffer((32,), "int32"),
         y: T.Buffer((8, 16), "float32")):
    u = T.sblock_alloc_buffer((8, 16), "float32")
    t = T.sblock_alloc_buffer((8,), "float32")
    for i, j in T.grid(8, 16):
        with T.sblock("before"):
            vi, vj = T.axis.remap("SS", [i, j])
            u[vi, vj] = {before}
    for i in range(8):
        for j in range({width}):
            with T.sblock("fold"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    t[vi] = {start}
                t[vi] = {update}
{place}
                with T.sblock("out"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    {guard}
                    y[{row}, vj] = {result}
""",
    {
        "before": [
            "x[vi, vj] * 2",
            "x[7 - vi, vj]",
            "x[vi, 15 - vj]",
            "x[ids[vi] + 1, vj]",
            "x[vi, vj // 2]",
            "T.if_then_else(vj >= 8, x[vi, vj - 8], f32(3))",
            "T.Select(vj > vi, x[vi, vj], f32(0))",
            "T.if_then_else(ids[vi] >= 0, x[ids[vi], vj], x[0, vj])",
            "x[vi, ids[vj] + 1]",
        ],
        "width": ["16", "16", "8"],
        "start": ["f32(0)", "f32(5)", "x[vi, 0]"],
        "update": [
            "t[vi] + u[vi, vj]",
            "T.max(t[vi], u[vi, vj])",
            "T.min(u[vi, vj], t[vi])",
            "t[vi] - u[vi, vj]",
            "t[vi] + u[7 - vi, vj]",
            "t[vi] + u[vi, vj] * f32(vj)",
            "t[vi] + t[vi] + u[vi, 0]",
        ],
        "place": [APART.format("i, j in T.grid(8, 16)"), "        for j in range(16):", INSIDE],
        "guard": ["", "", "T.where(j != 5)"],
        "row": ["vi", "7 - vi", "vi // 2"],
        "result": [
            "u[vi, vj] - t[vi]",
            "t[vi]",
            "u[vi, vj] - t[0]",
            "u[vi, vj] - t[vi // 2]",
            "T.if_then_else(t[vi] > 0, u[vi, vj], x[0, vj])",
            'x[T.Cast("int32", t[vi]) % 8, vj]',
            "y[vi, vj] + t[vi]",
        ],
    },
)
STORES = (
    """
def main(x: T.Buffer((8, 16), "float32"), ids: T.Buffer((32,), "int32"),
         y: T.Buffer((2, 9, 16), "float32")):
    for i, j in T.grid(8, 16):
        with T.sblock("copy"):
            vi, vj = T.axis.remap("SS", [i, j])
            if {guard}:
                y[0, {row}, vj] = {value}
            {second}:
                y[{place}] = x[7 - vi, vj] * 2
""",
    {
        "guard": ["ids[vi] >= 0", "vi > 2", "vj > 7", "vj > 4", "x[vi, 0] > 0", "x[vi, vj] > 0"],
        "row": ["vi", "vi + 1", "7 - vi", "vi // 2", "0"],
        "value": ["x[vi, vj]", "x[vi, vj] + y[0, vi, vj]", "x[0, vj] * x[vi, 3]"],
        "second": ["else", "if vi >= 0", "if vi > 5"],
        "place": ["1, vi, vj", "0, vi, vj", "0, vi + 1, vj", "1, vi, 15 - vj"],
    },
)


def function(template, **mutations):
    text, slots = template
    text = text.format(**{name: options[0] for name, options in slots.items()} | mutations)
    names = {"T": T, "f32": lambda value: tvm.tirx.convert(value).astype("float32")}
    return tvm.script.from_source("@T.prim_func(s_tir=True)" + text, names)


def is_taken(func, target=H100):
    return any(rule.apply(func, target, False) for rule in schedules.rules())


def assert_same_as_plain(func, device, target=H100, plain=None):
    """Small whole numbers, so that the order of a sum does not matter."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for buffer in func.params:
        values = torch.randint(-3, 4, [*map(int, buffer.shape)], generator=generator)
        values = (torch.arange(32) * 2 % 3 - 1) if buffer.name == "ids" else values
        tensors.append(values.to(getattr(torch, str(buffer.dtype))))
    ours = [tensor.clone().to(device) for tensor in tensors]
    cpu_kernel(plain or func)(*tensors)
    if choose(rules_with(), func, target):
        kernel = kernel_on(device, func, target)
    else:
        kernel = kernel_of(Contraction().apply(func, target, False).mod, target, device)
    guarded(kernel)(*ours)
    assert torch.equal(ours[-1].cpu(), tensors[-1])


@both_devices
@pytest.mark.parametrize(
    "template, rounds", [(PRODUCT, 60), (ROWS, 60), (STORES, 30)], ids=["product", "rows", "stores"]
)
def test_whatever_is_taken_means_the_same(template, rounds, device):
    draws, taken = random.Random(0), 0
    for turn in range(rounds):
        slots = (item for item in template[1].items() if draws.random() < 0.4)
        mutations = {name: draws.choice(options) for name, options in slots}
        func, target = function(template, **mutations), (H100, A100)[turn % 2]
        print(mutations)
        if is_taken(func, target):
            assert_same_as_plain(func, device, target)
            taken += 1
    assert rounds / 8 < taken < rounds


@pytest.mark.parametrize(
    "template, mutation",
    [
        pytest.param(ROWS, {"place": INSIDE, "result": "t[vi]"}, id="running sum"),
        pytest.param(PRODUCT, {"place": INSIDE}, id="running product"),
        pytest.param(PRODUCT, {"w": "w[0, vj, vk] * s[ids[vk] + 1, vj]"}, id="act-order"),
        pytest.param(PRODUCT, {"result": PRODUCT[1]["result"][3]}, id="table by the sum"),
        pytest.param(PRODUCT, {"w_type": "int4"}, id="int4"),
        pytest.param(STORES, {"row": "vi // 2"}, id="two writers"),
    ],
)
def test_what_is_half_understood_is_declined(template, mutation):
    assert is_taken(function(template)) and not is_taken(function(template, **mutation))


@both_devices
def test_weights_selected_for_a_negative_id_are_used(device):
    select = "(ids[vb] < 0, w[2, vj, vk], w[ids[vb], vj, vk])"
    ours, plain = (function(PRODUCT, w=f"T.{name}{select}") for name in ("Select", "if_then_else"))
    assert_same_as_plain(ours, device, plain=plain)
