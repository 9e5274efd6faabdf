"""`torch.compile(model, backend="tirsched")`."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import both_devices

from tirsched._torch.backend import backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    """With the reports, one for each graph."""
    reports = []
    return torch.compile(
        function, backend=backend, options={"report": reports.append}, **options
    ), reports


def test_pytorch_finds_it_by_name():
    assert "tirsched" in torch.compiler.list_backends()


@both_devices
@torch.no_grad()
def test_a_model_is_built_once_for_all_lengths_and_reads_its_own_weights(device):
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=99)).eval().to(device).half()
    ours, reports = compiled(model, dynamic=True)
    for length in (20, 37, 150):
        ids = torch.randint(99, (2, length), device=device)
        got, wanted = ours(ids), model(ids)
        torch.testing.assert_close(got.logits, wanted.logits, atol=5e-3, rtol=5e-3)
        keys = (out.past_key_values.layers[0].keys for out in (got, wanted))
        torch.testing.assert_close(*keys, atol=5e-3, rtol=5e-3)
        model.model.layers[0].self_attn.q_proj.weight.data.neg_()
    (report,) = reports
    assert "stays with PyTorch" not in report
    assert device == "cpu" or ("tirsched Flash" in report and "stock" not in report)


@both_devices
def test_what_cannot_be_imported_stays_with_pytorch(device):
    def function(x):
        spectrum = torch.fft.rfft(x.sin().T * 2).abs()
        return torch.special.i0(spectrum).log() + x.sum(), x.cos()[1:].T

    ours, reports = compiled(function)
    x = torch.rand(6, 8, device=device)
    for got, wanted in zip(ours(x), function(x), strict=True):
        torch.testing.assert_close(got, wanted)
        assert got.stride() == wanted.stride()
    assert "aten.i0.default: stays with PyTorch (1x)\n  TVM cannot import it" in reports[0]


def test_a_call_that_its_converter_refuses_stays_with_pytorch():
    def function(x):
        return (x * 2)[1:].as_strided((2, 2), (1, 2)) + 1

    x = torch.rand(4, 4)
    torch.testing.assert_close(compiled(function)[0](x), function(x))


@both_devices
def test_inputs_are_changed_and_copied_as_in_pytorch(device):
    def function(state, x):
        state.add_(x)
        return state * 2, x.clone()

    state, x = torch.ones(4, 6, device=device), torch.rand(6, 5, device=device)[:, 1:].T
    doubled, copy = compiled(function)[0](state, x)
    assert torch.equal(state, 1 + x) and torch.equal(doubled, 2 * state) and torch.equal(copy, x)
    assert copy.zero_().sum() < x.sum()


@both_devices
def test_gradients(device):
    def function(x, w):
        heads = F.linear(x, w).tanh()[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads).square().sum()

    tensors = [torch.randn(8, 16, device=device, requires_grad=True) for _ in range(2)]
    got = torch.autograd.grad(compiled(function)[0](*tensors), tensors)
    torch.testing.assert_close(
        got, torch.autograd.grad(function(*tensors), tensors), atol=1e-4, rtol=1e-4
    )


@pytest.mark.gpu
@torch.no_grad()
def test_in_a_cuda_graph_beside_later_calls():
    def function(x, w):
        return F.linear(F.layer_norm(x, [256]), w).softmax(-1)

    ours, graph = compiled(function)[0], torch.cuda.CUDAGraph()
    x, w, other = (torch.randn(256, 256, device="cuda").half() / 8 for _ in range(3))
    ours(x, w)
    with torch.cuda.graph(graph):
        captured = ours(x, w)
    later = [ours(other, w) for _ in range(4)]
    x.neg_()
    graph.replay()
    for got, source in zip([captured, *later], [x, *[other] * 4], strict=True):
        torch.testing.assert_close(got, function(source, w), atol=1e-3, rtol=1e-2)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="options must be among logs, tf32, report, got log"):
        torch.compile(torch.sin, backend=backend, options={"log": "."})(torch.ones(2))
