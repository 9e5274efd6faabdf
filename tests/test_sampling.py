"""The examples' sampler against transformers' warpers."""

import math
import sys

import pytest
import torch
import transformers as hf
from support import ROOT, both_devices

sys.path.append(str(ROOT / "examples"))
from sampling import Sampler


def expected(logits, temperature, top_k, top_p):
    warpers = [
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or logits.shape[-1]),
        hf.TopPLogitsWarper(top_p),
    ]
    return hf.LogitsProcessorList(warpers)(None, logits.double()).softmax(-1)


@both_devices
@pytest.mark.parametrize("temperature", [0.3, 1.7])
@pytest.mark.parametrize("top_k, top_p", [(None, 1), (1, 1), (40, 0.8), (None, 1e-9), (999, 0.95)])
def test_probabilities(temperature, top_k, top_p, device):
    torch.manual_seed(0)
    logits = 3 * torch.randn(5, 321, device=device)
    logits[:, 7] = -math.inf
    got = Sampler(temperature, top_k, top_p).probabilities(logits)
    exact = expected(logits, temperature, top_k, top_p)
    assert torch.equal(got > 0, exact > 0)
    torch.testing.assert_close(got / got.sum(-1, keepdim=True), exact, rtol=1e-4, atol=0)


def test_draws_follow_the_probabilities():
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 12), 40_000
    counts = Sampler(0.8, 6, 0.9)(logits.expand(draws, -1)).bincount(minlength=12)
    mean = draws * expected(logits, 0.8, 6, 0.9)[0]
    assert ((counts - mean).abs() <= 4 * mean.sqrt()).all()


@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_no_temperature_is_greedy(temperature):
    assert Sampler(temperature)(torch.tensor([[1.0, 9e4, -3], [2, 1, 0]])).tolist() == [1, 0]


@pytest.mark.parametrize(
    "name, value",
    [("temperature", -1), ("temperature", math.nan), ("top_k", 0), ("top_p", 0), ("top_p", 90)],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Sampler(**{name: value})
