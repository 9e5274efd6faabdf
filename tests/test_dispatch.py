"""A function of symbolic sizes has a set of kernels, and each call gets the best of them."""

import statistics
from dataclasses import replace

import pytest
import torch
from support import A100, H100, both_devices, check, kernel_on, planned, random_arguments
from tvm import te, topi

from tirsched import tir_kernels, torch_ops
from tirsched._logs.reader import untuned
from tirsched._measure.checker import allowed_error, largest_error
from tirsched._plan import plan
from tirsched._workload import parse_workload
from tirsched.schedules.attention.problem import Mma
from tirsched.schedules.core.choice import no_logs, pinned
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemm.candidates import candidates
from tirsched.schedules.products.gemm.problem import Wgmma
from tirsched.schedules.products.gemm.timing import estimate_us

N, K = 7680, 2560
COUNTS = [round(9 * 1.2**step) for step in range(38)]


def regret(chosen, m, config, k=K):
    case = chosen.choices[chosen.kernel_for([[m, k]])[0]].branch.case
    best = candidates(case.problem, m, case.gpu)[0]
    own, least = (estimate_us(case.problem, m, one, case.gpu) for one in (config, best))
    return own / least


def test_a_functions_few_kernels_come_near_each_counts_best():
    chosen = plan(tir_kernels.gemm(m=None, n=N, k=K), H100, no_logs)
    lost = [
        regret(chosen, m, chosen.choices[chosen.kernel_for([[m, K]])[0]].config) for m in COUNTS
    ]
    assert len(chosen.choices) <= 7 and statistics.geometric_mean(lost) < 1.15


@pytest.mark.parametrize("n, k", [(N, K), (896, 4864)])
def test_each_call_gets_nearly_its_best_and_calls_share_kernels(n, k):
    chosen = plan(tir_kernels.gemm(m=None, n=n, k=k), H100, no_logs)
    tiles = {m: chosen.kernel_for([[m, k]])[1] for m in [*COUNTS, 11111, *range(1024, 2048, 5)]}
    assert max(regret(chosen, m, tile, k) for m, tile in tiles.items()) < 1.06
    assert len({tiles[m] for m in range(1024, 2048, 5)}) <= 12


@pytest.mark.parametrize("k, defers", [(128, False), (256, False), (1024, True)])
def test_a_short_sum_stores_at_once(k, defers):
    """On an H100, deferring its stores costs up to 0.4 us."""
    _, tile = plan(tir_kernels.gemm(m=None, n=2304, k=k), H100, no_logs).kernel_for([[7412, k]])
    assert tile.defer == defers


def test_ragged_rows_become_the_tiles_columns_unless_an_epilogue_has_inputs():
    (choice,) = plan(tir_kernels.gemm(m=424, n=5120, k=5120), H100, no_logs).choices
    assert choice.config.swap and -424 % choice.config.columns < 16
    x, w = te.placeholder((424, 5120), "float16"), te.placeholder((5120, 5120), "float16")
    residual = te.placeholder((424, 5120), "float16")
    func = te.create_prim_func([x, w, residual, topi.add(topi.nn.dense(x, w), residual)])
    record = pinned({encode(choice.branch.case.problem): encode(choice.config)})
    (fused,) = plan(func, H100, record).choices
    assert fused.source == "trace" and not fused.config.swap
    assert 0.75 < fused.config.rows / choice.config.columns < 1.5


@both_devices
@pytest.mark.parametrize("defer", [0, 1])
def test_a_swapped_tile_applies_an_epilogue_without_inputs(defer, device):
    x, w = te.placeholder((200, 64), "float16"), te.placeholder((136, 64), "float16")
    func = te.create_prim_func([x, w, topi.nn.relu(topi.nn.dense(x, w))])
    *inputs, out = random_arguments(func, device=device)
    kernel_on(device, func, H100, Wgmma(128, 40, 2, 3, defer=defer, swap=1))(*inputs, out)
    plain, exact = (
        (inputs[0].to(t) @ inputs[1].to(t).T).relu() for t in (out.dtype, torch.float64)
    )
    assert largest_error(out, exact) <= allowed_error(plain, exact)


