"""The example models against transformers."""

import copy
import itertools
import re
import sys
from functools import partial

import pytest
import tokenizers
import torch
import transformers
import tvm
from support import ROOT, both_devices, both_targets, run_python

import tirsched
from tirsched import tir_kernels
from tirsched._targets import target_for
from tirsched._toolchain import compile_source
from tirsched.schedules.core.targets import gpu_for

sys.path += [str(ROOT / "examples"), str(ROOT / "benchmarks")]
with pytest.MonkeyPatch.context() as patch:  # transformers would give it the CPU's tensors too
    patch.setitem(sys.modules, "mamba_ssm", None)
    import models as benchmark
from feed_forward import GROUP
from llama_model import Llama
from mamba2_model import Mamba2
from support import cuda_sources

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = dict(vocab_size=320, hidden_size=128, num_hidden_layers=2, initializer_range=0.08)
ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, original_max_position_embeddings=64)
LLAMA = transformers.LlamaConfig(
    intermediate_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    rope_parameters=ROPE | dict(low_freq_factor=1.0, high_freq_factor=4.0),
    **SHARED,
)
MAMBA = transformers.Mamba2Config(
    num_heads=8, head_dim=32, state_size=64, n_groups=1, chunk_size=32, **SHARED
)
HEADS = dict(num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2, **SHARED)
MIXTRAL = transformers.MixtralConfig(intermediate_size=64, num_local_experts=4, **HEADS)
QWEN = transformers.Qwen3MoeConfig(moe_intermediate_size=64, num_experts=4, head_dim=64, **HEADS)
MODELS = {
    "mixtral-int4": (MIXTRAL, partial(Llama, MIXTRAL, context=128, int4=True)),
    "qwen3-moe": (QWEN, partial(Llama, QWEN, context=128)),
    "llama": (LLAMA, partial(Llama, LLAMA, context=128)),
    "llama-int4": (LLAMA, partial(Llama, LLAMA, context=128, int4=True)),
    "mamba2": (MAMBA, partial(Mamba2, MAMBA)),
}


def target_on(device):
    return target_for(None) if device == "cuda" else tvm.target.Target("llvm")


def random_checkpoint(config):
    torch.manual_seed(0)
    checkpoint = (
        transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        .eval()
        .requires_grad_(False)
    )
    for weight in checkpoint.parameters():
        if weight.ndim == 1:  # these start as ones or zeros, which would hide a mix-up
            weight += torch.randn_like(weight) / 4
    return checkpoint.half()


def dequantized(checkpoint):
    checkpoint = copy.deepcopy(checkpoint)
    for name, weight in checkpoint.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            words, scales = tir_kernels.quantize_q4(weight.numpy(), group=GROUP)
            nibbles = (torch.from_numpy(words).long()[..., None] >> torch.arange(0, 32, 4)) & 15
            steps = torch.from_numpy(scales).repeat_interleave(GROUP, -1)
            weight.copy_((nibbles.flatten(-2) - 7) * steps)
    return checkpoint


@both_devices
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n not in ("llama-int4", "mamba2")))
        for n in MODELS
    ],
)
def test_logits_on_random_weights(name, device):
    """The error may be twice that of transformers in float16, as the kernels' may."""
    config, make = MODELS[name]
    checkpoint, model = random_checkpoint(config), make(target_on(device))
    model.load(model.build(), checkpoint.state_dict())
    tokens, ends = torch.randint(config.vocab_size, (1, 112)), [70, 71, 72, 75, 111, 112]
    parts = [tokens[:, a:b] for a, b in itertools.pairwise([0, *ends])]
    got = [model.decode(p[0]) if p.numel() == 1 else model.prefill(p.tolist()) for p in parts]

    reference = dequantized(checkpoint) if "int4" in name else checkpoint
    plain, exact = (reference.to(t)(tokens).logits[0] for t in (torch.float16, torch.float64))
    error = (torch.cat(got).cpu() - exact[[end - 1 for end in ends]]).abs().max()
    assert error <= 2 * (plain - exact).abs().max() < exact.std() / 10
    model.reset()
    assert torch.equal(model.prefill(parts[0].tolist()), got[0])


