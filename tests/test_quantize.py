import numpy as np
import pytest
import torch

from tirsched._measure.references.weights import dequantize
from tirsched.tir_kernels import quantize_q4


def test_the_lowest_nibble_comes_first():
    words, scales = quantize_q4(np.tile([-7, -6, -5, -4, 0, 1, 6, 7], (1, 4)) / 2)
    assert words.tolist() == [[0xED873210] * 4] and scales.tolist() == [[0.5]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_weight_is_within_half_a_step(group, dtype):
    weights = np.random.default_rng(group).normal(size=(3, 5, 256))
    weights[0, 0] = 0
    words, scales = map(torch.from_numpy, quantize_q4(weights, group=group, dtype=dtype))
    assert torch.equal(scales.to(getattr(torch, dtype)).to(scales), scales)
    error = (dequantize([words, scales], torch.float64) - torch.from_numpy(weights)).abs()
    assert (error <= 0.5001 * scales.double().repeat_interleave(group, -1)).all()


@pytest.mark.parametrize(
    "weights, message",
    [
        (np.ones(32), "non-empty"),
        (np.ones((2, 40)), "multiple of group"),
        (np.full((2, 32), np.nan), "finite"),
        (np.full((2, 32), 1e6), "at most 65504"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        quantize_q4(weights)
