"""Relax's own attention operators, and PyTorch programs, through the pipeline."""

import pytest
import torch
import transformers
import tvm
from support import H100, Function, both_devices, imported, relax_main, relax_module
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tvm import relax, tirx

import tirsched
from tirsched import torch_ops
from tirsched._measure.checker import allowed_error, largest_error


def normal(*shape, dtype=torch.float16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def documented(q, k, v, bias=None, scale=None, causal=None, window=None):
    """What `relax.op.nn.attention`'s docstring says, in the inputs' type."""
    queries, keys = q.shape[1], k.shape[1]
    shift = {None: keys - queries, "TopLeft": 0, "BottomRight": abs(keys - queries)}[causal]
    behind = torch.arange(queries)[:, None] + shift - torch.arange(keys)
    seen = ((behind >= 0) | (causal is None)) & (behind.abs() < (window or 10**9))
    hidden = torch.where(seen, 0, -torch.inf).to(q)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    mask = hidden if bias is None else hidden + bias
    return sdpa(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def assert_right(got, meaning, *tensors):
    exact = meaning(*(t.double() if t.is_floating_point() else t for t in tensors))
    plain = meaning(*tensors)
    assert got.dtype == plain.dtype and largest_error(got, exact) <= allowed_error(plain, exact)


def relax_options(scale=None, causal=None, window=None):
    return {
        "scale": None if scale is None else tirx.FloatImm("float32", scale),
        "causal_mask": causal,
        "window_size": None if window is None else tirx.IntImm("int32", window),
    }


@both_devices
@pytest.mark.parametrize(
    "dtype, dims, biased, options",
    [
        ("float16", (16, 16), False, {"causal": "BottomRight"}),
        ("float16", (16, 16), True, {"causal": "TopLeft", "scale": 0.5, "window": 3}),
        ("bfloat16", (20, 12), False, {"window": 2}),
        ("float32", (16, 8), True, {"causal": "BottomRight", "window": 3}),
        ("float16", (8, 8), False, {"scale": -0.5}),
    ],
)
def test_one_build_has_the_documented_meaning_at_any_lengths(dtype, dims, biased, options, device):
    def shapes(queries, keys):
        tensors = [(2, queries, 4, dims[0]), (2, keys, 2, dims[0]), (2, keys, 2, dims[1])]
        return tensors + [(1, 4, queries, keys)] * biased

    mod = relax_module(
        lambda *inputs: relax.op.nn.attention(*inputs, **relax_options(**options)),
        *((shape, dtype) for shape in shapes(tirx.Var("m", "int64"), tirx.Var("n", "int64"))),
    )
    ours = dtype != "float32"
    assert ("tirsched Flash" in tirsched.report(mod, H100)) == ours
    call = relax_main(mod, device)
    for lengths in ((5, 9), (9, 7), (70, 70)):
        tensors = [normal(*s, dtype=getattr(torch, dtype), device=device) for s in shapes(*lengths)]
        assert_right(call(*tensors), lambda *t: documented(*t, **options), *tensors)


@both_devices
def test_very_negative_causal_scores_give_no_nan(device):
    mod = relax_module(
        lambda q, k: relax.op.nn.attention(q, k, k, causal_mask="TopLeft"),
        *[((1, 6, 1, 64), "float16")] * 2,
    )
    q = torch.full((1, 6, 1, 64), 10.0, device=device).half()
    assert (relax_main(mod, device)(q, -q) == -10).all()


@both_devices
def test_variable_lengths(device):
    def body(q, k, v, q_offsets, kv_offsets, longest):
        options = relax_options(0.4, "BottomRight", 4)
        return relax.op.nn.attention_var_len(q, k, v, q_offsets, longest, kv_offsets, **options)

    shapes, bounds = [(1, 9, 4, 8), (1, 12, 2, 8), (1, 12, 2, 8)], [[0, 2, 2, 9], [0, 5, 6, 12]]
    lists = [((4,), "int32"), ((4,), "int32"), ((), "int32")]
    mod = relax_module(body, *((shape, "float16") for shape in shapes), *lists)
    tensors = [normal(*shape, device=device) for shape in shapes]
    offsets = [torch.tensor(one, dtype=torch.int32, device=device) for one in (*bounds, 7)]

    def meaning(q, k, v):
        pieces = zip(q.split([2, 0, 7], 1), *(t.split([5, 1, 6], 1) for t in (k, v)), strict=True)
        return torch.cat([documented(*p, None, 0.4, "BottomRight", 4) for p in pieces], 1)

    assert_right(relax_main(mod, device)(*tensors, *offsets), meaning, *tensors)


@both_devices
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, mask: sdpa(q, k, k, mask, scale=0.7, enable_gqa=True),
        lambda q, k, mask: sdpa(q, k, k, is_causal=True, enable_gqa=True),
        lambda q, k, mask: sdpa(q[0, :2], k[0], k[0], mask.to(q.dtype)),
    ],
    ids=["mask", "causal", "bias"],
)
def test_imported_sdpa(function, device):
    tensors = normal(2, 4, 5, 16), normal(2, 2, 9, 16), normal(5, 9) > -0.5
    mod, tensors = imported(function, *tensors), [t.to(device) for t in tensors]
    assert ": tirsched Flash" in tirsched.report(mod, H100)
    assert_right(relax_main(mod, device)(*tensors), function, *tensors)


