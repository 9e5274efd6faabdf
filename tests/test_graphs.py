"""Whole graphs: which operators share a kernel, and that the result stays the same."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support import (
    H100,
    both_devices,
    builds_for_a_gpu,
    fused_main,
    imported,
    launches,
    relax_main,
    relax_module,
)
from tvm import relax, tirx
from tvm.relax.frontend import nn

import tirsched
from tirsched._measure.checker import allowed_error, largest_error
from tirsched.schedules.core import blocks

AUTO = torch.export.Dim.AUTO
B, S, H, D = 2, 24, 4, 16


def normal(*shapes, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_fuses(function, tensors, families, device, lengths=None):
    """`lengths` gives each tensor's axis that is left open, or `None`."""
    axes = lengths and (tuple(None if at is None else {at: AUTO} for at in lengths),)
    mod = imported(function, *tensors, dynamic_shapes=axes)
    assert [family for _, family in launches(mod)] == families.split()
    got = fused_main(mod, device)(*(tensor.to(device) for tensor in tensors))
    exact = function(*(t.double() if t.is_floating_point() else t for t in tensors))
    for ours, plain, wide in zip(
        *(r if isinstance(r, list | tuple) else [r] for r in (got, function(*tensors), exact)),
        strict=True,
    ):
        assert ours.dtype == plain.dtype
        assert largest_error(ours.cpu(), wide) <= allowed_error(plain, wide)
    return mod


def heads(x, count=H):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def causal(scores):
    at = torch.arange(scores.shape[-1])
    return at[:, None] >= at


LOWEST = torch.finfo(torch.float16).min
# Ways in which models hide keys, given scores and a padding vector.
MASKS = {
    "fill": lambda s, keep: s.masked_fill(~causal(s), -torch.inf),
    "added": lambda s, keep: (
        s + torch.where(causal(s) & keep[:, None, None].bool(), 0.0, LOWEST).to(s.dtype)
    ),
    "multiplied": lambda s, keep: s + torch.full(s.shape[-2:], LOWEST, dtype=s.dtype) * ~causal(s),
    "triangle": lambda s, keep: s + torch.full(s.shape[-2:], -torch.inf, dtype=s.dtype).triu(1),
    "capped": lambda s, keep: torch.where(causal(s), (s / 3).tanh() * 3, LOWEST),
}


