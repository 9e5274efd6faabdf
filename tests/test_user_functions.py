"""Users' own products, scheduled and run."""

import pytest
import torch
from support import H100, both_devices, both_targets, guarded, kernel_on, planned, random_arguments
from user_functions import (
    PRODUCTS,
    dequantised,
    dequantised_with_residual,
    half_accumulator,
    scaled_activations,
)


def assert_right(kernel, func, meaning, m, device):
    *inputs, out = random_arguments(func, {"m": m}, device)
    guarded(kernel)(*inputs, out)
    exact = meaning(*(t.double() if t.is_floating_point() else t for t in inputs))
    # One rounding of the output, and float32's error in a sum of a thousand terms.
    allowed = torch.finfo(out.dtype).eps / 2 * exact.abs() + 1e-5 * exact.abs().max()
    assert ((out - exact).abs() <= allowed).all()


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize("m", [1, 6, 200])
@pytest.mark.parametrize("product", PRODUCTS)
def test_static_rows(product, m, target):
    func, meaning = product(None if product is scaled_activations and m > 8 else m, 328, 1056)
    assert_right(kernel_on("cuda", func, target), func, meaning, m, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("product", PRODUCTS[:2])
def test_symbolic_rows(product):
    func, meaning = product(None, 328, 1056)
    kernel = kernel_on("cuda", func, H100)
    for m in (1, 3, 8, 9, 64, 65, 200, 500, 1000, 1025, 5000):
        assert_right(kernel, func, meaning, m, "cuda")


@pytest.mark.parametrize("m", [2, 18])
@pytest.mark.parametrize("product", PRODUCTS)
def test_emulated(product, m):
    func, meaning = product(None if product is scaled_activations else m, 24, 64)
    assert_right(kernel_on("cpu", func, H100), func, meaning, m, "cpu")


@both_devices
@both_targets
@pytest.mark.parametrize(
    "product, m", [(dequantised, None), (dequantised_with_residual, 19)], ids=["plain", "residual"]
)
def test_q4_weights_can_be_unpacked_in_registers(product, m, target, device):
    func, meaning = product(m, 72, 96)
    case = planned(func, target).choices[-1].branch.case
    config = case.candidates()[1]
    assert case.explain(config)["weights"] == "unpacked in registers"
    assert_right(kernel_on(device, func, target, config), func, meaning, 19, device)


@both_devices
@both_targets
@pytest.mark.parametrize("m", [1, 16])
def test_a_half_accumulator_is_summed_in_float32(m, target, device):
    func, _ = half_accumulator(m, 16, 256)
    x, w, out = random_arguments(func, device=device)
    x.fill_(200), w.fill_(400)
    w[:, 1::2] = -400  # each product overflows float16
    w[:, 1] = -399
    kernel_on(device, func, target)(x, w, out)
    assert (out == 200).all()
