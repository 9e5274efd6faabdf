"""transformers' mixtures, unmodified, reach `moe` and `moe_route`."""

import copy

import pytest
import torch
import transformers as hf
from support import H100, both_devices, builds_for_a_gpu, imported, launches, relax_main
from test_transformers import DECODER, cast, padded, through_tvm
from torch.nn import functional

import tirsched
from tirsched._torch.backend import backend

GROUPS = dict(n_routed_experts=8, n_group=4, topk_group=2, first_k_dense_replace=0)
MODELS = {
    "qwen3_moe": dict(num_experts=8, norm_topk_prob=True),
    "mixtral": dict(num_local_experts=8),
    "gpt_oss": dict(num_local_experts=8, sliding_window=16),
    "olmoe": dict(num_experts=8),
    "qwen2_moe": dict(num_experts=8, shared_expert_intermediate_size=64, hidden_act="gelu_new"),
    "glm4_moe": dict(**GROUPS, routed_scaling_factor=2.5),
    "deepseek_v2": dict(**GROUPS, topk_method="group_limited_greedy", num_key_value_heads=4),
}
FORMS = "grouped_mm", "batched_mm"


def made(name, form, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    options = DECODER | dict(pad_token_id=0, eos_token_id=1, use_cache=False, num_experts_per_tok=2)
    options |= dict(moe_intermediate_size=64) | MODELS[name] | changes
    config = hf.AutoConfig.for_model(name, **options)
    model = hf.AutoModelForCausalLM.from_config(config, experts_implementation=form)
    for key, weight in model.eval().requires_grad_(False).state_dict().items():
        if "bias" in key or ".experts." in key:  # zeros, or too small to reach a clamp
            weight.normal_(std=0.3 if "up_proj" in key else 0.02)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def assert_as_close_as_eager(got, model, inputs):
    """By token. A few have two experts so close that any rounding may choose the other."""
    wide = cast(inputs, torch.float32)
    exact, plain = copy.deepcopy(model).float()(**wide)[0], model(**inputs)[0]
    ours, theirs = ((out - exact).norm(dim=-1) / exact.norm(dim=-1) for out in (got, plain))
    assert got.dtype == plain.dtype and got.isfinite().all()
    for share in (0.5, 0.8):
        assert ours.quantile(share) <= 1.25 * theirs.quantile(share) < 0.1


def our_calls(mod):
    """The routing takes one launch, and the experts several."""
    counts = (count for count, family in launches(mod) if family == "Mixture")
    return ["moe_route" if count == 1 else "moe" for count in counts]


def cases():
    for at, name in enumerate([*MODELS][:-1]):  # DeepSeek-V2 rotates in complex numbers
        for place, form in enumerate(FORMS):
            options = name, form, (torch.bfloat16, torch.float16)[at // 2 % 2], (at + place) % 2
            if at < 3 or not place:
                yield pytest.param(*options, "cuda", marks=pytest.mark.gpu)
            yield pytest.param(*options, "cpu", marks=[pytest.mark.slow] * ((at, place) != (2, 0)))


@torch.no_grad()
@pytest.mark.filterwarnings("error:the .* rule failed")
@pytest.mark.parametrize("name, form, dtype, dynamic, device", list(cases()))
def test_logits(name, form, dtype, dynamic, device):
    model, inputs = made(name, form, dtype), padded()
    got, mod = through_tvm(model, inputs, device, dynamic)
    assert_as_close_as_eager(got, model, inputs)
    assert our_calls(mod) == ["moe_route", "moe"] * 2


class Block(torch.nn.Module):
    def __init__(self, name, form, dtype=torch.bfloat16, **changes):
        super().__init__()
        self.mlp = made(name, form, dtype, num_hidden_layers=1, **changes).model.layers[0].mlp
        self.inputs = {"x": torch.randn(2, 20, 128).to(dtype)}

    def forward(self, x):
        out = self.mlp(x)
        return out[:1] if isinstance(out, tuple) else (out,)

    @torch.no_grad()
    def checked(self, device="cpu", dynamic=False):
        got, mod = through_tvm(self, self.inputs, device, dynamic)
        assert_as_close_as_eager(got, self, self.inputs)
        return mod


@pytest.mark.parametrize("name, form", [(n, FORMS[at % 2]) for at, n in enumerate(MODELS)])
def test_each_family_is_one_routing_and_one_layer(name, form):
    assert our_calls(Block(name, form).checked()) == ["moe_route", "moe"]


@both_devices
@pytest.mark.parametrize("form", FORMS)
def test_another_activation_keeps_its_meaning(form, device):
    block = Block("gpt_oss", form)
    block.mlp.experts.limit = 3.0
    mod = block.checked(device)
    assert not our_calls(mod)
    assert form != "grouped_mm" or tirsched.report(mod, H100).count("grouped_gemm") > 2


@pytest.mark.slow
@both_devices
def test_float32_experts(device):
    block = Block("mixtral", "grouped_mm", torch.float32)
    got, mod = through_tvm(block, block.inputs, device, dynamic=True)
    torch.testing.assert_close(got, block(**block.inputs)[0], rtol=1e-5, atol=1e-5)
    assert builds_for_a_gpu(mod)


def softmax_of_two(logits):
    best, ids = logits.topk(2)
    return ids, best.softmax(-1)


ROUTERS = {
    "the smallest": lambda logits: logits.softmax(-1).topk(2, largest=False)[::-1],
    "a softmax over tokens": lambda logits: logits.softmax(0).topk(2)[::-1],
    "gates in another order": lambda x: (softmax_of_two(x)[0], softmax_of_two(x)[1].flip(1)),
    "gates of other logits": lambda x: (softmax_of_two(x)[0], softmax_of_two(-x)[1]),
    "a larger epsilon": lambda x: (
        (top := x.sigmoid().topk(2))[1],
        top[0] / (top[0].sum(-1, keepdim=True) + 0.5),
    ),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_another_router_stays_before_our_experts(router):
    block = Block("mixtral", "grouped_mm")

    def route(x):
        ids, gates = ROUTERS[router](
            functional.linear(x, block.mlp.gate.weight.to(x.dtype)).float()
        )
        return None, gates, ids

    block.mlp.gate.forward = route
    assert our_calls(block.checked()) == ["moe"]


def test_negative_ids_count_from_the_end_as_in_pytorch():
    experts = Block("mixtral", "batched_mm").mlp.experts
    tensors = torch.randn(3, 128).bfloat16(), torch.full((3, 2), -1), torch.rand(3, 2)
    got, wanted = relax_main(imported(experts, *tensors), "cpu")(*tensors), experts(*tensors)
    assert (got - wanted).norm() < 0.02 * wanted.norm()


@torch.no_grad()
@both_devices
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_backend(name, device):
    block, reports = Block(name, "grouped_mm"), []
    options = {"dynamic": True, "fullgraph": True, "options": {"report": reports.append}}
    compiled = torch.compile(copy.deepcopy(block).to(device), backend=backend, **options)
    torch.compiler.reset()
    got = compiled(block.inputs["x"].to(device))[0].cpu()
    assert_as_close_as_eager(got, block, block.inputs)
    assert "stays with PyTorch" not in reports[0]
    assert device == "cpu" or ("Mixture" if name == "qwen3_moe" else "grouped_gemm") in reports[0]


def test_histograms():
    x = torch.tensor([-1, 0, 0.4, 1, 2, 2.9, 3, 3.1, torch.nan])

    def counted(x):
        return torch.histc(x, 3, 0, 3)

    assert relax_main(imported(counted, x), "cpu")(x).tolist() == [2, 1, 3]
