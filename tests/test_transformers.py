"""transformers' models, unmodified, through `from_torch` and the pipeline."""

import copy
import sys

import pytest
import torch
import transformers as hf
from support import H100, builds_for_a_gpu, fused_main, launches
from tvm import relax

import tirsched

BATCH, TOKENS, WORDS = 2, 40, 256
LAYERS = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
DECODER = dict(**LAYERS, vocab_size=WORDS, num_key_value_heads=2, head_dim=32)
WHISPER = dict(d_model=128, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=256)
MAMBA = dict(num_heads=8, head_dim=32, state_size=64, n_groups=1, chunk_size=16)


def tokens():
    return {"input_ids": torch.randint(WORDS, (BATCH, TOKENS))}


def uncached():
    return {**tokens(), "use_cache": False}


def padded():
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 13]])
    return {**tokens(), "attention_mask": mask.long()}


def far_positions():
    return {**uncached(), "position_ids": torch.arange(131072 - TOKENS, 131072).repeat(BATCH, 1)}


def mamba2():
    with pytest.MonkeyPatch.context() as patch:  # transformers would give it the CPU's tensors too
        patch.setitem(sys.modules, "mamba_ssm", None)
        config = hf.Mamba2Config(**MAMBA, vocab_size=WORDS, hidden_size=128, num_hidden_layers=2)
        return hf.Mamba2ForCausalLM(config)


# Each model, and its inputs.
MODELS = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), far_positions),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), uncached),
    "gemma2": (
        lambda: hf.Gemma2ForCausalLM(
            hf.Gemma2Config(**DECODER, sliding_window=16, attn_implementation="eager")
        ),
        uncached,
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=128, n_layer=2, n_head=4, vocab_size=WORDS + 1)
        ),
        uncached,
    ),
    "bert": (lambda: hf.BertModel(hf.BertConfig(**LAYERS, vocab_size=WORDS)), padded),
    "vit": (
        lambda: hf.ViTModel(hf.ViTConfig(**LAYERS, image_size=96)),
        lambda: {"pixel_values": torch.randn(BATCH, 3, 96, 96)},
    ),
    "whisper": (
        lambda: hf.models.whisper.modeling_whisper.WhisperEncoder(
            hf.WhisperConfig(**WHISPER, max_source_positions=150)
        ),
        lambda: {"input_features": torch.randn(BATCH, 80, 300)},
    ),
    "t5": (
        lambda: hf.T5EncoderModel(
            hf.T5Config(vocab_size=WORDS, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4)
        ),
        padded,
    ),
    "mamba2": (mamba2, uncached),
}


def cast(inputs, dtype):
    return {
        n: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x
        for n, x in inputs.items()
    }


def through_tvm(model, inputs, device, dynamic=False):
    """The model's first output, and its module."""
    with torch.no_grad():
        axes = {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in inputs}
        program = torch.export.export(model, (), inputs, dynamic_shapes=axes if dynamic else None)
    mod, weights = relax.frontend.detach_params(
        tirsched.from_torch(program, keep_params_as_input=True)
    )
    tensors = [*filter(torch.is_tensor, inputs.values()), *map(torch.from_dlpack, weights["main"])]
    out = fused_main(mod, device)(*(tensor.to(device) for tensor in tensors))
    return (out[0] if isinstance(out, list) else out).cpu(), mod


@torch.no_grad()
def assert_as_close_as_eager(model, inputs, dtype, device, dynamic=False):
    """To float32 on the same rounded weights. Rounding is random, hence the margins."""
    narrow, inputs = copy.deepcopy(model), cast(inputs, dtype)
    for weight in narrow.parameters():  # as a checkpoint loads: rotary frequencies stay float32
        weight.data = weight.data.to(dtype)
    exact = copy.deepcopy(narrow).float()(**cast(inputs, torch.float32))[0]
    plain, (got, mod) = narrow(**inputs)[0], through_tvm(narrow, inputs, device, dynamic)
    assert got.dtype == plain.dtype
    ours, theirs = got.float() - exact, plain.float() - exact
    print(f"error {ours.norm() / exact.norm():.2e}, eager {theirs.norm() / exact.norm():.2e}")
    assert ours.norm() <= 1.25 * theirs.norm() < exact.norm() / 10
    assert ours.abs().max() <= 2 * theirs.abs().max()
    return mod


