"""Users' own fp8 and int4 products, which are known by their structure alone."""

from dataclasses import replace

import pytest
import torch
from support import (
    H100,
    assert_builds,
    both_devices,
    both_targets,
    cpu_kernel,
    guarded,
    kernel_on,
    planned,
    random_arguments,
    relax_module,
)
from tvm import relax, te, tirx, topi

import tirsched
from tirsched import relax_ops, schedules, tir_kernels
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemm.problem import Fusion

FP8 = "float8_e4m3fn"


def f32(value):
    return value.astype("float32")


def with_epilogue(inputs, term, m, n, k, dtype):
    """Bias, SiLU and a residual."""
    bias, residual = te.placeholder((n,), "float32"), te.placeholder((m, n), dtype)
    r = te.reduce_axis((0, k), "r")
    y = te.compute((m, n), lambda i, j: te.sum(term(i, j, r), r)) + bias
    out = topi.cast(y * topi.sigmoid(y) + topi.cast(residual, "float32"), dtype)
    return te.create_prim_func([*inputs, bias, residual, out])


FP8_TERMS = {
    "scales last": lambda x, a, w, b: x * w * a * b,
    "weights first": lambda x, a, w, b: (b * w) * (a * x),
    "scales together": lambda x, a, w, b: (a * b) * (w * x),
}


def fp8_product(term, m=70, n=136, k=256, block=128):
    x, w = te.placeholder((m, k), FP8), te.placeholder((n, k), FP8)
    a = te.placeholder((m, k // block), "float32")
    b = te.placeholder((-(-n // 128), k // block), "float32")

    def element(i, j, r):
        return term(f32(x[i, r]), a[i, r // block], f32(w[j, r]), b[j // 128, r // block])

    return with_epilogue([w, b, x, a], element, m, n, k, "bfloat16")


def _by_shifts(byte, odd):
    return byte.astype("int32") << (28 - 4 * odd) >> 28


def _by_choice(byte, odd):
    nibble = tirx.Select(odd == 0, byte.astype("int32") & 15, byte.astype("int32") >> 4 & 15)
    return tirx.Select(nibble >= 8, nibble - 16, nibble)


def int4_product(level, m=20, n=72, k=256):
    x, w = te.placeholder((m, k), "float16"), te.placeholder((n, k // 2), "int8")
    scale, zero = (te.placeholder((k // 64, n), "float16") for _ in range(2))
    weights = te.compute(
        (n, k),
        lambda j, r: (
            f32(zero[r // 64, j]) + f32(scale[r // 64, j]) * f32(level(w[j, r // 2], r % 2))
        ),
    )
    inputs = [x, w, scale, zero]
    return with_epilogue(inputs, lambda i, j, r: weights[j, r] * f32(x[i, r]), m, n, k, "float16")


def problem_of(func, target=H100):
    """Without its epilogue."""
    return replace(planned(func, target).choices[0].branch.case.problem, fusion=Fusion())


def assert_as_written(func, device, target, error):
    *inputs, out = random_arguments(func, device="cpu")
    cpu_kernel(func)(*inputs, out)
    got = torch.full_like(out, torch.nan, device=device)
    guarded(kernel_on(device, func, target))(*(t.to(device) for t in inputs), got)
    assert (got.cpu().double() - out).norm() <= error * out.double().norm()


@both_devices
@pytest.mark.parametrize("name", FP8_TERMS)
def test_block_scaled_fp8_with_an_epilogue(name, device):
    func = fp8_product(FP8_TERMS[name])
    assert encode(problem_of(func)) == encode(problem_of(tir_kernels.gemm_fp8(m=70, n=136, k=256)))
    assert_as_written(func, device, H100, torch.finfo(torch.bfloat16).eps / 2)


@both_devices
@both_targets
@pytest.mark.parametrize("level", [_by_shifts, _by_choice])
def test_int4_with_an_epilogue(level, target, device):
    func = int4_product(level)
    ours = tir_kernels.gemm_int4(m=20, n=72, k=256, group=64)
    assert encode(problem_of(func, target)) == encode(problem_of(ours, target))
    assert_as_written(func, device, target, torch.finfo(torch.half).eps)


@pytest.mark.parametrize(
    "func",
    [
        lambda: int4_product(lambda byte, odd: _by_shifts(byte, 1 - odd)),
        lambda: int4_product(lambda byte, odd: byte.astype("int32") >> 4 * odd & 15),
        lambda: fp8_product(FP8_TERMS["scales last"], block=64),
    ],
    ids=["upper nibble first", "unsigned", "smaller blocks"],
)
def test_other_formats_are_not_mistaken_for_these(func):
    for rule in schedules.rules():
        sch = rule.apply(func(), H100, False)
        assert sch is None or "weights=" not in sch.mod["main"].attrs["tirsched.chosen"][0]


@pytest.mark.parametrize(
    "func",
    [
        lambda: fp8_product(FP8_TERMS["scales last"], 4096, 4096, 4096),
        lambda: int4_product(_by_shifts, 4096, 4096, 4096),
    ],
    ids=["fp8", "int4"],
)
def test_an_epilogue_neither_spills_nor_serialises(func):
    assert_builds(planned(func()))


def test_an_operator_between_element_wise_work_keeps_its_kernel():
    def body(x, x_scales, w, w_scales):
        y = relax_ops.gemm_fp8(relax.op.astype(x, FP8), relax.op.exp(x_scales), w, w_scales)
        return relax.op.nn.relu(y)

    types = ((64, 256), "float16"), ((64, 2), "float32"), ((128, 256), FP8), ((1, 2), "float32")
    assert "weights=fp8b128" in tirsched.report(relax_module(body, *types), H100)