@both_devices
@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_a_batch_of_uneven_sequences(name, device):
    """Each sequence is held to transformers on it alone. The longest fills the context."""
    config, make = MODELS[name]
    checkpoint, model = random_checkpoint(config), make(target_on(device), batch=3)
    model.load(model.build(), checkpoint.state_dict())
    starts, steps = [1, 122, 17], 4
    texts = [torch.randint(config.vocab_size, (start + steps + 2,)) for start in starts]
    pairs = [*zip(texts, starts, strict=True)]
    got = [model.prefill([text[:start].tolist() for text, start in pairs])]
    got += [model.decode(torch.stack([t[start + i] for t, start in pairs])) for i in range(steps)]
    got += [model.prefill([text[-2:].tolist() for text in texts])]
    models = [copy.deepcopy(checkpoint).to(t) for t in (torch.float16, torch.float64)]
    for (text, start), ours in zip(pairs, torch.stack(got, 1).cpu(), strict=True):
        plain, exact = (one(text[None]).logits[0] for one in models)
        error = (ours - exact[[*range(start - 1, start + steps), -1]]).abs().max()
        assert error <= 2 * (plain - exact).abs().max() < exact.std() / 10
    with pytest.raises(ValueError, match="prompts must be 3 lists"):
        model.prefill([[1], [], [2]])
    with pytest.raises(ValueError, match=r"tokens must have shape \(3,\)"):
        model.decode(torch.tensor([1]))


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    try:
        checkpoint = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(SMOL)("Gravity is").input_ids
    except OSError as error:
        pytest.skip(f"{SMOL} could not be downloaded: {error}")
    expected = checkpoint.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
    model = Llama(checkpoint.config, target_on("cpu"), context=32)
    model.load(model.build(), checkpoint.state_dict())
    assert [*prompt, *itertools.chain(*model.generate([prompt], 16))] == expected[0].tolist()
    with pytest.raises(ValueError, match="at most 32 tokens"):
        model.prefill([prompt * 10])


@pytest.mark.slow
@both_targets
@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_the_models_build_on_our_rules(name, target):
    model = MODELS[name][1](target)
    report = tirsched.report(model.module, target).splitlines()
    heavy = [line for line in report if re.match(r"\w*matmul\w*:|ssd\w*:|batch_\w+_kv:", line)]
    assert len(heavy) >= 7 and all(": tirsched " in line for line in heavy)
    with target:
        sources = cuda_sources(model.build())
    assert not re.findall(r"(?:reshape|transpose)\d*_kernel", "".join(sources))
    assert all(compile_source(source, gpu_for(target).arch).cubin for source in sources)


WITHOUT_TIRSCHED = """
import sys, torch, tvm, tvm_ffi
sys.modules["tirsched"] = None
library, tensors, device = sys.argv[1:]
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), tvm.device(device))
ids, expected, *weights = torch.load(tensors)
cache, builtin = machine["create_cache"](), lambda name: tvm.get_global_func("vm.builtin." + name)
builtin("kv_state_add_sequence")(cache, 0)
builtin("kv_state_begin_forward")(cache, tvm_ffi.Shape([0]), tvm_ffi.Shape(ids.shape))
ids, *weights = (tvm.runtime.from_dlpack(tensor) for tensor in (ids, *weights))
print(torch.equal(torch.from_dlpack(machine["prefill"](ids, cache, weights))[0], expected))
"""


@both_devices
@pytest.mark.slow
def test_an_exported_library_runs_without_tirsched(tmp_path, device):
    model = MODELS["llama"][1](target_on(device))
    executable = model.build()
    executable.export_library(str(tmp_path / "model.so"))
    model.load(executable, random_checkpoint(LLAMA).state_dict())
    ids = torch.arange(40, dtype=torch.int32, device=device)
    tensors = [ids, model.prefill([ids.tolist()])[0], *map(torch.from_dlpack, model.weights)]
    torch.save(tensors, tmp_path / "tensors.pt")
    arguments = tmp_path / "model.so", tmp_path / "tensors.pt", device
    assert run_python("-c", WITHOUT_TIRSCHED, *arguments).split() == ["True"]


@pytest.mark.parametrize("config", [MAMBA, pytest.param(QWEN, marks=pytest.mark.slow)])
def test_generate_continues_texts_from_a_folder(config, tmp_path):
    words = {f"w{index}": index for index in range(config.vocab_size)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path)
    checkpoint = random_checkpoint(config)
    checkpoint.save_pretrained(tmp_path)
    prompts = [5, 9, 7], [11]
    tokens = [checkpoint.float().generate(torch.tensor([p]), max_new_tokens=4)[0] for p in prompts]
    options = "--model", tmp_path, "--tokens", 4, "--save", tmp_path / "module.json"
    texts = run_python(ROOT / "examples" / "generate.py", "w5 w9 w7", "w11", *options)
    assert [*map(str.split, texts.split("\n\n"))] == [[f"w{t}" for t in one] for one in tokens]
    assert "prefill" in tvm.ir.load_json((tmp_path / "module.json").read_text())


@pytest.mark.parametrize(
    "name, batch, rows",
    [
        ("llama", 1, ["prefill,context=20", "decode,context=20"]),
        ("llama-int4", 2, ["prefill,context=20,batch=2", "decode,context=20,batch=2"]),
        ("mamba2", 1, ["prefill,context=20"]),
    ],
)
@pytest.mark.slow
def test_the_benchmark_checks_and_times_each_phase(name, batch, rows, monkeypatch):
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    measured = benchmark.measure(name, MODELS[name][0], target_on("cpu"), 20, batch)
    latest = {row["workload"]: row for row in measured}
    assert list(latest) == [f"model:{name},{row}" for row in rows]
    for row in latest.values():
        assert 0 < row["error"] < 0.01 and row["us"] > 0 and row["peer_us"] > 0
        assert ("stock_us" in row) == (name == "llama")