def cases():
    for at, name in enumerate(MODELS):
        for place, dtype in enumerate(("float16", "bfloat16")):
            yield pytest.param(name, dtype, "cuda", marks=pytest.mark.gpu)
            slow = at % 2 or (at // 2 + place) % 2 or name == "mamba2"
            yield pytest.param(name, dtype, "cpu", marks=[pytest.mark.slow] * slow)


@pytest.mark.filterwarnings("error:the .* rule failed")
@pytest.mark.parametrize("name, dtype, device", list(cases()))
def test_seeded_weights(name, dtype, device):
    torch.manual_seed(0)
    model, inputs = (make() for make in MODELS[name])
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim == 1:  # these start as ones or zeros, which would hide a mix-up
            weight += torch.randn_like(weight) / 4
    mod = assert_as_close_as_eager(model, inputs, getattr(torch, dtype), device)
    report = tirsched.report(mod, H100)
    assert "tirsched GEMM" in report and (name == "mamba2" or "stock" not in report)
    if device == "cpu" and name in ("gpt2", "mamba2"):
        assert builds_for_a_gpu(mod)


FAMILIES = {
    "cohere": DECODER,
    "distilbert": LAYERS,
    "falcon": LAYERS,
    "gemma3_text": DECODER | {"sliding_window": 16},
    "gpt_neox": LAYERS,
    "mistral": DECODER | {"sliding_window": 16},
    "olmo2": DECODER | {"num_key_value_heads": 4},
    "phi": DECODER,
    "phi3": DECODER,
    "qwen2": DECODER,
    "starcoder2": DECODER,
}


def family_cases():
    for at, name in enumerate(FAMILIES):
        for place, form in enumerate(("sdpa", "eager")):
            options = name, form, ("left", "right")[(at + place) % 2], (at // 2 + place) % 2 == 0
            yield pytest.param(*options, "cuda", marks=pytest.mark.gpu)
            yield pytest.param(
                *options, "cpu", marks=[pytest.mark.slow] * ((2 * at + place) % 5 > 0)
            )


@pytest.mark.filterwarnings("error:the .* rule failed")
@pytest.mark.parametrize("name, form, side, dynamic, device", list(family_cases()))
def test_a_layer_takes_at_most_ten_launches_and_none_is_stock(name, form, side, dynamic, device):
    torch.manual_seed(0)
    options = {"vocab_size": WORDS, "pad_token_id": 0, "use_cache": False}
    config = hf.AutoConfig.for_model(name, **FAMILIES[name] | options, attn_implementation=form)
    model, inputs = hf.AutoModel.from_config(config).eval().requires_grad_(False), padded()
    if side == "left":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    calls = launches(assert_as_close_as_eager(model, inputs, torch.bfloat16, device, dynamic))
    first, second = (at for at, (_, family) in enumerate(calls) if family == "Flash")
    assert {family for _, family in calls} == {"Flash", "GEMM", "RowWise"}
    assert sum(count for count, _ in calls[first:second]) <= 10


@pytest.mark.parametrize(
    "name, kind, options",
    [
        pytest.param(
            "distilbert/distilgpt2",
            hf.AutoModelForCausalLM,
            {"use_cache": False},
            marks=pytest.mark.slow,
        ),
        ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, {}),
    ],
    ids=["distilgpt2", "MiniLM"],
)
def test_real_weights_on_llvm(name, kind, options):
    try:
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        inputs = hf.AutoTokenizer.from_pretrained(name)(
            "The capital of France is", return_tensors="pt"
        )
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    inputs = {**inputs, **options}
    with torch.no_grad():
        wanted = model(**inputs)[0]
    torch.testing.assert_close(through_tvm(model, inputs, "cpu")[0], wanted, rtol=1e-4, atol=1e-4)
    assert_as_close_as_eager(model, inputs, torch.float16, "cpu")