@pytest.mark.parametrize("split, columns", [(1, 16), (2, 16), (4, 32), (8, 64)])
def test_the_narrowest_tile_of_each_split_is_a_candidate(split, columns):
    case = planned(tir_kernels.gemm(m=100, n=16, k=4096)).choices[0].branch.case
    tiles = (one for one in case.candidates() if one.split == split and not one.swap)
    assert min(one.columns for one in tiles) == columns


def test_a_record_keeps_its_whole_range():
    tuned = planned(tir_kernels.gemm(m=512, n=N, k=K)).choices[0].branch.case
    config = tuned.candidates()[20]
    lookup = pinned({encode(tuned.problem): encode(config)})
    chosen = plan(tir_kernels.gemm(m=None, n=N, k=K), H100, lookup)
    own = [
        m
        for m in range(200, 600)
        if chosen.choices[chosen.kernel_for([[m, K]])[0]].source == "trace"
    ]
    assert own == [*range(257, 513)]


def test_a_tiny_product_and_a_large_batch_get_kernels_of_their_own():
    chosen = plan(tir_kernels.gemm(m=None, n=128, k=64, batch=None), H100, no_logs)
    tiny, many = (chosen.kernel_for([[batch, 400, 64]])[1] for batch in (2, 500))
    assert (tiny.kind, many.kind) == ("mma", "wgmma")
    assert (many.rows if many.swap else many.columns) == 128


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "quicker"),  # as measured on an H100, behind itself and another
    [
        (231, 45, 48, 128, "wgmma"),
        (1, 337, 2304, 128, "wgmma"),
        (1, 1453, 3072, 16, "wgmma"),
        (1, 26, 5120, 16, "mma"),
        (1, 334, 3072, 16, "mma"),
    ],
)
def test_a_tiny_product_takes_the_quicker_form(batch, m, n, k, quicker):
    batched = {"batch": None} if batch > 1 else {}
    chosen = plan(tir_kernels.gemm(m=None, n=n, k=k, **batched), H100, no_logs)
    assert chosen.kernel_for([[batch] * len(batched) + [m, k]])[1].kind == quicker


ATTENTION = {"heads": 24, "kv_heads": 8, "dim": 128, "batch": None, "q_len": None, "kv_len": None}
CALLS = [(3, 37, 5009), (53, 93, 93), (65, 60, 60), (4, 2048, 2048), (2, 25, 955), (19, 2, 1844)]
CALLS += [(1, 1, 700), (1, 9, 2002)]  # each has a kernel of its own


def attention_at(chosen, batch, q_len, kv_len):
    return chosen.kernel_for([[batch, q_len, 24, 128], [batch, kv_len, 8, 128]])


def test_attention_comes_near_each_calls_best_with_a_few_kernels():
    chosen = plan(tir_kernels.attention(**ATTENTION), H100, no_logs)
    lost = []
    for call in CALLS:
        at, config = attention_at(chosen, *call)
        case = replace(chosen.choices[at].branch.case, batch=call[0], q_len=call[1], kv_len=call[2])
        general = chosen.choices[at].branch.case.candidates()
        times = [case.estimate_us(one, case.gpu) for one in (config, *general)]
        lost.append(times[0] / min(times))
    assert statistics.geometric_mean(lost) < 1.1
    growing = {attention_at(chosen, 3, length, length) for length in range(33, 5000, 7)}
    assert 1 < len(growing) <= 8
    assert len({attention_at(chosen, 1, 1, length) for length in range(1, 9000, 23)}) <= 8


@pytest.mark.parametrize(
    "batch, q_len, kv_len, heads, kv_heads, dim, quick",
    [
        (89, 141, 141, 14, 2, 64, {"kind": "wgmma", "keys": 80}),
        (3, 1, 638, 12, 12, 64, {"spread": 0, "cluster": 4}),
        (1, 9, 2002, 64, 8, 128, {"spread": 0, "cluster": 4}),
    ],
)
def test_a_call_that_the_few_kernels_serve_badly_gets_its_own(
    batch, q_len, kv_len, heads, kv_heads, dim, quick
):
    """On an H100, the best of the few takes at least 1.2 times as long."""
    func = tir_kernels.attention(**ATTENTION | {"heads": heads, "kv_heads": kv_heads, "dim": dim})
    shapes = [[batch, q_len, heads, dim], [batch, kv_len, kv_heads, dim]]
    _, config = plan(func, H100, untuned()).kernel_for(shapes)
    assert {name: getattr(config, name, None) for name in quick} == quick


