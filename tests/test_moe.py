"""A mixture of experts, and its routing, against float64."""

import re

import pytest
import torch
from support import (
    A100,
    H100,
    Trial,
    assert_builds,
    both_devices,
    both_targets,
    check,
    check_on_cpu,
    check_on_gpu,
    cpu_kernel,
    kernel_on,
    one_in,
    planned,
    source_of,
)

from tirsched import schedules, tir_kernels, torch_ops
from tirsched._measure.checker import Checker
from tirsched._measure.references.weights import dequantize
from tirsched._measure.subjects import subject_for
from tirsched._workload import parse_workload
from tirsched.schedules.moe.problem import Direct, Tiles

GPT_OSS = "activation=clamped,interleaved=1,bias=1"
OPTIONS = [
    "activation=gelu",
    "dtype=bfloat16,weights=q4,activation=gelu_tanh",
    f"dtype=bfloat16,weights=mxfp4,{GPT_OSS}",
    "weights=fp8,bias=1",
]
FORMS = {
    "direct": (H100, Direct(2, 2, 1)),
    "hopper": (H100, Tiles(16, 2, 128, 2, tma=1)),
    "cluster": (H100, Tiles(32, 1, 64, 3, tma=1, cluster=2, narrower=2)),
    "ampere": (A100, Tiles(16, 1, 64, 3)),
    "pieces": (H100, Tiles(16, 1, 128, 3)),
}
each_form = pytest.mark.parametrize("form", FORMS)
DEEPSEEK = "score=sigmoid,bias=1,groups=8,top_groups=4,scale=2.5"
ROUTERS = [
    "experts=128,top_k=8",
    "experts=60,top_k=4,renormalize=0,dtype=float16",
    f"experts=256,top_k=8,{DEEPSEEK}",
    "experts=160,top_k=6,groups=8,top_groups=3,renormalize=0,dtype=bfloat16",
    "experts=512,top_k=32,bias=1",
    "experts=3,top_k=3,score=sigmoid,renormalize=0",
]


def layer(tokens, experts, top_k, hidden, inner, options=""):
    sizes = f"tokens={tokens},experts={experts},top_k={top_k},hidden={hidden},inner={inner}"
    return f"moe:{sizes},{options}"


@pytest.mark.parametrize("options", OPTIONS)
def test_the_plain_layer(options):
    check_on_cpu(layer(5, 3, 2, 160, 96, options), symbolic=True)


@both_devices
@each_form
@pytest.mark.parametrize("options", one_in(2, OPTIONS))
def test_each_format_in_each_form(options, form, device):
    tokens = 1 if (form, device) == ("direct", "cpu") else 19
    check(device, layer(tokens, 2, 2, 160, 96, options), *FORMS[form])


@both_devices
@each_form
def test_skewed_routing_unused_experts_and_ids_out_of_range(form, device):
    trial = Trial(
        layer(6 if form == "direct" else 150, 40, 2, 24, 8, "bias=1"), device, *FORMS[form]
    )
    trial.set("ids", 37)
    trial["ids"][:4] = torch.tensor([[-1, 40], [2, 2**31 - 1], [-(2**31), 2], [0, 39]])
    trial["gates"][0] = torch.nan
    for name in ("w_up", "w_down", "up_bias", "down_bias"):
        trial[name][[1, 3, 36, 38]] = torch.nan
    (out,) = trial.run()
    assert not out[0].any() and out[1].any()


@both_devices
def test_more_pairs_than_one_cta_sorts(device):
    check(device, layer(700, 3, 3, 8, 8), A100, Tiles(128, 1, 64, 2))


@both_devices
def test_a_small_workspace_is_refused(device):
    trial = Trial(layer(2, 2, 1, 8, 8), device)
    *inputs, workspace = trial.tensors.values()
    assert len(workspace) == schedules.workspace_size(trial.workload.func(True), tokens=2)
    with pytest.raises((ValueError, AssertionError), match="workspace must have the size"):
        trial.kernel()(*inputs, workspace[:-1], torch.empty_like(trial["x"]))


def routed(text, device, edit):
    workload = parse_workload(f"moe_route:tokens=9,{text}")
    subject, func = subject_for(workload, device.replace("plain", "cpu")), workload.func(True)
    edit(inputs := subject.inputs())
    exact = subject.compute(inputs, torch.float64)
    ids, gates = torch.empty_like(exact[0]), torch.empty_like(exact[1], dtype=torch.float32)
    (cpu_kernel(func) if device == "plain" else kernel_on(device, func))(*inputs, ids, gates)
    assert torch.equal(ids, exact[0])
    torch.testing.assert_close(gates, exact[1].float(), rtol=2e-6, atol=0, equal_nan=True)
    return ids


