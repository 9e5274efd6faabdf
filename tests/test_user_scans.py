"""Users' scans: written in TVMScript as their recurrence, and in transformers' models."""

import sys

import pytest
import torch
import transformers as hf
import tvm
from support import A100, H100, both_devices, builds_for_a_gpu, kernel_on, launches, planned
from test_mixture_models import assert_as_close_as_eager
from test_transformers import DECODER, WORDS, cast, mamba2, through_tvm, uncached
from tvm.script import tirx as T

import tirsched
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._torch.backend import backend
from tirsched._workload import parse_workload
from tirsched.schedules.core.rule import CHOSEN

# With MLC-LLM's tensors: the decay itself, and an output in float32.
DELTA = """
@T.prim_func(s_tir=True)
def main(q: T.Buffer(("n", "m", 1, 64), "float16"), k: T.Buffer(("n", "m", 1, 64), "float16"),
         v: T.Buffer(("n", "m", 2, 16), "float16"), decay: T.Buffer(("n", "m", 2), "float32"),
         beta: T.Buffer(("n", "m", 2), "float32"), first: T.Buffer(("n", 2, 64, 16), "float32"),
         out: T.Buffer(("n", "m", 2, 16), "float32"), s: T.Buffer(("n", 2, 64, 16), "float32")):
    seen = T.sblock_alloc_buffer((1,), "float32", scope="local")
    for b in T.thread_binding(q.shape[0], thread="blockIdx.x"):
        for h, p in T.grid(2, 16):
            for i in range(64):
                s[b, h, i, p] = first[b, h, i, p]
            for t in range(q.shape[1]):
                seen[0] = T.float32(0)
                out[b, t, h, p] = T.float32(0)
                for i in range(64):
                    s[b, h, i, p] = decay[b, t, h] * s[b, h, i, p]
                    seen[0] += T.Cast("float32", k[b, t, h // 2, i]) * s[b, h, i, p]
                for i in range(64):
                    key = T.Cast("float32", k[b, t, h // 2, i]) * beta[b, t, h]
                    s[b, h, i, p] += key * (T.Cast("float32", v[b, t, h, p]) - seen[0])
                    out[b, t, h, p] += s[b, h, i, p] * T.Cast("float32", q[b, t, 0, i]) / 8.0
"""
MAMBA = """
@T.prim_func(s_tir=True)
def main(x: T.Buffer((2, 64, 2, 16), "float16"), dt: T.Buffer((2, 64, 2), "float16"),
         A: T.Buffer((2,), "float32"), B: T.Buffer((2, 64, 1, 64), "float16"),
         C: T.Buffer((2, 64, 1, 64), "float16"), D: T.Buffer((2,), "float32"),
         y: T.Buffer((2, 64, 2, 16), "float16")):
    s = T.sblock_alloc_buffer((2, 2, 16, 64), "float32")
    total = T.sblock_alloc_buffer((1,), "float32")
    for b, h, p, n in T.grid(2, 2, 16, 64):
        s[b, h, p, n] = T.float32(0)
    for t, b, h, p in T.grid(64, 2, 2, 16):
        total[0] = D[h] * T.Cast("float32", x[b, t, h, p])
        for n in range(64):
            step = T.Cast("float32", dt[b, t, h])
            new = step * T.Cast("float32", x[b, t, h, p]) * T.Cast("float32", B[b, t, 0, n])
            s[b, h, p, n] = T.exp(A[h] * step) * s[b, h, p, n] + new
            total[0] += s[b, h, p, n] * T.Cast("float32", C[b, t, 0, n])
        y[b, t, h, p] = T.Cast("float16", total[0])
"""


def written(text, edit=("", "")):
    assert edit[0] in text
    return tvm.script.from_source(text.replace(*edit), extra_vars={"T": T})


@both_devices
@pytest.mark.parametrize(
    "seq, target", [(70, H100), (1, H100), pytest.param(40, A100, marks=pytest.mark.slow)]
)
def test_the_delta_rule(seq, target, device):
    sizes = f"batch=2,seq={seq},heads=2,key_heads=1,dim=64,v_dim=16,beta_dtype=float32"
    workload = parse_workload(f"gated_delta:{sizes},initial_states=1,final_states=1")
    kernel = kernel_on(device, written(DELTA), target)

    def call(q, k, v, g, beta, first, out, last):
        kernel(q, k, v, g.exp(), beta, first, wide := out.float(), last)
        out.copy_(wide)

    Checker(subject_for(workload, device)).check(call)


@both_devices
def test_mamba_2_even_where_its_state_grows(device):
    func = written(MAMBA)
    inputs = subject_for(
        parse_workload("ssd:batch=2,seq=64,heads=2,dim=16,state=64"), "cpu"
    ).inputs()
    inputs[2][0], inputs[1][:, 3] = 0.5, -0.05
    wanted, got = torch.empty_like(inputs[0]), torch.empty_like(inputs[0], device=device)
    tvm.compile(func, "llvm").mod["main"](*inputs, wanted)
    kernel_on(device, func)(*(one.to(device) for one in inputs), got)
    assert (got.cpu().float() - wanted).abs().max() <= 2**-9 * wanted.abs().max()