@both_devices
@pytest.mark.parametrize("mask, length", [*((name, None) for name in MASKS), ("added", 1)])
def test_attention_sees_through_heads_repeats_and_masks(mask, length, device):
    def attention(q, k, v, keep):
        k, v = (
            heads(t, H // 2)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v)
        )
        weights = MASKS[mask](heads(q) @ k.mT * D**-0.5, keep).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(2)

    keep = (torch.arange(S) < torch.tensor([[S], [9]])).long()
    tensors = [*normal((B, S, H * D), *[(B, S, H * D // 2)] * 2), keep]
    mod = assert_fuses(attention, tensors, "Flash", device, length and [length] * 4)
    problem = re.findall("attention:.*", tirsched.report(mod, H100))[-1]
    assert device == "cuda" or not length or builds_for_a_gpu(mod)
    assert "causal=1" in problem and "kv_heads=2" in problem and "bias" not in problem


def test_weights_that_are_also_returned_stay_apart():
    def attention(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert_fuses(attention, normal(*[(B, S, D)] * 3), "GEMM RowWise GEMM", "cpu")


def rms(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * wide.pow(2).mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype) * w


def decomposed_layer_norm(x, residual, w):
    centred = (total := x + residual) - total.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * w


def rotated_heads(x, wq, wk, wv, norm, cos):
    def rotated(t):
        t = rms(heads(t, t.shape[-1] // 32), norm)
        return t * cos + torch.cat([-t[..., 16:], t[..., :16]], -1) * cos.flip(0)[:1]

    q, k, v = (F.linear(x, w) for w in (wq, wk, wv))
    return F.scaled_dot_product_attention(
        rotated(q), rotated(k), heads(v, 2), enable_gqa=True
    ).transpose(1, 2)


def packed_gate(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.gelu(gate) * up


X, W = (B, S, 64), (128, 64)
# A function, its inputs' shapes, and the kernels that it must come to.
GRAPHS = {
    "gate": (lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), [X, W, W], "GEMM"),
    "packed gate": (packed_gate, [X, W], "GEMM"),
    "flat product": (
        lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w).view_as(x).relu() + x,
        [X, (64, 64), (64,)],
        "GEMM",
    ),
    "head split": (lambda x, w: heads(F.linear(x, w)).contiguous(), [X, W], "GEMM"),
    "layer norm": (decomposed_layer_norm, [(B, S, 100), (B, S, 100), (100,)], "RowWise"),
    "kept residual": (lambda x, y, w: (x + y, rms(x + y, w)), [X, X, (64,)], "RowWise"),
    "norm, then heads": (lambda x, w: heads(rms(x, w)) * 2, [X, (64,)], "RowWise"),
    "reshape with a cast": (lambda x: x.view(B, S, 4, 16).float(), [X], "RowWise"),
    "transpose": (lambda x, y: x.mT + y, [X, (64, 1)], "RowWise"),
}


@both_devices
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", GRAPHS)
def test_operators_share_kernels(name, dynamic, device):
    function, shapes, families = GRAPHS[name]
    lengths = [1 if len(shape) == 3 else None for shape in shapes] if dynamic else None
    assert_fuses(function, normal(*shapes), families, device, lengths)


def whisper_stem(x, w, b, second):
    return F.gelu(F.conv1d(F.gelu(F.conv1d(x, w, b, padding=1)), second, b, 2, 1)).mT + 1


@both_devices
@pytest.mark.parametrize(
    "function, shapes, families",
    [
        (
            whisper_stem,
            [(2, 8, 22), (768, 8, 3), (768,), (768, 768, 3)],
            "RowWise GEMM RowWise GEMM RowWise",
        ),
        (
            lambda x, w: F.conv2d(x, w, stride=8).flatten(2).mT,
            [(2, 3, 24, 16), (128, 3, 8, 8)],
            "RowWise GEMM",
        ),
        (
            lambda x, w: F.conv2d(x, w, padding=2, dilation=2),
            [(2, 8, 5, 6), (768, 8, 3, 3)],
            "RowWise GEMM RowWise",
        ),
        (lambda x, w: F.conv2d(x, w), [(2, 16, 12, 12), (32, 16, 3, 3)], "Contraction"),
    ],
    ids=["stem", "patches", "dilated", "few filters"],
)
def test_convolutions_with_many_filters_become_products(function, shapes, families, device):
    assert_fuses(
        function, [t / 8 for t in normal(*shapes)], families, device, [0] + [None] * len(shapes[1:])
    )


@both_devices
def test_q_k_and_v_are_one_product_and_their_norms_and_rotations_one_kernel(device):
    tensors = normal(X, W, (64, 64), (64, 64), (32,), (S, 32))
    assert_fuses(rotated_heads, [t / 4 for t in tensors], "GEMM RowWise Flash", device)


class Block(nn.Module):
    def __init__(self):
        self.qkv, self.out = (nn.Linear(64, n, dtype="float16") for n in (192, 64))

    def forward(self, x):
        parts = nn.split(self.qkv(x), 3, -1)
        q, k, v = (nn.permute_dims(nn.reshape(t, [B, -1, H, D]), [0, 2, 1, 3]) for t in parts)
        weights = nn.softmax(nn.matmul(q, nn.permute_dims(k, [0, 1, 3, 2])) / 4)
        return x + self.out(
            nn.reshape(nn.permute_dims(nn.matmul(weights, v), [0, 2, 1, 3]), x.shape)
        )


@both_devices
def test_relaxs_own_frontend(device):
    def meaning(x, w, b, w_out, b_out):
        mixed = F.scaled_dot_product_attention(*map(heads, F.linear(x, w, b).chunk(3, -1)))
        return x + F.linear(mixed.transpose(1, 2).flatten(2), w_out, b_out)

    mod, _ = Block().export_tvm({"forward": {"x": nn.spec.Tensor([B, "tokens", 64], "float16")}})
    assert [family for _, family in launches(mod)] == ["GEMM", "Flash", "GEMM"]
    tensors = [t / 4 for t in normal(X, (192, 64), (192,), (64, 64), (64,))]
    got, exact = (
        fused_main(mod, device, "forward")(*(t.to(device) for t in tensors)),
        meaning(*(t.double() for t in tensors)),
    )
    assert largest_error(got.cpu(), exact) <= allowed_error(meaning(*tensors), exact)


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(64, 64))

    def forward(self, x):
        return self.linear(x)


@pytest.mark.parametrize("as_inputs", [False, True])
def test_work_on_weights_is_done_once(as_inputs):
    program = torch.export.export(Normalised().half().requires_grad_(False), (*normal(X),))
    mod = tirsched.from_torch(program, keep_params_as_input=as_inputs)
    if as_inputs:
        mod = relax.transform.LiftTransformParams()(relax.frontend.detach_params(mod)[0])
    assert "main makes 1 launches" in tirsched.report(mod, H100)


@both_devices
def test_an_inlined_zero_keeps_a_nan(device):
    def function(x):
        return x * torch.zeros(4) + 1, torch.zeros(4) / x, x / -torch.zeros(4)

    x = torch.tensor([0, torch.nan, torch.inf, 2])
    got = fused_main(imported(function, x), device)(x.to(device))
    torch.testing.assert_close([one.cpu() for one in got], [*function(x)], equal_nan=True)


def test_results_share_no_memory():
    (x,) = normal((4, 8))
    a, b, c = relax_main(
        imported(lambda x: (x * 2, (x * 2).view(-1), x.view(-1).clone()), x), "cpu"
    )(x)
    a.zero_()
    assert len({tensor.data_ptr() for tensor in (a, b, c)}) == 3
    assert torch.equal(b, x.view(-1) * 2) and torch.equal(c, x.view(-1))


def test_a_read_stays_before_the_call_that_overwrites_its_tensor():
    def body(x):
        builder = relax.BlockBuilder.current()
        doubled = builder.emit(x + x)
        axes = [(tirx.Var("i", "int64"), 8)]
        buffer = tirx.decl_buffer((tirx.const(8, "int64"),), "float32")
        store = tirx.BufferStore(buffer, tirx.const(1, "float32"), [axes[0][0]])
        func = tirx.PrimFunc(
            [buffer], blocks.scope("root", blocks.nest("ones", axes, store, [], []), [])
        )
        ones = builder.emit(
            relax.call_tir_inplace(
                builder.add_func(func.with_attr("s_tir", True), "ones"), [x], [0], [x.ty]
            )
        )
        return doubled + ones

    x = torch.arange(8.0)
    assert torch.equal(relax_main(relax_module(body, ((8,), "float32")), "cpu")(x), x * 2 + 1)


def test_the_report_numbers_the_launches_and_gives_the_true_reason():
    mod = imported(lambda x, w: F.linear(x, w).cumsum(0).sum(0), *normal((S, 64), W))
    text = tirsched.report(mod, H100)
    assert re.search(r"main makes \d+ launches\n +1 +matmul\w* +tirsched GEMM\n", text)
    assert re.search(r"stock Dlight \w+\n  a reduction is not along each row\n", text)


@pytest.mark.gpu
def test_the_report_gives_each_calls_share_of_the_time():
    tensors = normal((4096, 4096), (4096, 4096), (4096,))
    mod = imported(lambda x, w, gain: F.linear(rms(x, gain), w), *tensors)
    text = tirsched.report(mod, tvm.target.Target.from_device("cuda"), inputs=tensors)
    norm, product = map(float, re.findall(r"([\d.]+)%", text))
    assert abs(norm + product - 100) < 0.2 and 0 < norm < product


def test_the_report_refuses_other_inputs():
    with pytest.raises(ValueError, match="inputs must be a list of main's 1 arguments"):
        tirsched.report(imported(torch.relu, *normal(X)), H100, inputs=[])


def test_a_constant_of_equal_elements_is_not_made_again_on_each_call():
    ones = relax.const(np.ones((64, 64), "float16"))
    mod = relax_module(lambda x: relax.op.matmul(x, ones), ((S, 64), "float16"))
    assert launches(mod) == [(1, "GEMM")]
    assert (fused_main(mod, "cpu")(torch.ones(S, 64).half()) == 64).all()