every_way = pytest.mark.parametrize(
    "device", ["plain", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@every_way
@pytest.mark.parametrize("text", ROUTERS)
def test_routing(text, device):
    def edit(inputs):
        inputs[0][1] = inputs[0][1].round()
        inputs[0][2, 2:] = -torch.inf

    routed(text, device, edit)


@every_way
@pytest.mark.parametrize("options", ["", DEEPSEEK])
def test_ties_go_to_the_lowest_index_and_nan_ranks_highest(options, device):
    def edit(inputs):
        for tensor in inputs:
            tensor.zero_()[..., ::2] = -0.0
        inputs[0][1, 70] = torch.nan

    ids = routed(f"experts=96,top_k=4,{options}", device, edit)
    assert ids[:2].tolist() == [[0, 1, 2, 3], [70, 0, 1, 2]]


@both_targets
@pytest.mark.parametrize(
    "options",
    [pytest.param(one, marks=[pytest.mark.slow] * (one != OPTIONS[2])) for one in OPTIONS],
)
def test_every_default_builds_without_spills(options, target):
    assert_builds(planned(parse_workload(layer(1, 32, 4, 2880, 2880, options)).func(True), target))


def test_each_copy_of_packed_weights_brings_its_whole_line_to_l2():
    """A step takes half a line, and the next one the rest."""
    text = layer(64, 128, 8, 256, 256, "weights=q4,group=128")
    copies = re.findall(r'"cp\.async\.cg\S+', source_of(planned(parse_workload(text).func())))
    assert copies and all(copy.endswith("L2::128B") for copy in copies)


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize(
    "text",
    [
        layer(3, 512, 10, 2048, 512, "dtype=bfloat16"),
        layer(16384, 512, 10, 256, 128, "weights=q4,group=128"),
        layer(777, 8, 2, 1024, 3584, "weights=fp8"),
        layer(100, 32, 4, 2880, 2880, OPTIONS[2]),
    ],
)
def test_real_sizes(text, target):
    check_on_gpu(text, target)


@pytest.mark.gpu
def test_shallow_stages_of_packed_weights_on_a_busy_gpu():
    check_on_gpu(layer(64, 128, 8, 2048, 768, "weights=q4"), H100, Tiles(16, 1, 64, 8, tma=1))


@pytest.mark.gpu
def test_a_graph_stays_valid_as_the_routing_changes():
    subject = subject_for(parse_workload(layer(200, 16, 2, 128, 64)))
    x, _, _, w_up, w_down, workspace = subject.inputs()
    logits, graph = torch.zeros(200, 16, device="cuda"), torch.cuda.CUDAGraph()
    torch_ops.moe(x, *torch_ops.moe_route(logits, 2), w_up, w_down)
    with torch.cuda.graph(graph):
        ids, gates = torch_ops.moe_route(logits, 2)
        out = torch_ops.moe(x, ids, gates, w_up, w_down)
    for skew in (0, 9):
        logits.normal_()[:, 5] += skew
        graph.replay()
        assert torch.equal(ids, logits.topk(2).indices.int())
        checker = Checker(subject, [x, ids, gates, w_up, w_down, workspace])
        checker.check(lambda *tensors: tensors[-1].copy_(out))


def test_the_mxfp4_quantiser_takes_the_nearest_level():
    w = (
        torch.randn(3, 8, 64, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-3, 3, 8)[:, None]
    )
    w[0, 0] = 0
    values, scales = map(torch.as_tensor, tir_kernels.quantize_mxfp4(w.numpy()))
    units = (scales.double() - 127).exp2().repeat_interleave(32, -1)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    least = (w.abs()[..., None] - levels * units[..., None]).abs().amin(-1)
    assert torch.equal((dequantize([values, scales], torch.float64) - w).abs(), least)
    largest = (w.abs() / units).unflatten(-1, (-1, 32)).amax(-1)
    assert ((largest == 0) | (largest >= 3) & (largest < 8)).all()


@pytest.mark.parametrize(
    "kernel, change, message",
    [
        ("moe", {"experts": 513}, "experts must be an integer from 1 to 512"),
        ("moe", {"inner": 48, "weights": "mxfp4"}, "inner must be a multiple of a group of mxfp4"),
        ("moe_route", {"groups": 4, "top_k": 3}, "top_k must be an integer from 1 to 2"),
        ("moe_route", {"groups": 3}, "experts must be a multiple of groups"),
    ],
)
def test_limits(kernel, change, message):
    usual = {"tokens": 1, "experts": 8, "top_k": 2} | (
        {"hidden": 64, "inner": 64} if kernel == "moe" else {}
    )
    with pytest.raises(ValueError, match=message):
        getattr(tir_kernels, kernel)(**usual | change)
