"""`score_mod` and `mask_mod`, in the kernels and in both families of operators."""

from functools import partial

import pytest
import torch
from support import (
    A100,
    H100,
    both_devices,
    cpu_kernel,
    imported,
    kernel_on,
    relax_main,
    relax_module,
)
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import te, tirx
from user_attention import FORMS, TORCH, TVM, VARIANTS, Variant, Written

from tirsched import relax_ops, schedules, tir_kernels, torch_ops
from tirsched._torch.library import _library

SIZES = {"batch": 1, "q_len": 8, "kv_len": 8, "heads": 2, "dim": 32}


def mods(variant, functions):
    pairs = {"score_mod": variant.score, "mask_mod": variant.mask}
    return {name: partial(mod, functions) for name, mod in pairs.items() if mod}


def built(make, written, others, **options):
    aux = [te.placeholder(t.shape, str(t.dtype).removeprefix("torch.")) for t in others]
    sizes = {name: getattr(written, name) for name in SIZES} | {"kv_heads": 1, "causal": False}
    return make(**sizes, **mods(written.variant, TVM), aux=aux, **options)


def run(func, form, device, *tensors):
    kernel = (
        kernel_on(device, func, A100 if form == "ampere" else H100, FORMS[form])
        if form
        else cpu_kernel(func)
    )
    workspace = torch.full((schedules.workspace_size(func),), torch.nan, device=device)
    out = torch.full_like(tensors[0], torch.nan, device=device)
    kernel(*(t.to(device) for t in tensors), workspace, out)
    return out


@pytest.mark.parametrize("name", VARIANTS)
def test_the_plain_kernel(name):
    written = Written(VARIANTS[name], group=2)
    operands, others = written.inputs()
    out = run(built(tir_kernels.attention, written, others), None, "cpu", *operands, *others)
    written.assert_right(out, operands, others)


@both_devices
@pytest.mark.parametrize(
    "name, form",
    [
        pytest.param(name, form, marks=[pytest.mark.slow] * ((at + number) % 3 > 0))
        for at, name in enumerate(VARIANTS)
        for number, form in enumerate(FORMS)
    ],
)
def test_over_pages_a_query_has_its_position(name, form, device):
    """The queries are the last of each sequence's own length."""
    written = Written(VARIANTS[name], q_len=528, kv_len=528, group=2)
    (q, k, v), others = written.inputs()
    queries, lengths = 5 if form == "split" else 70, [528, 301]
    table = torch.randperm(66, dtype=torch.int32).view(2, 33)
    pages = torch.empty(66, 2, 1, 16, 32, dtype=q.dtype)
    pages[table.long()] = torch.stack([k, v], 2).view(2, 33, 16, 2, 1, 32).permute(0, 1, 3, 4, 2, 5)
    pages[table[1, 19:].long()] = torch.nan
    last = torch.stack([q[b, length - queries : length] for b, length in enumerate(lengths)])
    func = built(tir_kernels.paged_attention, written.but(q_len=queries), others)
    out = run(func, form, device, last, pages, table, torch.tensor(lengths).int(), *others)
    for b, length in enumerate(lengths):

        def mask(f, b, h, i, j, *tensors, length=length):
            own = written.variant.mask
            return (j < length) & (own(f, b, h, i, j, *tensors) if own else True)

        shorter = written.but(variant=Variant(written.variant.score, mask))
        shorter.assert_right(out[b], [q, k, v], others, part=(b, slice(length - queries, length)))


@both_devices
@pytest.mark.parametrize("form", FORMS)
def test_packed_sequences_with_a_mask_that_reads_a_tensor(form, device):
    written = Written(VARIANTS["documents"], q_len=140, kv_len=140, group=2)
    operands, others = written.inputs()
    func = built(tir_kernels.attention, written, others, packed=True)
    offsets = torch.tensor([0, 140, 280], dtype=torch.int32)
    out = run(func, form, device, *(t.flatten(0, 1) for t in operands), offsets, offsets, *others)
    written.assert_right(out.view(2, 140, 2, 32), operands, others)