@pytest.mark.parametrize(
    "text, edit, reason",
    [
        (DELTA, ("- seen[0]", "+ seen[0]"), "neither"),
        (DELTA, ("decay[b, t, h] *", "decay[b, t, 1 - h] *"), "neither"),
        (DELTA, ("decay[b, t, h] *", "decay[b, t, h] * 0.999 *"), "more than"),
        (DELTA, ("beta[b, t, h]", "T.min(beta[b, t, h], decay[b, t, h])"), "more than"),
        (DELTA, ("v[b, t, h, p]", "v[b, t % 4096, h, p]"), "alike"),
        (DELTA, ("first[b,", "first[0,"), "alike"),
        (MAMBA, ("A[h] * step", "A[h] * step * 0.999"), "neither"),
        (MAMBA, ("T.grid(64, 2, 2, 16)", "T.grid(63, 2, 2, 16)"), "alike"),
        (MAMBA, ("for n in range(64)", "for n in range(64 - t // 60)"), "alike"),
        (MAMBA, ("for n in range(64)", "for n in range(63)"), "neither"),
    ],
    ids=lambda one: one[1] if isinstance(one, tuple) else "",
)
def test_what_only_looks_like_a_scan_is_declined(text, edit, reason):
    with pytest.raises(ValueError, match=reason):
        planned(written(text, edit))


def test_apply_rules_takes_a_scheduled_scan_and_leaves_an_edited_one():
    functions = {"same": written(DELTA), "edited": written(DELTA, ("- seen[0]", "+ seen[0]"))}
    marked = {
        n: f.without_attr("global_symbol").with_attr("tirx.is_scheduled", 1)
        for n, f in functions.items()
    }
    mod = tirsched.apply_rules(H100)(tvm.IRModule(marked))
    assert len(mod["same"].attrs[CHOSEN]) == 3
    tvm.ir.assert_structural_equal(mod["edited"].body, marked["edited"].body, map_free_vars=True)


def qwen3_next():
    linear = dict(linear_key_head_dim=64, linear_value_head_dim=32, linear_num_key_heads=2)
    linear |= dict(linear_num_value_heads=4, layer_types=["linear_attention", "full_attention"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        config = hf.Qwen3NextConfig(**DECODER, **linear, mlp_only_layers=[0, 1])
        return hf.Qwen3NextForCausalLM(config)


MODELS = {"mamba2": mamba2, "qwen3_next": qwen3_next}
each_model = pytest.mark.parametrize("name", MODELS)


def made(name):
    torch.manual_seed(0)
    return MODELS[name]().eval().requires_grad_(False).bfloat16(), cast(uncached(), torch.bfloat16)


@torch.no_grad()
@each_model
@pytest.mark.filterwarnings("error:the .* rule failed")
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_logits_through_from_torch(name, device):
    model, inputs = made(name)
    with tirsched.swap_scans(model):
        got, mod = through_tvm(model, inputs, device)
    assert_as_close_as_eager(got, model, inputs)
    families = [family for _, family in launches(mod)]
    assert "Scan" in families and {*families} <= {"Scan", "GEMM", "GEMV", "RowWise", "Flash"}
    assert device == "cuda" or builds_for_a_gpu(mod)


@torch.no_grad()
@each_model
@both_devices
def test_logits_through_the_backend(name, device):
    (model, inputs), reports = made(name), []
    torch.compiler.reset()
    compiled = torch.compile(model.to(device), backend=backend, options={"report": reports.append})
    with tirsched.swap_scans(model):
        got = compiled(inputs["input_ids"].to(device), use_cache=False)[0].cpu()
    assert_as_close_as_eager(got, model.cpu(), inputs)
    assert "stays with PyTorch" not in "".join(reports)
    assert device == "cpu" or "tirsched Scan" in "".join(reports)


@torch.no_grad()
@each_model
def test_a_cache_carries_the_state_and_float32_keeps_its_own_scan(name):
    (model, _), ids = made(name), torch.randint(WORDS, (1, 9))
    wanted = model(ids).logits[:, -1].float()
    with tirsched.swap_scans(model):
        first = model(ids[:, :8], use_cache=True)
        cache = {n: one for n, one in first.items() if n != "logits"}
        got = model(ids[:, 8:], **cache, use_cache=True).logits[:, -1]
        wide = model.float()(ids).logits
    assert (got - wanted).norm() < 0.03 * wanted.norm() and torch.equal(wide, model(ids).logits)


def test_a_model_without_a_scan_is_refused():
    with pytest.raises(ValueError, match="model must come from a file that has one of"):
        tirsched.swap_scans(torch.nn.Linear(1, 1))
