"""A GEMM with a symbolic row count has a set of kernels, and each count gets the best of them."""

import statistics

import pytest
import torch
from support import A100, H100, both_devices, check, planned

from tirsched import tir_kernels, torch_ops
from tirsched._plan import plan
from tirsched.schedules.core.choice import no_logs, pinned
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.timing import estimate_us

N, K = 7680, 2560
COUNTS = [round(9 * 1.2**step) for step in range(38)]


def regrets(chosen):
    for m in COUNTS:
        choice = chosen.choices[chosen.branch_for([[m, K]])]
        problem, gpu = choice.branch.case.problem, choice.branch.case.gpu
        own, best = choice.config, candidates(problem, m, gpu)[0]
        yield estimate_us(problem, m, own, gpu) / estimate_us(problem, m, best, gpu)


def test_kernels_that_are_built_on_use_come_near_each_counts_best():
    func = tir_kernels.gemm(m=None, n=N, k=K)
    few, many = (plan(func, H100, no_logs, built_on_use) for built_on_use in (False, True))
    assert len(few.choices) <= 7 < len(many.choices) <= 19
    assert statistics.geometric_mean(regrets(many)) < 1.04
    assert statistics.geometric_mean(regrets(few)) < 1.15


def test_a_record_keeps_its_whole_range():
    tuned = planned(tir_kernels.gemm(m=512, n=N, k=K)).choices[0].branch.case
    config = tuned.candidates()[20]
    lookup = pinned({encode(tuned.problem): encode(config)})
    chosen = plan(tir_kernels.gemm(m=None, n=N, k=K), H100, lookup, built_on_use=True)
    own = [
        m for m in range(200, 600) if chosen.choices[chosen.branch_for([[m, K]])].config == config
    ]
    assert own == [*range(257, 513)]


@pytest.mark.gpu
def test_counts_on_both_sides_of_each_change_of_kernel():
    w = torch.randn(768, 768, device="cuda").half()
    for m in (9, 64, 65, 128, 129, 320, 321, 1030, 2112, 4097):
        x = torch.randn(m, 768, device="cuda").half()
        exact = x.double() @ w.double().T
        assert (torch_ops.gemm(x, w) - exact).abs().max() <= 2 * (x @ w.T - exact).abs().max()


@both_devices
@pytest.mark.parametrize("kernel", ["gemm_int4", "gemv_q4"])
def test_the_ampere_form_unpacks_weights_once_for_many_rows(kernel, device):
    make = getattr(tir_kernels, kernel)
    for m, launches in ((512, 1), (513, 2)):
        (choice,) = planned(make(m=m, n=16, k=128), A100).choices
        assert choice.branch.case.launches(choice.config) == launches
    check(device, f"{kernel}:m=513,n=16,k=128", A100)


def test_fp8_weights_are_not_unpacked_first():
    (choice,) = planned(tir_kernels.gemm(m=2048, n=128, k=128, weights="fp8"), A100).choices
    assert choice.branch.case.launches(choice.config) == 1
