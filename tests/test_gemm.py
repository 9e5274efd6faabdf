import pytest
import torch
from emulator import ptx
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
)

from tirsched import tir_kernels
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._workload import parse_workload
from tirsched.schedules.products.gemm.problem import Mma, Wgmma


@pytest.mark.parametrize(
    "text",
    [
        "gemm:m=9,n=17,k=33",
        "gemm:m=20,n=16,k=40,batch=3,layout=kn,dtype=bfloat16",
        "grouped_gemm:groups=3,m=5,n=9,k=20,layout=kn",
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_plain_algorithm(text, symbolic):
    check_on_cpu(text, symbolic)


@both_devices
@pytest.mark.parametrize(
    "shape, config",
    [
        ("m=150,n=136,k=200", Wgmma(64, 56, 1, 2)),
        ("m=300,n=72,k=136", Wgmma(128, 40, 2, 2, cluster_rows=2, band=2)),
        ("m=70,n=200,k=136,layout=kn", Wgmma(64, 96, 1, 3, cluster_columns=2)),
        ("m=130,n=136,k=136,layout=kn", Wgmma(64, 64, 1, 2, cluster_rows=2, cluster_columns=2)),
        ("m=260,n=24,k=72,batch=2,dtype=bfloat16", Wgmma(256, 16, 2, 2)),
        ("m=200,n=400,k=72", Wgmma(64, 200, 1, 2, defer=1)),
        ("m=200,n=400,k=8", Wgmma(64, 200, 1, 2, defer=1)),
        ("m=200,n=24,k=8", Wgmma(192, 24, 3, 2)),
        ("m=40,n=72,k=456", Wgmma(64, 64, 1, 3, split=4)),
        ("m=70,n=33,k=264", Wgmma(128, 32, 1, 2, depth=128, split=2)),
        ("m=150,n=136,k=200", Wgmma(64, 56, 1, 2, swap=1, prefetch=2)),
        ("m=99,n=200,k=136,batch=2", Wgmma(128, 104, 2, 2, cluster_rows=2, swap=1)),
        ("m=410,n=264,k=72,dtype=bfloat16", Wgmma(64, 136, 1, 2, defer=1, swap=1)),
        ("m=41,n=72,k=456", Wgmma(64, 48, 1, 3, split=2, swap=1)),
        ("m=70,n=33,k=72", Wgmma(64, 40, 1, 2, cluster_columns=2, swap=1)),
        ("m=150,n=200,k=72", Wgmma(64, 48, 1, 2, cluster_columns=4)),
        ("m=90,n=200,k=72", Wgmma(64, 40, 1, 2, cluster_rows=4, cluster_columns=2, swap=1)),
        ("m=70,n=72,k=200", Mma(64, 64, 32, 2, 2, 3)),
        ("m=100,n=136,k=128", Mma(128, 128, 64, 2, 2, 3)),
        ("m=70,n=136,k=72,layout=kn,batch=2,dtype=bfloat16", Mma(32, 128, 64, 1, 4, 2)),
        ("m=20,n=40,k=520", Mma(16, 32, 128, 1, 1, 3, split=4)),
        ("m=20,n=72,k=264,layout=kn", Mma(32, 64, 64, 1, 2, 4, split=2)),
        ("m=33,n=35,k=37", Mma(32, 32, 32, 2, 1, 3)),
        ("m=33,n=35,k=37,layout=kn", Mma(32, 32, 32, 2, 1, 3)),
    ],
)
def test_each_feature_on_ragged_edges(shape, config, device):
    check(device, f"gemm:{shape}", H100 if isinstance(config, Wgmma) else A100, config)


@pytest.mark.parametrize("m", [9, 32, 40, 65])
def test_tma_loads_no_row_past_the_edge(m, monkeypatch):
    """It would zero them, which takes longer than the products of a narrow tile."""
    load, box, inside = ptx.Instruction.cp_async_bulk_tensor_g2s, ptx._box, []

    def watched(instruction):
        inside.append(box(instruction.get(1), instruction._corner(2), 0)[1].all())
        load(instruction)

    monkeypatch.setattr(ptx.Instruction, "cp_async_bulk_tensor_g2s", watched)
    config = Wgmma(64, 16, 1, 2, cluster_columns=2)
    check("cpu", f"gemm:m={m},n=40,k=64", H100, config, symbolic=m == 65)
    assert inside and all(inside)


@both_devices
@pytest.mark.parametrize(
    "config",
    [
        Wgmma(64, 64, 1, 2),
        Wgmma(64, 24, 1, 2, defer=1),
        Wgmma(64, 32, 1, 2, cluster_rows=2),
        Mma(32, 32, 32, 2, 1, 3),
    ],
)
def test_groups_of_any_size(config, device):
    workload = parse_workload("grouped_gemm:groups=5,m=30,n=40,k=72")
    subject = subject_for(workload, device)
    kernel = kernel_on(device, workload.func(), H100 if isinstance(config, Wgmma) else A100, config)
    x, w, counts = subject.inputs()
    for sizes in ([0, 81, 0, 1, 68], [3, -4, 20, 0, 0], [0] * 5, [100, 2**31 - 1, 2**31 - 1, 0, 5]):
        counts.copy_(torch.tensor(sizes))
        Checker(subject, [x, w, counts]).check(guarded(kernel), rerun=device == "cuda")


@both_targets
@pytest.mark.parametrize(
    "text",
    [
        "gemm:m=4096,n=4096,k=4096,dtype=bfloat16",
        "gemm:m=128,n=7168,k=16384",
        "gemm:m=1000,n=1000,k=1000,layout=kn",
        "grouped_gemm:groups=4,m=2048,n=8192,k=8192,dtype=bfloat16",
    ],
)
def test_defaults_neither_spill_nor_serialise(text, target):
    assert_builds(planned(parse_workload(text).func(), target))


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize(
    "text",
    [
        "gemm:m=2048,n=4096,k=1024,dtype=bfloat16",
        "gemm:m=1000,n=2120,k=1000,layout=kn",
        "gemm:m=129,n=4097,k=4097",
        "gemm:m=9,n=7168,k=16384",
        "gemm:m=300,n=200,k=1",
        "gemm:m=16,n=24,k=8,batch=65536",
        "grouped_gemm:groups=64,m=40,n=1024,k=512,layout=kn,dtype=bfloat16",
    ],
)
def test_default_schedule(text, target):
    check_on_gpu(text, target)


@pytest.mark.gpu
@both_targets
def test_tensors_past_two_to_the_31_elements(target):
    m, size = 2**23 + 300, 256
    x = torch.zeros(m, size, dtype=torch.half, device="cuda")
    x[-200:].normal_()
    w, out = torch.randn(size, size, device="cuda").half() / 16, torch.full_like(x, torch.nan)
    gpu_kernel(tir_kernels.gemm(m=m, n=size, k=size), target)(x, w, out)
    assert not out[:-200].any()
    torch.testing.assert_close(out[-200:], (x[-200:].double() @ w.double().T).half())