@pytest.mark.parametrize(
    "sizes, quick, slow",
    [
        (
            "batch=17,q_len=1,kv_len=1443,heads=32,kv_heads=8,dim=128",
            (64, 2, 4),
            (32, 2, 3, 0, 0, 8),
        ),
        ("batch=35,q_len=1,kv_len=208,heads=8,kv_heads=4,dim=256", (32, 2, 3), (32, 2, 3, 0, 0, 8)),
        ("batch=14,q_len=1,kv_len=2448,heads=16,dim=64", (128, 4, 3), (128, 4, 4)),
        ("batch=3,q_len=1,kv_len=3287,heads=16,dim=64", (128, 4, 3, 2), (128, 4, 3)),
    ],
    ids=["a few CTAs too many", "short CTAs", "room for just under two grids", "idle SMs"],
)
def test_decoding_ranks_blocks_as_they_were_measured(sizes, quick, slow):
    """On an H200, each slow one takes at least 1.2 times as long."""
    case = planned(parse_workload(f"attention:{sizes}").func()).choices[0].branch.case
    own, other = (
        case.estimate_us(Mma(16, keys, 1, *rest), case.gpu) for keys, *rest in (quick, slow)
    )
    assert own < other


def test_no_decoding_candidate_has_rows_without_a_query():
    case = planned(tir_kernels.attention(**ATTENTION | {"q_len": 1})).choices[-1].branch.case
    assert {config.rows for config in case.candidates()} == {16}


def test_a_record_and_a_fixed_split_keep_their_kernel_at_all_sizes():
    func = tir_kernels.attention(**ATTENTION)
    last = plan(func, H100, no_logs).choices[attention_at(planned(func), 4, 2048, 2048)[0]]
    tuned = plan(func, H100, pinned({encode(last.branch.case.problem): encode(last.config)}))
    fixed = plan(tir_kernels.attention(**ATTENTION, split=512), H100, no_logs)
    for chosen in (tuned, fixed):
        assert len({attention_at(chosen, *call) for call in CALLS[:4]}) == 1


@both_devices
@pytest.mark.parametrize("options", ["kv_len=70,causal=1,lse=1", "kv_len=300,mask=1"])
def test_a_cluster_serves_symbolic_lengths(options, device):
    text = f"attention:batch=2,q_len=9,heads=4,kv_heads=2,dim=64,{options}"
    check(device, text, H100, Mma(32, 64, 2, 4, 4, cluster=4), symbolic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("batch, q_len, kv_len", CALLS)
def test_attention_is_right_with_each_calls_kernel(batch, q_len, kv_len):
    q = torch.randn(batch, q_len, 24, 128, device="cuda").half()
    k, v = torch.randn(2, batch, kv_len, 8, 128, device="cuda").half()
    exact, plain = (
        torch.nn.functional.scaled_dot_product_attention(
            *(t.to(dtype).transpose(1, 2) for t in (q, k, v)), enable_gqa=True
        ).transpose(1, 2)
        for dtype in (torch.float64, torch.float16)
    )
    assert largest_error(torch_ops.attention(q, k, v), exact) <= allowed_error(plain, exact)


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


@both_devices
def test_each_matrix_of_a_batch_is_unpacked(device):
    for batch, launches in ((3, 2), (None, 1)):  # scratch has a fixed size
        func = tir_kernels.gemm_int4(m=513, n=24, k=128, batch=batch)
        (choice,) = planned(func, A100).choices
        assert choice.branch.case.launches(choice.config) == launches
    check(device, "gemm_int4:batch=3,m=513,n=24,k=128", A100)


def test_fp8_weights_are_not_unpacked_first():
    (choice,) = planned(tir_kernels.gemm(m=2048, n=128, k=128, weights="fp8"), A100).choices
    assert choice.branch.case.launches(choice.config) == 1