@both_devices
@pytest.mark.parametrize(
    "name", ["alibi", "relative table", "documents", "capped window", "matrix"]
)
def test_both_families_of_operators(name, device):
    written = Written(VARIANTS[name], group=2)
    operands, others = written.inputs()
    tensors = [t.to(device) for t in (*operands, *others)]
    captured = {
        name: lambda *place, mod=mod: mod(*place, *tensors[3:])
        for name, mod in mods(written.variant, TORCH).items()
    }
    written.assert_right(torch_ops.attention(*tensors[:3], **captured), operands, others)

    def body(q, k, v, *aux):
        return relax_ops.attention(q, k, v, **mods(written.variant, TVM), aux=aux)

    mod = relax_module(body, *((t.shape, str(t.dtype)[6:]) for t in tensors))
    written.assert_right(relax_main(mod, device)(*tensors), operands, others)


@both_devices
def test_the_cache_keys_on_what_a_function_computes(device):
    q, settings = torch.randn(1, 40, 2, 32, device=device).half(), {"reach": 3}

    def near(b, h, i, j):
        return abs(i - j) < settings["reach"]

    for settings["reach"] in (3, 9, 3):
        assert torch.allclose(
            torch_ops.attention(q, q, q, mask_mod=near),
            torch_ops.attention(q, q, q, window=settings["reach"]),
            atol=2e-3,
        )
    builds = _library.cache_info().misses
    torch_ops.attention(q[:, :36], q, q, mask_mod=lambda b, h, x, y: (x - y).abs() < 9)
    assert _library.cache_info().misses == builds


@both_devices
@pytest.mark.parametrize("tracer", ["make_fx", "compile", "export"])
def test_a_traced_call_keeps_its_functions_and_their_tensors(tracer, device):
    def call(q, slopes):
        return torch_ops.attention(
            q,
            q,
            q,
            score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i),
            sinks=slopes,
            causal=True,
        )

    first, second = (
        [torch.randn(1, 40, 2, 32, device=device).half(), torch.rand(2, device=device)]
        for _ in "12"
    )
    traced = {
        "make_fx": lambda: make_fx(call)(*first),
        "compile": lambda: torch.compile(call, backend="aot_eager", fullgraph=True),
        "export": lambda: relax_main(imported(call, *first), device),
    }[tracer]()
    traced(*first)
    torch.testing.assert_close(traced(*second), call(*second), rtol=0, atol=2e-3)


def test_a_captured_placeholder_becomes_a_parameter_and_indices_wrap():
    table = te.placeholder((3,), "float32")
    func = tir_kernels.attention(**SIZES, score_mod=lambda s, b, h, i, j: s + table[j - i])
    q, values = torch.randn(1, 8, 2, 32).half(), torch.tensor([1.0, 2.0, 3.0])
    ahead = torch.arange(8) - torch.arange(8)[:, None]
    bias = torch.where((ahead >= -3) & (ahead < 3), values[ahead % 3], 0).half()
    expected = torch_ops.attention(q, q, q, bias=bias[None, None])
    for form in (None, "hopper"):
        torch.testing.assert_close(
            run(func, form, "cpu", q, q, q, values), expected, rtol=0, atol=2e-3
        )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"score_mod": 3}, "score_mod must be an element-wise function of"),
        ({"score_mod": lambda s: s}, r"function of \(score, b, h, i, j\)"),
        ({"mask_mod": lambda b, h, i, j: i > 0 and j > 0}, "mask_mod must .* cannot branch"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod must return a bool"),
        ({"mask_mod": lambda b, h, i, j: None}, "mask_mod must .* neither a number nor a tensor"),
        ({"mask_mod": lambda b, h, i, j: j < tirx.Var("n", "int64")}, "variable n is not"),
        (
            {"mask_mod": lambda b, h, i, j, t: t[i] > 0, "aux": [te.placeholder((2, 2))]},
            "2 integer indices",
        ),
        ({"aux": [torch.zeros(1)]}, "must be a te.placeholder"),
        ({"v_dim": 12}, "v_dim must be a multiple of 8"),
    ],
)
def test_bad_functions_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        tir_kernels.attention(**SIZES, **options)


def test_a_kernel_without_the_newer_options_has_the_label_that_stored_logs_hold():
    label = str(tir_kernels.attention(**SIZES).attrs["tirsched.kernel"])
    assert label.endswith('"split": null, "lse": false}')