def test_imported_products_stay_in_half_precision():
    def layers(x, w, b):
        hidden = torch.nn.functional.linear(x, w, b)
        return torch.addmm(b, hidden @ w, w, beta=0.5, alpha=2)

    tensors = normal(20, 16), normal(16, 16), normal(16)
    mod = imported(layers, *tensors)
    assert tirsched.report(mod, H100).count("gemm:dtype=float16,") == 3
    assert_right(relax_main(mod, "cpu")(*tensors), layers, *tensors)


def test_our_operators_arrive_whole():
    def layers(q, x, scales):
        out, lse = torch_ops.attention(q, q, q, causal=True, lse=True)
        return out, lse, torch_ops.gemm_fp8(x, scales, x, scales)

    tensors = normal(1, 5, 2, 8), normal(4, 16, dtype=torch.float8_e4m3fn), torch.ones(4)
    mod = imported(layers, *tensors)
    assert tirsched.report(mod, H100).count(": tirsched ") == 2
    assert all(map(torch.equal, relax_main(mod, "cpu")(*tensors), layers(*tensors)))


def test_a_cumulative_sum_of_booleans_counts():
    flags = torch.tensor([True, True, False, True])
    assert relax_main(imported(lambda x: x.cumsum(0), flags), "cpu")(flags).tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.mul_(2) + 1, "must not change its inputs or buffers"),
        (lambda x: torch.linalg.eigvalsh(x), "TVM cannot import: _linalg_eigh"),
        (lambda x: sdpa(x, x, x, dropout_p=0.5), "must have no dropout"),
    ],
)
def test_what_cannot_be_imported_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        imported(function, torch.eye(8))


def test_a_hugging_face_model_in_bfloat16_with_a_dynamic_length():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 40, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attention_bias=True
    )
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    logits = Function(lambda ids: model(ids, use_cache=False).logits)
    logits.model = model
    length = {1: torch.export.Dim.DYNAMIC}  # PyTorch 2.11 cannot prove its guards for a named one
    program = torch.export.export(logits, (torch.arange(7)[None],), dynamic_shapes=((length,),))
    mod, weights = relax.frontend.detach_params(
        tirsched.from_torch(program, keep_params_as_input=True)
    )
    ids = torch.arange(11)[None]
    got = relax_main(mod, "cpu")(ids, *map(torch.from_dlpack, weights["main"]))
    with torch.no_grad():
        plain = logits(ids)
        exact = logits.double()(ids)
    assert largest_error(got, exact) <= allowed_error(plain, exact)
    assert ": tirsched Flash" in tirsched.report(mod, tvm.target.Target(H100))
