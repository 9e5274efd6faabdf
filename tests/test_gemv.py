import math
import re
from dataclasses import replace

import pytest
import torch
from support import (
    A100,
    H100,
    both_devices,
    both_targets,
    check,
    check_on_cpu,
    check_on_gpu,
    gpu_kernel,
    guarded,
    kernel_on,
    planned,
    source_of,
)
from tvm import te, tirx

from tirsched import tir_kernels
from tirsched._measure.checker import Checker
from tirsched._measure.peers.dlight import expert_bound_gemv
from tirsched._measure.subjects import subject_for
from tirsched._workload import parse_workload
from tirsched.schedules.core.calibration import CHIP
from tirsched.schedules.products.gemv.problem import Diagonal, Lanes, Mma, Stationary
from tirsched.schedules.products.rule import Products


@pytest.mark.parametrize(
    "text",
    [
        "gemv:n=17,k=33,m=3",
        "gemv:n=8,k=40,layout=kn,dtype=bfloat16",
        "gemv_q4:n=9,k=256,m=8,group=64",
        "gemv_q4:n=9,k=256,group=128,dtype=bfloat16",
        "moe_gemv:experts=4,top_k=2,n=9,k=21,x_rows=2",
        "moe_gemv_q4:experts=4,top_k=3,n=8,k=64",
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_plain_algorithm(text, symbolic):
    check_on_cpu(text, symbolic)


@both_devices
@pytest.mark.parametrize(
    "text, config",
    [
        ("gemv:n=19,k=520", Lanes(16, 32, 1, 2, 0)),
        ("gemv:n=9,k=1032,m=3", Lanes(4, 64, 2, 1, 1)),
        ("gemv:n=3,k=261,dtype=bfloat16", Lanes(1, 128, 1, 2, 0)),
        ("gemv:n=24,k=70,m=2,layout=kn", Lanes(2, 32, 1, 2, 0)),
        ("gemv:n=10,k=70,layout=kn", Lanes(2, 32, 2, 1, 0)),
        ("gemv_q4:n=5,k=1088,group=64", Lanes(2, 32, 1, 1, 1)),
        ("gemv:n=40,k=264,m=7", Mma(2, 2, 2, 1, 128)),
        ("gemv_q4:n=20,k=544,m=3", Mma(2, 1, 2, 1, 128)),
        ("gemv_q4:n=20,k=384,group=128,dtype=bfloat16", Mma(2, 1, 1, 0, 128)),
        ("gemv_q4:n=21,k=1152,group=64", Diagonal(2, 2, 1, 64)),
        ("gemv_q4:n=24,k=1024,dtype=bfloat16", Diagonal(3, 1, 0, 64)),
        ("gemv:n=21,k=1096", Diagonal(2, 4, 4, 96, 2)),
        ("gemm_int4:n=40,k=640,m=13,group=64", Stationary(4, 2, 2, 1)),
        ("gemm_int4:n=21,k=1152,m=1,dtype=float16", Diagonal(2, 2, 1, 80)),
        ("gemm_int4:n=20,k=384,m=3,batch=2", Mma(2, 1, 1, 0, 128)),
        ("gemv_q4:n=100,k=800,m=7", Stationary(4, 5, 2, 1)),
        ("gemv_q4:n=64,k=512,m=3,group=128,dtype=bfloat16", Stationary(4, 2, 1, 0)),
    ],
)
def test_each_layout_on_ragged_edges(text, config, device, monkeypatch):
    monkeypatch.setattr(Products, "_keeps_gemm", lambda *_: False)  # as it would for so few columns
    check(device, text, H100, config)


@pytest.mark.parametrize(
    "text, config, cta_bytes",
    [
        ("gemv:n=8192,k=4096", Lanes(1, 256, 1, 2, 1), 4096 * 2),
        ("gemv_q4:n=8192,k=4096", Diagonal(1, 2, 1, 64), 2 * (4096 // 2 + 4096 // 32 * 2)),
    ],
)
def test_only_the_first_ctas_prefetch(text, config, cta_bytes):
    source = source_of(planned(parse_workload(text).func(), H100, config))
    assert re.search(rf"< (\(int64_t\))?{CHIP.pause_bytes // cta_bytes}\b", source)


@pytest.mark.parametrize(
    "config, edit",
    [
        (Diagonal(2, 2, 0, 56), {"ahead": 9, "unroll": 33}),
        (Diagonal(2, 2, 0, 56), {"turns": 3000}),
        (Mma(4, 1, 2, 0, 80), {"unroll": 200}),
    ],
)
def test_an_edited_layout_that_would_take_minutes_to_compile_is_declined(config, edit):
    (choice,) = planned(parse_workload("gemv_q4:n=1024,k=192").func()).choices
    assert choice.branch.case.fits(config)
    assert not choice.branch.case.fits(replace(config, **edit))


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize(
    "workload",
    [
        "gemv:n=4096,k=4096",
        "gemv:n=8,k=8",
        "gemv:n=1,k=1",
        "gemv:n=4097,k=4097,dtype=bfloat16",
        "gemv:n=8,k=65536,m=2",
        "gemv:n=4097,k=4104,m=7",
        "gemv:n=4096,k=4097,m=3,layout=kn,dtype=bfloat16",
        "gemv:n=4097,k=100,layout=kn",
        "gemv_q4:n=4097,k=4128",
        "gemv_q4:n=8,k=64,m=8,group=64,dtype=bfloat16",
        "gemv_q4:n=1000,k=11008,m=5,group=128,dtype=bfloat16",
        "moe_gemv:experts=4,top_k=3,n=513,k=1022,x_rows=3",
        "moe_gemv_q4:experts=8,top_k=2,n=2048,k=4096",
    ],
)
def test_default_schedule(workload, target):
    check_on_gpu(workload, target)


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize("rows, lanes", [(16, 32), (4, 64)])
@pytest.mark.parametrize("shape", ["n=2048,k=4096", "n=4096,k=2048"])
@pytest.mark.parametrize("kernel", ["gemv:", "moe_gemv_q4:experts=8,top_k=2,"])
def test_one_warp_and_two_along_the_sum(kernel, shape, rows, lanes, target):
    check_on_gpu(kernel + shape, target, Lanes(rows, lanes, repeat=1, unroll=2, prefetch=0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text, target",
    [
        ("gemv:n=520,k=1032", A100),
        ("gemv:n=520,k=96,layout=kn", H100),
        ("gemv_q4:n=77,k=512", H100),
    ],
)
def test_one_build_serves_every_row_count(text, target):
    kernel = gpu_kernel(parse_workload(text).func(symbolic=True), target)
    subject = subject_for(parse_workload(text))
    for m in (1, 2, 3, 4, 5, 8, 9, 100):
        subject.arguments["m"] = m
        Checker(subject).check(guarded(kernel))
    subject.arguments["m"] = 0
    kernel(
        *subject.inputs(), torch.empty(0, subject.arguments["n"], dtype=torch.half, device="cuda")
    )
    torch.cuda.synchronize()


@both_devices
@pytest.mark.parametrize("bound_form", [False, True])
@pytest.mark.parametrize("kernel", ["moe_gemv", "moe_gemv_q4"])
def test_an_expert_id_out_of_range_gives_zeros(kernel, bound_form, device):
    workload = parse_workload(f"{kernel}:experts=3,top_k=6,n=20,k=64,x_rows=6")
    subject = subject_for(workload, device)
    *tensors, ids = subject.inputs()
    ids[0] = torch.tensor([2, -1, 3, 2**31 - 1, -(2**31), 0])
    checker = Checker(subject, [*tensors, ids])
    assert not checker.exact[0][1:5].any() and checker.exact[0][[0, 5]].any(dim=1).all()
    func = expert_bound_gemv(workload.arguments) if bound_form else workload.func()
    checker.check(guarded(kernel_on(device, func)))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, Lanes(1, 128, 2, 2, 1)])
def test_weights_past_two_to_the_31_elements(config):
    n, k = 2**18 + 64, 2**13
    w = torch.zeros(n, k, dtype=torch.half, device="cuda")
    w[-64:].random_(-2, 3)  # whole numbers, whose sums are exact
    x, out = w.new_empty(1, k).random_(-2, 3), w.new_full((1, n), torch.nan)
    gpu_kernel(tir_kernels.gemv(n=n, k=k), H100, config)(x, w, out)
    assert not out[:, :-64].any()
    assert torch.equal(out[:, -64:], (x.double() @ w[-64:].double().T).half())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [
        "gemm:m=100,n=2048,k=2048",
        "gemv:n=2048,k=2048",
        "gemv:n=2048,k=2048,m=8",
        "gemv_q4:n=2048,k=2048",
    ],
)
def test_a_chain_of_early_launches_sees_each_earlier_result(text):
    workload = parse_workload(text)
    kernel, (x, *weights) = gpu_kernel(workload.func()), subject_for(workload).inputs()

    def chain(wait):
        a, b = x.clone(), torch.empty_like(x)
        for _ in range(12):
            kernel(a, *weights, b)
            wait()
            a, b = b, a
        return a

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected) and expected.isfinite().all()


@pytest.mark.gpu
def test_expert_ids_from_the_previous_kernel_are_never_stale():
    workload = parse_workload("moe_gemv_q4:experts=2,top_k=2,n=512,k=1024")
    x, *weights, _ = subject_for(workload).inputs()
    moe = gpu_kernel(workload.func(), H100)
    # A slow product writes the ids: all bits clear for expert 0, or else far out of range.
    router = gpu_kernel(tir_kernels.gemv(n=4, k=2**16), H100, Lanes(1, 32, 1, 1, 0))
    ones, ids = x.new_ones(4, 2**16) / 256, x.new_zeros(1, 4)
    inputs, outs = [ones[:1] * 0, ones[:1]], x.new_full((20, 2, 512), torch.nan)

    def chain():
        for step, out in enumerate(outs):
            router(inputs[step % 2], ones, ids)
            moe(x, *weights, ids.view(torch.int32), out)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    graph.replay()
    assert outs[0].any() and (outs[::2] == outs[0]).all() and not outs[1::2].any()


@both_devices
def test_a_misaligned_tensor_is_refused_by_name(device):
    x, w = subject_for(parse_workload("gemv:n=8,k=64"), device).inputs()
    shifted = x.new_zeros(65)[1:].view(1, 64)
    with pytest.raises(ValueError, match="x must start at a multiple of 16 bytes"):
        kernel_on(device, tir_kernels.gemv(n=8, k=64))(shifted, w, x.new_zeros(1, 8))


@both_devices
@pytest.mark.parametrize("options", ["k=64", "k=1", "k=5,layout=kn"])
def test_a_batch_of_dot_products(options, device):
    check(device, f"gemm:m=1,n=1,batch=4,{options}")


@both_devices
def test_rows_whose_count_is_a_product_of_arguments(device):
    batch, length, k = (
        tirx.Var("batch", "int64"),
        tirx.Var("length", "int64"),
        te.reduce_axis((0, 40)),
    )
    x, w = te.placeholder((batch * length, 40)), te.placeholder((19, 40))
    out = te.compute((batch * length, 19), lambda i, j: te.sum(x[i, k] * w[j, k], k))
    kernel = kernel_on(device, te.create_prim_func([x, w, batch, length, out]))
    for sizes in ((1, 1), (2, 2), (3, 5)):
        x, w = (torch.randint(9, (n, 40), device=device).float() for n in (math.prod(sizes), 19))
        kernel(x, w, *sizes, out := x.new_empty(len(x), 19))
        assert torch.equal(out, x @ w.T)
