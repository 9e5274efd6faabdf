"""Grouped products and top-k that arrive with their threads, in the forms that MLC-LLM's have."""

import pytest
import torch
import tvm
from support import A100, H100, assert_builds, cpu_kernel, kernel_on, planned
from tvm.script import tirx as T

import tirsched
from tirsched._measure.checker import allowed_error, largest_error
from tirsched._measure.references.weights import dequantize
from tirsched._relax.calls import LEFT
from tirsched._relax.mixture.replace import replace_mixture_kernels
from tirsched.schedules.core.labels import label_of
from tirsched.schedules.core.rule import CHOSEN

EXPERTS, N, K = 5, 72, 64
GROUPED = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer(("rows", 64), "float16"), WEIGHTS, starts: T.Buffer((6,), "INDEX"),
         out: T.Buffer(("rows", 72), "float16")):
    T.func_attr({"tirx.is_scheduled": True})
    for cta in T.thread_binding(7, thread="blockIdx.x"):
      with T.sblock("cta"):
        me = T.axis.spatial(7, cta)
        T.reads(x[:, :], w[:, :, :], starts[:])
        T.writes(out[:, :])
        state = T.sblock_alloc_buffer((2,), "INDEX", scope="local")
        state[0] = me
        for turn in range(5):
          e: T.int32 = turn
          state[1] = starts[e + 1]
          while state[0] < (state[1] - starts[e] + 3) // 4 * 3:
            top: T.INDEX = starts[e] + state[0] // 3 * 4
            left: T.INDEX = state[0] % 3 * 32
            T.tvm_storage_sync("shared")
            with T.sblock("tile"):
              xs = T.sblock_alloc_buffer((4, 64), "float16", scope="shared")
              ws = T.sblock_alloc_buffer((32, 64), "float16", scope="shared")
              sums = T.sblock_alloc_buffer((4, 32), "float32", scope="local")
              for thread in T.thread_binding(32, thread="threadIdx.x"):
                for a in range(4):
                  with T.sblock("start"):
                    i, j = T.axis.remap("SS", [a, thread])
                    sums[i, j] = T.float32(0)
                for a, c in T.grid(4, 64):
                  with T.sblock("x"):
                    i, k = T.axis.remap("SS", [a, c])
                    xs[i, k] = T.if_then_else(top + i < state[1], x[top + i, k], T.float16(0))
                for c in range(64):
                  with T.sblock("w"):
                    j, k = T.axis.remap("SS", [thread, c])
                    ws[j, k] = T.if_then_else(left + j < 72, WEIGHT, T.float16(0))
                for a, step, c in T.grid(4, 2, 32):
                  with T.sblock("sum"):
                    i, j = T.axis.remap("SS", [a, thread])
                    k = T.axis.reduce(64, step * 32 + c)
                    sums[i, j] = sums[i, j] + T.Cast("float32", xs[i, k] * ws[j, k])
                for a in range(4):
                  with T.sblock("out"):
                    i, j = T.axis.remap("SS", [a, thread])
                    if top + i < state[1] and left + j < 72:
                      out[top + i, left + j] = T.Cast("float16", sums[i, j])
            state[0] = state[0] + 7
          state[0] = state[0] - (state[1] - starts[e] + 3) // 4 * 3
"""
DENSE = {"WEIGHTS": 'w: T.Buffer((5, 72, 64), "float16")', "WEIGHT": "w[e, left + j, k]"}
Q4 = {
    "WEIGHTS": 'w: T.Buffer((5, 72, 8), "uint32"), s: T.Buffer((5, 72, 2), "float16")',
    "WEIGHT": '(T.Cast("float16", w[e, left + j, k // 8] >> T.Cast("uint32", k % 8 * 4)'
    " & T.uint32(15)) - T.float16(7)) * s[e, left + j, k // 32]",
}
TOP = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer(("rows", 40), "float16"), values: T.Buffer(("rows", 2), "float16"),
         ids: T.Buffer(("rows", 2), "int32")):
    T.func_attr({"tirx.is_scheduled": True})
    best = T.sblock_alloc_buffer((2,), "float16", scope="local")
    for row in T.thread_binding(x.shape[0], thread="blockIdx.x"):
        best[0] = T.min_value("float16")
        best[1] = T.min_value("float16")
        for e in range(40):
            if x[row, e] > best[0]:
                best[1] = best[0]
                ids[row, 1] = ids[row, 0]
                best[0] = x[row, e]
                ids[row, 0] = e
            elif x[row, e] > best[1]:
                best[1] = x[row, e]
                ids[row, 1] = e
        for n in range(2):
            values[row, n] = VALUE
"""
SOFTMAX = "T.Cast('float16', EXP(best[n])) / (EXP(best[0])) + EXP(best[1]))))".replace(
    "EXP(", "T.exp(T.Cast('float32', "
)


def written(text, words, edit=("", "")):
    for word, value in words.items():
        text = text.replace(word, value)
    assert edit[0] in text
    return tvm.script.from_source(text.replace(*edit), extra_vars={"T": T})


