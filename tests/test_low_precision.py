import numpy as np
import pytest
import torch
from support import (
    A100,
    H100,
    assert_builds,
    both_devices,
    both_targets,
    check,
    check_on_cpu,
    check_on_gpu,
    gpu_kernel,
    guarded,
    kernel_on,
    planned,
    require_form,
)

from tirsched import tir_kernels
from tirsched._measure.bench import measure
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.products.gemm.problem import Mma, Wgmma

FP8 = "dtype=float8_e4m3fn"


@pytest.mark.parametrize(
    "text",
    [
        "gemm_fp8:m=3,n=130,k=272",
        "gemm_fp8:m=3,n=9,k=48,scales=row",
        "grouped_gemm_fp8:groups=3,m=2,n=130,k=144",
        "gemm_int4:m=3,n=9,k=96,group=32,batch=2",
        f"gemm_int4:m=3,n=9,k=256,{FP8},scale_dtype=float32",
    ],
)
def test_plain_algorithm(text):
    check_on_cpu(text, symbolic=True)


@both_devices
@pytest.mark.parametrize(
    "text, config",
    [
        ("gemm_fp8:m=70,n=264,k=400", Wgmma(64, 128, 1, 2, 128)),
        ("gemm_fp8:m=130,n=392,k=256", Wgmma(128, 176, 2, 2, 128, 2, pieces=2, partials=2)),
        ("gemm_fp8:m=140,n=131,k=128", Wgmma(256, 56, 2, 2, 128, partials=2)),
        ("gemm_fp8:m=1,n=264,k=656", Wgmma(64, 256, 1, 3, 128, split=2, pieces=2)),
        ("gemm_fp8:m=70,n=72,k=272,scales=row", Wgmma(64, 40, 1, 2, 128, 1, 2)),
        ("gemm_int4:m=70,n=136,k=224,group=32,dtype=bfloat16", Wgmma(128, 48, 2, 2, 64, 2)),
        ("gemm_int4:m=40,n=264,k=384,batch=2,scale_dtype=float32", Wgmma(256, 32, 2, 2, 256, 1, 2)),
        (
            "gemm_int4:m=1,n=70,k=768,group=256,scale_dtype=bfloat16",
            Wgmma(64, 32, 1, 3, 128, split=2),
        ),
        ("gemm_int4:m=150,n=136,k=192,group=64", Wgmma(64, 80, 1, 2, defer=1)),
        (f"gemm_int4:m=70,n=136,k=384,{FP8}", Wgmma(128, 64, 2, 2, 128, pieces=2, partials=2)),
        (f"gemm_int4:m=200,n=72,k=2432,{FP8}", Wgmma(128, 144, 2, 2, 128, 2)),
        (f"gemm_int4:m=65,n=264,k=2304,group=256,{FP8}", Wgmma(256, 96, 2, 4, 128, split=2)),
        (
            f"gemm_int4:m=9,n=264,k=512,group=256,{FP8},scale_dtype=float32",
            Wgmma(256, 16, 2, 2, 128),
        ),
        ("gemm_int4:m=70,n=136,k=224,group=32,dtype=bfloat16", Mma(64, 64, 64, 2, 2, 3)),
        (
            "gemm_int4:m=5,n=35,k=640,batch=2,scale_dtype=float32",
            Mma(32, 32, 128, 2, 1, 3, split=2),
        ),
        ("gemm_int4:m=33,n=72,k=128,group=64", Mma(32, 32, 32, 2, 1, 4)),
        ("gemv_q4:m=70,n=136,k=224", Wgmma(128, 48, 2, 2, 64, 2)),
        ("gemv_q4:m=9,n=67,k=640,group=128,dtype=bfloat16", Wgmma(64, 32, 1, 3, 256, split=2)),
        ("gemv_q4:m=33,n=72,k=192,group=64", Mma(32, 32, 128, 2, 1, 3, split=2)),
    ],
)
def test_each_feature_on_ragged_edges(text, config, device):
    check(device, text, H100 if isinstance(config, Wgmma) else A100, config)


@both_devices
@pytest.mark.parametrize("scales", ["block", "row"])
def test_a_few_rows_in_each_group(scales, device):
    workload = parse_workload(f"grouped_gemm_fp8:groups=4,m=16,n=136,k=256,scales={scales}")
    subject, kernel = subject_for(workload, device), kernel_on(device, workload.func())
    *tensors, counts = subject.inputs()
    counts.copy_(torch.tensor([8, 0, 16, 32]))
    Checker(subject, [*tensors, counts]).check(guarded(kernel), rerun=device == "cuda")


@both_devices
@pytest.mark.parametrize("tokens", [16, 64])
def test_zeros_that_dwarf_the_scales_on_activations_of_one_sign(tokens, device):
    workload = parse_workload(f"gemm_int4:m={tokens},n=64,k=1280,{FP8},scale_dtype=float32")
    subject = subject_for(workload, device)
    x, x_scales, w, scale, zero = subject.inputs()
    kernel = kernel_on(device, workload.func(), H100, Wgmma(64, tokens, 1, 2, 128))
    for offset in (0, 100):
        inputs = [x.float().abs().to(x.dtype), x_scales, w, scale, zero + offset * scale]
        Checker(subject, inputs).check(guarded(kernel), rerun=device == "cuda")


