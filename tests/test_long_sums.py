"""A very long sum with few outputs is split in parts, which a second kernel adds up."""

from dataclasses import replace

import pytest
import torch
from support import (
    H100,
    assert_builds,
    both_devices,
    both_targets,
    check,
    guarded,
    kernel_on,
    planned,
    random_arguments,
)
from tvm import te, tirx

from tirsched import tir_kernels, torch_ops
from tirsched._measure.checker import allowed_error, largest_error
from tirsched._plan import plan
from tirsched.schedules.core.choice import pinned
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemm.long_sums import LongSumCase

K = 8192


def in_parts(chosen):
    return [isinstance(choice.branch.case, LongSumCase) for choice in chosen.choices]


def with_bias_and_relu(m, n, k, layout):
    x, bias = te.placeholder((m, k), "float16"), te.placeholder((n,), "float16")
    w = te.placeholder((n, k) if layout == "nk" else (k, n), "float16")
    r = te.reduce_axis((0, k))

    def term(i, j):
        return x[i, r].astype("float32") * (w[j, r] if layout == "nk" else w[r, j]).astype(
            "float32"
        )

    total = te.compute((m, n), lambda i, j: te.sum(term(i, j), r))
    out = te.compute((m, n), lambda i, j: tirx.max(total[i, j] + bias[j], 0.0).astype("float16"))
    return te.create_prim_func([x, w, bias, out])


@both_devices
@both_targets
@pytest.mark.parametrize("layout, n", [("nk", 13), ("kn", 32)])
def test_the_epilogue_follows_the_whole_sum(layout, n, target, device):
    func = with_bias_and_relu(17, n, 2 * K, layout)
    assert in_parts(planned(func, target)) == [True]
    x, w, bias, out = tensors = random_arguments(func, device=device)
    guarded(kernel_on(device, func, target))(*tensors)
    w = w.T if layout == "nk" else w
    exact = (x.double() @ w.double() + bias).relu()
    assert largest_error(out, exact) <= allowed_error((x @ w + bias).relu(), exact)


@both_targets
def test_a_symbolic_row_count_builds(target):
    chosen = planned(tir_kernels.gemm(m=None, n=64, k=4 * K), target)
    assert any(in_parts(chosen)) and not in_parts(chosen)[-1]
    assert_builds(chosen.only(*chosen.kernel_for([[100, 4 * K]])))


@pytest.mark.parametrize(
    "m, n, k, quickest",
    [(159, 192, 26624, range(12, 33)), (190, 640, 55296, range(8, 17)), (621, 256, 95232, [16])],
)
def test_the_parts_are_as_many_as_were_quickest(m, n, k, quickest):
    """Measured on an H200. Whole, these take 1.2 to 1.7 times as long."""
    assert planned(tir_kernels.gemm(m=m, n=n, k=k)).choices[0].branch.case.problem.batch in quickest


@pytest.mark.parametrize("m, n, k", [(846, 256, 60416), (393, 384, 82944)])
def test_no_two_clusters_fetch_the_same_large_activations(m, n, k):
    """On an H100, such kernels take 1.1 to 1.3 times as long."""
    _, tile = planned(tir_kernels.gemm(m=None, n=n, k=k)).kernel_for([[m, k]])
    covered = tile.rows * tile.cluster_rows if tile.swap else tile.columns * tile.cluster_columns
    assert tile.cluster == 1 or covered >= n


@pytest.mark.parametrize("m, n, k", [(64, 4096, 14336), (4096, 1024, 4 * K), (64, 64, 4096)])
def test_enough_tiles_or_a_short_sum_stay_whole(m, n, k):
    assert in_parts(planned(tir_kernels.gemm(m=m, n=n, k=k))) == [False]


def test_a_record_of_the_whole_sum_still_applies():
    func = tir_kernels.gemm(m=64, n=64, k=4 * K)
    case = planned(tir_kernels.gemm(m=64, n=64, k=4096)).choices[0].branch.case
    config = case.candidates()[3]
    chosen = plan(func, H100, pinned({encode(replace(case.problem, k=4 * K)): encode(config)}))
    assert in_parts(planned(func)) == [True] and in_parts(chosen) == [False]
    assert chosen.choices[0].config == config


@pytest.mark.gpu
@both_targets
def test_parts_that_are_no_whole_steps(target):
    check("cuda", "gemm:m=107,n=192,k=20040,dtype=bfloat16", target, symbolic=True)


@pytest.mark.gpu
def test_a_cuda_graph_owns_the_partial_sums():
    x, w = (torch.randn(rows, 4 * K, device="cuda").half() for rows in (50, 64))
    torch_ops.gemm(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torch_ops.gemm(x, w)
    x.normal_()
    graph.replay()
    assert torch.equal(out, torch_ops.gemm(x, w))
    exact = x.double() @ w.double().T
    assert largest_error(out, exact) <= allowed_error(x @ w.T, exact)