def replaced(func):
    return replace_mixture_kernels()(tvm.IRModule({"main": func}))["main"]


def runnable(func, device, target):
    return cpu_kernel(func) if target is None else kernel_on(device, func, target)


every_form = pytest.mark.parametrize(
    "device, target",
    [
        ("cpu", None),
        *(("cpu", target) for target in (H100, A100)),
        *(pytest.param("cuda", target, marks=pytest.mark.gpu) for target in (H100, A100)),
    ],
    ids=["plain", "h100", "a100", "h100-gpu", "a100-gpu"],
)


@every_form
@pytest.mark.parametrize("words, index", [(DENSE, "int32"), (Q4, "int64")], ids=["dense", "q4"])
def test_a_grouped_product(words, index, device, target):
    torch.manual_seed(0)
    kernel = runnable(replaced(written(GROUPED, words | {"INDEX": index})), device, target)
    weights = [torch.randn(EXPERTS, N, K).half()]
    if words is Q4:
        pairs = torch.randint(256, (EXPERTS, N, K // 2), dtype=torch.uint8)
        weights = [pairs.view(torch.uint32), torch.randn(EXPERTS, N, 2).half()]
    for counts in [
        [3, 0, 20, 0, 1],
        *[[0, 90, 1, 0, 9], [0, 0, 2000, 1, 300]] * (device == "cuda"),
    ]:
        x, starts = torch.randn(sum(counts), K).half(), torch.tensor([0, *counts]).cumsum(0)
        out = torch.full((len(x), N), torch.nan, device=device).half()
        kernel(*(t.to(device) for t in (x, *weights, starts.to(getattr(torch, index)))), out)
        exact, plain = (
            torch.cat([*map(torch.mm, x.to(kind).split(counts), dequantize(weights, kind).mT)])
            for kind in (torch.float64, torch.float16)
        )
        assert largest_error(out.cpu(), exact) <= allowed_error(plain, exact)


@pytest.mark.parametrize(
    "edit",
    [
        ("T.float32(0)", "T.float32(1)"),
        ("T.float16(7)", "T.float16(8)"),
        ("x[top + i, k]", "x[top + i, 63 - k]"),
        ("s[e, left", "s[0, left"),
        ("[e, left", "[4 - e, left"),
        ("T.grid(4, 2, 32)", "T.grid(4, 1, 32)"),
        ("step * 32 + c", "step * 16 + c"),
        ('"float16", sums[i, j])', '"float16", T.max(sums[i, j], T.float32(0)))'),
        ("out[top + i, left + j]", "out[top + i, 71 - left - j]"),
        ("state[0] + 7", "state[0] + 8"),
        ("in range(5)", "in range(4)"),
        ("state[0] % 3 * 32", "state[0] % 3 * 24"),
        ("        state[0] = me", "        out[0, 0] = x[0, 0]\n        state[0] = me"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edited_product_stays(edit):
    func = written(GROUPED, Q4 | {"INDEX": "int32"}, edit)
    kept = replaced(func)
    assert "not that product's" in kept.attrs[LEFT]
    tvm.ir.assert_structural_equal(kept.body, func.body)


@every_form
@pytest.mark.parametrize("value", ["best[n]", SOFTMAX], ids=["values", "softmax"])
def test_top_k(value, device, target):
    x = torch.randn(9, 40, generator=torch.Generator().manual_seed(0)).mul(2).round().half()
    values, ids = x.new_empty(9, 2).to(device), torch.empty(9, 2, device=device).int()
    runnable(replaced(written(TOP, {"VALUE": value})), device, target)(x.to(device), values, ids)
    best, order = (part[:, :2] for part in x.double().sort(descending=True, stable=True))
    assert torch.equal(ids.cpu(), order.int())
    assert torch.equal(values.cpu(), (best.softmax(-1) if value == SOFTMAX else best).half())


@pytest.mark.parametrize(
    "edit",
    [
        ("e] > best[1]", "e] >= best[1]"),
        ("range(40)", "range(39)"),
        ('best[1] = T.min_value("float16")', "best[1] = T.float16(-100)"),
        ("= best[n]", "= best[1 - n]"),
        ("= best[n]", "= best[n] + best[n]"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edited_top_k_stays(edit):
    assert (
        "computes something else" in replaced(written(TOP, {"VALUE": "best[n]"}, edit)).attrs[LEFT]
    )


def test_apply_rules_schedules_both():
    functions = written(GROUPED, DENSE | {"INDEX": "int32"}), written(TOP, {"VALUE": SOFTMAX})
    named = {f"f{at}": func.without_attr("global_symbol") for at, func in enumerate(functions)}
    mod = (apply := tirsched.apply_rules(H100))(tvm.IRModule(named))
    assert all(CHOSEN in func.attrs for func in mod.functions.values())
    tvm.ir.assert_structural_equal(apply(mod), mod)
    assert [label_of(replaced(func)) for func in functions] == ["expert_runs", "top_k"]
    assert_builds(planned(replaced(functions[0])))