@pytest.mark.parametrize("text", ["gemm_fp8:m=64,n=64,k=128", f"gemm_int4:m=64,n=64,k=128,{FP8}"])
def test_fp8_is_refused_for_an_a100(text):
    with pytest.raises(ValueError, match="need the tensor cores of sm_90, and the target is sm_80"):
        planned(parse_workload(text).func(), A100)


@pytest.mark.parametrize(
    "text, message",
    [
        ("gemm_fp8:m=8,n=8,k=24", "k must be a multiple of 16"),
        ("gemm_fp8:m=8,n=8,k=128,scales=tensor", "scales must be one of block, row"),
        ("gemm_int4:m=8,n=8,k=192", r"k must be a multiple of group \(128\)"),
        (f"gemm_int4:m=8,n=8,k=128,group=32,{FP8}", "group must be one of 128, 256"),
    ],
)
def test_bad_arguments_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_workload(text)


@pytest.mark.parametrize(
    "text, target",
    [
        ("gemm_fp8:m=4096,n=7168,k=16384", H100),
        ("gemm_fp8:m=4096,n=2112,k=7168", H100),
        ("gemm_fp8:m=64,n=2112,k=7168", H100),
        ("gemm_int4:m=8192,n=8192,k=8192,dtype=bfloat16", H100),
        ("gemm_int4:m=8192,n=8192,k=8192,dtype=bfloat16", A100),
        ("gemm_int4:m=16,n=14336,k=4096,dtype=bfloat16", H100),
        (f"gemm_int4:m=8192,n=8192,k=8192,{FP8}", H100),
    ],
)
def test_defaults_neither_spill_nor_serialise(text, target):
    assert_builds(planned(parse_workload(text).func(), target))


@pytest.mark.parametrize(
    "block, shape", [("1x128", (2, 130, 3)), ("128x128", (2, 2, 3)), ("row", (2, 130))]
)
def test_fp8_quantiser(block, shape):
    values = np.random.default_rng(0).standard_normal((2, 130, 272)).astype("float32")
    values[0] *= np.arange(130)[:, None]
    levels, scales = tir_kernels.quantize_fp8(values, block=block)
    assert scales.shape == shape and scales.dtype == np.float32 and np.abs(levels).max() == 448
    each = scales[..., None] if block == "row" else scales.repeat(128, -1)[..., :272]
    each = each.repeat(128, -2)[:, :130] if block == "128x128" else each
    assert (
        np.abs(levels.astype("float32") * each - values) <= np.abs(values) / 16 + each / 1024
    ).all()


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16", "float32"])
def test_int4_quantiser_makes_what_the_kernel_reads(scale_dtype):
    weights = np.random.default_rng(0).standard_normal((5, 128)).astype("float32")
    weights[0, :64] = 0.25
    w, scale, zero = tir_kernels.quantize_int4(weights, group=64, scale_dtype=scale_dtype)
    assert str(scale.dtype) == str(zero.dtype) == scale_dtype
    scale, zero = (torch.from_numpy(term.astype("float32")) for term in (scale, zero))
    subject = subject_for(parse_workload("gemm_int4:m=128,n=5,k=128,group=64"), "cpu")
    (back,) = subject.compute([torch.eye(128), torch.from_numpy(w), scale, zero], torch.float64)
    assert (
        (back - torch.from_numpy(weights).T).abs() <= 0.55 * scale.repeat_interleave(64, 0)
    ).all()


def test_the_quantisers_refuse_what_is_not_finite():
    with pytest.raises(ValueError, match="values must be a finite"):
        tir_kernels.quantize_fp8([[1.0, np.nan]], block="row")
    with pytest.raises(ValueError, match="that float16 can hold"):
        tir_kernels.quantize_int4(np.full((1, 128), 1e6))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [
        "gemm_fp8:m=1000,n=2120,k=7168",
        "gemm_fp8:m=64,n=2112,k=7168,scales=row",
        "grouped_gemm_fp8:groups=32,m=40,n=1024,k=512",
        f"gemm_int4:m=1000,n=2120,k=1024,batch=2,{FP8}",
    ],
)
def test_default_schedule(text):
    check_on_gpu(text)


@pytest.mark.gpu
@both_targets
def test_one_int4_build_serves_every_row_count(target):
    workload = parse_workload("gemm_int4:m=1,n=1000,k=1024,dtype=bfloat16")
    kernel, subject = gpu_kernel(workload.func(symbolic=True), target), subject_for(workload)
    for m in (1, 16, 17, 64, 200, 1000, 8192):
        subject.arguments["m"] = m
        Checker(subject).check(guarded(kernel))


@pytest.mark.gpu
@pytest.mark.parametrize("m, peer", [(64, "cublas-blockwise"), (70, "cublas-bf16")])
def test_a_shape_that_cublas_lacks_in_fp8_still_has_a_peer(m, peer):
    require_form(H100)
    row = measure(parse_workload(f"gemm_fp8:m={m},n=256,k=1024"), no_logs)
    assert peer in row["peers"]
