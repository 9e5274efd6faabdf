"""The hardware model, and what the candidate models make of it."""

import random

import pytest
import tvm
from support import A100, H100, assert_builds, both_targets, nvcc_ptx, planned

from tirsched import tir_kernels
from tirsched._workload import parse_workload
from tirsched.schedules.core import hardware
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemm import timing
from tirsched.schedules.products.gemm.problem import Mma
from tirsched.schedules.products.gemv.problem import Lanes
from tirsched.schedules.tiles.scheduler import fewest_workers

SM_89 = tvm.target.Target({"kind": "cuda", "arch": "sm_89"})


@pytest.mark.parametrize(
    "gpu, threads, registers, shared, resident",
    [
        (hardware.H100, 128, 32, 0, 16),
        (hardware.H100, 32, 32, 0, 32),
        (hardware.H100, 256, 129, 0, 1),
        (hardware.H100, 128, 32, 113 * 1024, 2),
        (hardware.H100, 384, 168, 227 * 1024, 1),
        (hardware.A100, 128, 32, 164 * 1024, 0),
        (hardware.A100, 32, 256, 0, 0),
    ],
)
def test_resident_ctas(gpu, threads, registers, shared, resident):
    assert gpu.ctas_per_sm(threads, registers, shared) == resident


def test_the_fewest_ctas_keep_the_number_of_waves():
    assert fewest_workers(4096 // 128 * 7168 // 256, 132) == 128
    for tiles in random.Random(0).sample(range(1, 5000), 100):
        workers, waves = int(fewest_workers(tiles, 132)), -(-tiles // 132)
        assert workers <= 132 and (workers - 1) * waves < tiles <= workers * waves


def test_a_full_last_wave_beats_the_widest_tile():
    (choice,) = planned(tir_kernels.gemm(m=4096, n=2112, k=7168)).choices
    use = timing.occupancy(choice.branch.case.problem, 4096, choice.config, hardware.H100)
    assert choice.config.columns < 256 and use.last_wave_fill > 0.9


def test_a_short_sum_over_few_rows_takes_several_waves():
    (choice,) = planned(tir_kernels.gemm_fp8(m=128, n=32768, k=512)).choices
    assert timing.occupancy(choice.branch.case.problem, 128, choice.config, hardware.H100).waves > 1


@both_targets
def test_few_tiles_split_the_sum(target):
    assert planned(tir_kernels.gemm(m=16, n=256, k=8000), target).choices[0].config.split > 1
    (long,) = planned(tir_kernels.gemm(m=16, n=256, k=16384), target).choices
    assert long.branch.case.problem.batch * long.config.split > 8  # its parts are a batch


def test_other_gpus_get_the_ampere_form_within_their_own_limits():
    (choice,) = planned(tir_kernels.gemm(m=4096, n=4096, k=4096), SM_89).choices
    case = choice.branch.case
    for config in case.candidates():
        use = timing.occupancy(case.problem, 4096, config, case.gpu)
        assert isinstance(config, Mma) and use.shared <= 99 * 1024


def test_one_warp_and_two_along_the_sum_are_candidates():
    case = planned(tir_kernels.moe_gemv(experts=8, top_k=2, n=2048, k=4096)).choices[0].branch.case
    layouts = {(c.rows, c.lanes) for c in case.candidates() if isinstance(c, Lanes)}
    assert {(16, 32), (4, 64)} <= layouts


@pytest.mark.parametrize("seed", range(8))
def test_defaults_build_cleanly_and_candidates_survive_a_log(seed):
    draw = random.Random(seed)
    kernel, m = draw.choice([("gemv", 8), ("gemv_q4", 2), ("gemm", 5000)])
    sizes = f"m={draw.randint(1, m)},n={draw.randint(1, 20000)},k={32 * draw.randint(1, 500)}"
    chosen = planned(parse_workload(f"{kernel}:{sizes}").func(), draw.choice([H100, A100, SM_89]))
    case = chosen.choices[0].branch.case
    assert all(case.decode(encode(config)) == config for config in case.candidates()[:50])
    assert_builds(chosen)


@pytest.mark.parametrize(
    "text, target, instructions",
    [
        ("gemv:n=4096,k=4096", H100, ["ld.global.L1::no_allocate.v4", "griddepcontrol.wait"]),
        ("gemv_q4:n=4096,k=4096", A100, ["lop3.b32", "mma.sync"]),
        ("gemm:m=4096,n=4096,k=4096", H100, ["wgmma.mma_async", "multicast::cluster"]),
        ("gemm:m=4096,n=4096,k=4096", A100, ["cp.async.cg", "ldmatrix", "mma.sync"]),
    ],
)
def test_nvcc_builds_the_intended_instructions(text, target, instructions):
    ptx = nvcc_ptx(planned(parse_workload(text).func(), target))
    assert all(instruction in ptx for instruction in instructions)
