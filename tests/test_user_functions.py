"""Users' own products, scheduled and run."""

import operator
from dataclasses import replace

import pytest
import torch
from support import (
    H100,
    assert_builds,
    both_devices,
    both_targets,
    guarded,
    kernel_on,
    planned,
    random_arguments,
)
from tvm import tirx
from user_functions import (
    PRODUCTS,
    dequantised,
    dequantised_with_residual,
    gated_in_half,
    half_accumulator,
    scaled_activations,
)

from tirsched.schedules.products.gemm.problem import Wgmma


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
    chosen = planned(func, target)
    shapes = [[19 if isinstance(n, tirx.Var) else int(n) for n in one.shape] for one in func.params]
    case = chosen.choices[chosen.kernel_for(shapes)[0]].branch.case
    config = case.candidates()[1]
    assert case.explain(config)["weights"] == "unpacked in registers"
    assert_right(kernel_on(device, func, target, config), func, meaning, 19, device)


@both_devices
@both_targets
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_epilogue_in_16_bits_rounds_where_it_says(dtype, target, device):
    func = gated_in_half(20, 24, 64, dtype, lambda y, g: y / (g * g + tirx.const(1, dtype)))
    x, w, gate, out = random_arguments(func, device=device)
    x, w = (t.mul(32).round() / 16 for t in (x, w))  # so that the sums are exact in float32
    guarded(kernel_on(device, func, target))(x, w, gate, out)
    y = (x.double() @ w.double().T).to(x)
    expected = y * y.sigmoid() / (gate * gate + 1)
    # A GPU may fuse two 16-bit operations, and its sigmoid may round the other way.
    error = 0 if device == "cpu" else 3 * torch.finfo(y.dtype).eps
    torch.testing.assert_close(out, expected, rtol=error, atol=error / 99)


@both_devices
@pytest.mark.parametrize(
    "k, config",
    [
        (72, Wgmma(64, 208, 1, 2, defer=1)),  # too few steps to finish a tile beside the next
        (520, Wgmma(64, 144, 1, 2, defer=1)),
        (72, Wgmma(256, 32, 2, 2, defer=1)),
        (200, Wgmma(64, 72, 1, 2, defer=1)),  # a strip too narrow to fetch
    ],
)
def test_an_epilogue_that_waits_for_the_next_tile(k, config, device):
    m = 140 if device == "cpu" else 20001
    func = gated_in_half(m, 216, k, "float16", operator.mul)
    x, w, gate, out = random_arguments(func, device=device)
    at_once = torch.empty_like(out)
    kernel_on(device, func, H100, replace(config, defer=0))(x, w, gate, at_once)
    guarded(kernel_on(device, func, H100, config))(x, w, gate, out)
    assert torch.equal(out, at_once)
    exact = torch.nn.functional.silu(x.double() @ w.double().T) * gate
    assert (out - exact).norm() < torch.finfo(out.dtype).eps * exact.norm()


@pytest.mark.parametrize("m", [128, 512, 2048])
def test_swiglu_in_16_bits_neither_spills_nor_serialises(m):
    assert_builds(planned(gated_in_half(m, 14336, 4096, "float16", operator.mul)))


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
