import re
from itertools import pairwise

import pytest
import torch
from support import (
    A100,
    H100,
    Trial,
    assert_builds,
    both_devices,
    both_targets,
    check,
    check_on_cpu,
    check_on_gpu,
    gpu_kernel,
    guarded,
    kernel_on,
    one_in,
    planned,
    source_of,
)

from tirsched import schedules, tir_kernels
from tirsched._logs.reader import untuned
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._plan import plan
from tirsched._workload import parse_workload
from tirsched.schedules.attention.problem import Mma, Wgmma
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.products.gemv.problem import Lanes

HOPPER, AMPERE, SPLIT = Wgmma(128, 64, 2), Mma(64, 32, 2, 1, 3), Mma(16, 64, 1, 4, 4, spread=4)
each_form = pytest.mark.parametrize(
    "config", [HOPPER, AMPERE, SPLIT], ids=["hopper", "ampere", "split"]
)


def dense(q_len, kv_len, options="", batch=1, heads=1, dim=32):
    sizes = f"batch={batch},q_len={q_len},kv_len={kv_len},heads={heads},dim={dim}"
    return f"attention:{sizes},{options}"


def paged(*arguments, **sizes):
    return "paged_" + dense(*arguments, **sizes)


def trial_of(text, device, config):
    return Trial(text, device, A100 if config is AMPERE else H100, config)


@pytest.mark.parametrize(
    "text",
    [
        dense(9, 21, "kv_heads=2,causal=1,lse=1", batch=2, heads=6, dim=8),
        dense(21, 17, "causal=absolute,window=6"),
        dense(21, 9, "causal=top_left,window=4,softcap=2,scale=0.7,dtype=bfloat16"),
        dense(9, 21, "kv_heads=2,window=3,mask=b1qk,bias=1gq1,lse=1", batch=2, heads=4),
        dense(5, 7, "packed=1,causal=1", batch=3),
        dense(9, 5, "v_dim=8,sinks=1,causal=1,lse=1", heads=2),
        paged(3, 37, "append=1,page=None,v_dim=48,sinks=float16", heads=2),
        paged(3, 37, "append=1,page=5", batch=2, heads=2),
        paged(3, 37, "append=1,page=None,packed=1", batch=2),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_plain_algorithm(text, symbolic):
    check_on_cpu(text, symbolic)


@both_devices
@pytest.mark.parametrize(
    "text, config",
    [
        (dense(150, 200, "kv_heads=2,causal=1,lse=1", heads=4), HOPPER),
        (dense(200, 130, "dtype=bfloat16", dim=96), Wgmma(192, 80, 3, 3, 1, store_slots=1)),
        (dense(270, 150, "window=40,softcap=3", dim=40), Wgmma(192, 64, 3)),
        (dense(100, 70, "causal=absolute"), Wgmma(128, 32, 2)),
        (dense(70, 90, "causal=top_left", batch=2, dim=72), Wgmma(128, 48, 2, 2, 1, 1)),
        (dense(130, 136, "bias=1hqk,scale=0.3,causal=1", heads=2), HOPPER),
        (dense(40, 70, "bias=b11k,softcap=5,lse=1", batch=2), HOPPER),
        (dense(150, 100, "v_dim=128,causal=1,sinks=1,lse=1", heads=2, dim=192), HOPPER),
        (paged(40, 90, "page=None,v_dim=72,append=1,sinks=bfloat16,bias=1"), AMPERE),
        (paged(2, 600, "page=None,v_dim=24,append=1,sinks=1,lse=1", heads=2, dim=64), SPLIT),
        (paged(70, 150, "kv_heads=1,append=1", heads=2), HOPPER),
        (paged(40, 300, "page=128", dim=8), HOPPER),
        (paged(40, 72, "page=64,mask=1,bias=1"), HOPPER),
        (paged(5, 9, "page=64,mask=111k,bias=1"), SPLIT),
        (dense(37, 100, "kv_heads=1,causal=1,lse=1", heads=7, dim=24), Mma(128, 64, 4, 1, 2)),
        (dense(70, 72, "bias=1,window=20,softcap=3,dtype=bfloat16", dim=96), AMPERE),
        (dense(3, 777, "kv_heads=2,bias=bgq1,lse=1", batch=2, heads=4, dim=40), SPLIT),
        (paged(5, 530, "kv_heads=1,page=7,append=1", heads=4, dim=64), Mma(32, 64, 2, 2, 6, 2, 64)),
        (paged(1, 300, "page=None,split=128,window=150,lse=1", batch=2), SPLIT),
    ],
)
def test_each_feature_on_ragged_edges(text, config, device):
    check(device, text, H100, config)


@both_devices
@each_form
@pytest.mark.parametrize(
    "axes, kv_len",
    [("11qk", 528), ("bhqk", 515), pytest.param("1g1k", 520, marks=pytest.mark.slow), ("b1q1", 70)],
)
def test_a_mask_with_empty_full_and_partial_tiles(axes, kv_len, config, device):
    q_len = 3 if config is SPLIT else 140
    text = dense(
        q_len, kv_len, f"kv_heads=2,mask={axes},bias=1,lse=1", batch=2, heads=2 + 2 * ("g" in axes)
    )
    trial = trial_of(text, device, config)
    mask = trial["mask"].bernoulli_(0.5, generator=trial.subject.generator)
    mask[..., 64:384], mask[..., 384:448] = False, True
    mask[..., 128:, :] = False
    # The values of a removed tile are never loaded, so they cannot leak.
    expected = trial.run()
    trial["v"][:, 64:384] = torch.nan if "k" in axes else trial["v"][:, 64:384]
    outputs = [torch.empty_like(out) for out in expected]
    target = A100 if config is AMPERE else H100
    kernel_on(device, trial.workload.func(), target, config)(*trial.tensors.values(), *outputs)
    assert all(map(torch.equal, outputs, expected))


@both_devices
@each_form
def test_packed_sequences_of_any_length(config, device):
    trial = trial_of(
        dense(40, 200, "packed=1,causal=1,kv_heads=1,lse=1", batch=5, heads=2), device, config
    )
    trial.set("q_offsets", [0, 1, 1, 130, 150, 200])
    trial.set("kv_offsets", [0, 700, 720, 847, 847, 900])
    trial["k"][900:], trial["v"][900:] = torch.nan, torch.nan
    out, lse = trial.run(symbolic=True)
    assert not out[130:150].any() and (lse[130:150] == -torch.inf).all()


@both_devices
@each_form
@pytest.mark.parametrize("page", [16, None])
def test_nan_past_a_sequences_length_stays_out(page, config, device):
    lengths = [0, 1, 127, 129, 600]
    trial = trial_of(paged(2, 608, f"page={page},kv_heads=1", batch=5, heads=2), device, config)
    trial.set("lengths", lengths)
    for b, length in enumerate(lengths):
        if page:
            places = torch.arange(length, 608, device=device)
            trial["pages"][trial["table"][b, places // page], :, :, places % page] = torch.nan
            trial["table"][b, length // page + 1 :] = (-1) ** b * (2**31 - 1)
        else:
            trial["k"][b, length:], trial["v"][b, length:] = torch.nan, torch.nan
    (out,) = trial.run()
    assert not out[0].any() and not out[1, 0].any() and out.isfinite().all()


@both_devices
@each_form
@pytest.mark.parametrize("options", ["causal=1", "mask=1"])
def test_a_row_with_no_visible_key_gives_zeros(options, config, device):
    trial = trial_of(dense(200, 50, options), device, config)
    if "mask" in trial.tensors:
        trial["mask"].fill_(False)
    assert not trial.run()[0][:, :150].any()


@both_devices
@each_form
@pytest.mark.parametrize("query, key", [(1.0, -20.5 / 8), (40.0, 40.0)])
def test_equal_extreme_scores_give_the_running_mean(query, key, config, device):
    trial = trial_of(dense(130, 130, "causal=1", dim=64), device, config)
    trial["q"].fill_(query), trial["k"].fill_(key)
    counts = torch.arange(1, 131, device=device)[:, None, None]
    mean = trial["v"].double().cumsum(1) / counts
    torch.testing.assert_close(trial.run()[0].double(), mean, rtol=2**-10, atol=1e-4)


@both_devices
@each_form
def test_growing_scores_and_the_lowest_bias(config, device):
    trial = trial_of(dense(40, 520, "bias=1,dtype=bfloat16"), device, config)
    trial.set("bias", torch.arange(520) / -8.0)
    trial["bias"][..., 1, :], trial["bias"][..., 2, 5:] = (
        torch.finfo(torch.bfloat16).min,
        -torch.inf,
    )
    trial.run()


@pytest.mark.parametrize("config", [None, SPLIT])
def test_appending_changes_only_the_last_slots(config):
    trial = Trial(paged(3, 32, "append=1", batch=3), "cpu", config and H100, config)
    trial.set("lengths", [17, 2, 32])
    expected = trial["pages"].clone()
    for b, i, j in [
        (0, 0, 14),
        (0, 1, 15),
        (0, 2, 16),
        (1, 1, 0),
        (1, 2, 1),
        *((2, i, 29 + i) for i in range(3)),
    ]:
        for side, name in enumerate(("new_k", "new_v")):
            expected[trial["table"][b, j // 16], side, :, j % 16] = trial[name][b, i]
    trial.run()
    assert torch.equal(trial["pages"], expected)


@both_devices
def test_a_fixed_split_makes_a_result_independent_of_its_batch(device):
    many = trial_of(paged(1, 640, "split=128,kv_heads=1", batch=3, heads=2), device, None)
    many.set("lengths", [640, 300, 5])
    alone = trial_of(paged(1, 304, "split=128,kv_heads=1", heads=2), device, None)
    alone.tensors |= {name: many[name][1:2].clone() for name in ("q", "lengths")}
    alone.tensors |= {"pages": many["pages"], "table": many["table"][1:2, :19].clone()}
    assert torch.equal(alone.run()[0][0], many.run()[0][1])


@both_devices
def test_a_small_workspace_is_refused_by_name(device):
    trial = trial_of(dense(1, 600, "split=128"), device, None)
    trial.tensors["workspace"] = trial["workspace"][:100]
    with pytest.raises(ValueError, match="workspace must have at least"):
        trial.run()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dim": 12}, "dim must be a multiple of 8"),
        ({"dim": 264}, "dim must be an integer from 1 to 256"),
        ({"kv_heads": 3}, r"heads must be a multiple of kv_heads \(3\)"),
        ({"causal": "left"}, "causal must be one of"),
        ({"window": 0}, "window must be an integer from 1"),
        ({"scale": -1.0}, "scale must be a number"),
        ({"mask": "qk"}, "mask must be True, or a letter each"),
        ({"packed": True, "bias": True}, "bias must be left out with packed"),
        ({"split": 100}, "split must be a multiple of 128"),
        ({"batch": 2**20, "q_len": 2**10}, r"batch \* q_len \* heads must be at most"),
    ],
)
def test_shapes_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tir_kernels.attention(
            **{"batch": 1, "q_len": 8, "kv_len": 8, "heads": 4, "dim": 64} | options
        )


def test_a_symbolic_workspace_needs_its_lengths():
    func = tir_kernels.attention(batch=None, q_len=1, kv_len=4096, heads=4, dim=64)
    assert schedules.workspace_size(func, batch=2) > schedules.workspace_size(func, batch=1)
    with pytest.raises(ValueError, match="batch must be an integer"):
        schedules.workspace_size(func)


@both_targets
@pytest.mark.parametrize("dim", one_in(2, [128, 32, 256, 96, 64, 192]))
def test_defaults_neither_spill_nor_serialise(dim, target):
    text = dense(4096, 4096, "causal=1", batch=4, heads=16, dim=dim)
    assert_builds(planned(parse_workload(text).func(), target))


@pytest.mark.parametrize(
    "kernel, options, dim, target",
    [
        pytest.param(
            *case, marks=[pytest.mark.slow] * (at % 7 > 0), id=f"{case[1]}-{case[2]}-{at % 2}"
        )
        for at, case in enumerate(
            (kernel, options, dim, target)
            for kernel, options in [
                (paged, "packed=1"),
                (paged, "page=16"),
                (paged, "bias=1"),
                (paged, "packed=1,window=500,softcap=30,lse=1,sinks=1"),
                (dense, "window=500,softcap=30,mask=1,bias=111k"),
                (dense, "causal=1,v_dim=128"),
            ]
            for dim in (64, 128, 256)
            for target in (H100, A100)
        )
    ],
)
def test_no_default_with_options_spills(kernel, options, dim, target):
    text = kernel(2048, 2048, f"kv_heads=8,{options}", batch=4, heads=32, dim=dim)
    plans = (plan(parse_workload(text).func(), target, one) for one in (no_logs, untuned()))
    for chosen in {one.choices[0].config: one for one in plans}.values():
        assert_builds(chosen)


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize(
    "text",
    [
        *(dense(1000, 1000, "causal=1", 3, 16, dim) for dim in (32, 64, 96, 128, 192, 256)),
        dense(1000, 1000, "causal=1,v_dim=128", 3, 16, 192),
        paged(1, 3000, "kv_heads=8,sinks=bfloat16,window=128,dtype=bfloat16", 3, 64, 64),
        dense(700, 900, "kv_heads=4,dtype=bfloat16", 2, 28, 128),
        dense(1024, 1024, "mask=1,bias=1", 4, 16, 128),
        dense(500, 500, "packed=1,causal=1", 9, 8, 136),
        paged(1, 9000, "kv_heads=4,lse=1", 3, 28, 128),
        paged(300, 2000, "kv_heads=2,append=1,window=512,softcap=30", 5, 16, 256),
    ],
)
def test_default_schedule(text, target):
    check_on_gpu(text, target)


# Sections end with tiles of one block, whose slots the producer is already waiting to refill.
LOADED_BY_LANES = [
    (
        dense(1000, 1000, "causal=1,v_dim=128", 3, 16, 192),
        Wgmma(128, 112, 2, q_stages=1, q_in_registers=1),
    ),
    (dense(1000, 1000, "causal=1,bias=1", 6, 16, 128), Wgmma(128, 64, 2, q_stages=1)),
]


@pytest.mark.parametrize("text, config", LOADED_BY_LANES, ids=["queries", "bias"])
def test_a_fence_parts_the_lanes_loads_from_a_slots_release(text, config):
    source = source_of(planned(parse_workload(text).func(), H100, config))
    kinds = "ldmatrix", "fence_proxy", "mbarrier_arrive"
    calls = re.findall(rf"^ +\w*?({'|'.join(kinds)})\w*\(", source, re.M)
    assert {*kinds} == {*calls} and ("ldmatrix", "mbarrier_arrive") not in pairwise(calls)


@pytest.mark.gpu
@pytest.mark.parametrize("text, config", LOADED_BY_LANES, ids=["queries", "bias"])
def test_no_slot_is_refilled_while_lanes_load_from_it(text, config):
    workload = parse_workload(text)
    checker, kernel = Checker(subject_for(workload)), gpu_kernel(workload.func(), H100, config)
    for _ in range(50):
        checker.check(kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel, options", [(dense, "bias=1,causal=1"), (paged, "lse=1")])
def test_one_build_serves_every_length(kernel, options):
    def workload(q_len, kv_len, batch):
        return parse_workload(kernel(q_len, kv_len, f"kv_heads=2,{options}", batch, 8, 64))

    arguments = workload(1, 1, 1).arguments | dict.fromkeys(("batch", "q_len", "kv_len"))
    built = kernel_on("cuda", getattr(tir_kernels, workload(1, 1, 1).kernel)(**arguments))
    for sizes in [
        (1, 1, 1),
        (1, 4097, 3),
        (8, 129, 2),
        (127, 127, 2),
        (129, 4096, 1),
        (4097, 4097, 2),
    ]:
        checker = Checker(subject_for(workload(*sizes)))
        checker.check(guarded(built, len(checker.exact)))


@pytest.mark.gpu
@each_form
def test_a_batch_of_65536(config):
    trial = trial_of(dense(3, 20, batch=65536, heads=2), "cuda", config)
    out = torch.full_like(trial["q"], torch.nan)
    kernel_on("cuda", trial.workload.func(), H100, config)(*trial.tensors.values(), out)
    q, k, v = (trial[name].double().transpose(1, 2) for name in "qkv")
    exact = ((q @ k.mT / 32**0.5).softmax(-1) @ v).transpose(1, 2)
    torch.testing.assert_close(out.double(), exact, rtol=2**-10, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [HOPPER, SPLIT], ids=["hopper", "split"])
def test_a_cache_past_two_to_the_31_elements(config):
    trial = trial_of(paged(2, 600, "append=1", batch=2, heads=8, dim=128), "cuda", config)
    used, skipped = trial["pages"], 2**31 // trial["pages"][0].numel() + 5
    trial.tensors["pages"] = used.new_empty(skipped + len(used), *used.shape[1:])
    trial["pages"][skipped:] = used
    trial["table"].add_(skipped)
    trial.run()


@pytest.mark.gpu
def test_lengths_from_the_previous_kernel_are_never_stale():
    trial = trial_of(paged(1, 608, batch=2), "cuda", Mma(16, 64, 1, 4, 4, 2, prefetch=64))
    (expected,), attend = trial.run(), trial.kernel()
    # A slow product writes the lengths: all bits clear, or else far above the cache's size.
    write = kernel_on("cuda", tir_kernels.gemv(n=4, k=2**16), H100, Lanes(1, 32, 1, 1, 0))
    ones, lengths = expected.new_ones(4, 2**16) / 256, expected.new_zeros(1, 4)
    trial.tensors["lengths"] = lengths.view(torch.int32)[0]
    inputs, outs = [ones[:1], ones[:1] * 0], expected.new_full((20, *expected.shape), torch.nan)
    write(inputs[1], ones, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step, out in enumerate(outs):
            write(inputs[step % 2], ones, lengths)
            attend(*trial.tensors.values(), out)
    graph.replay()
    assert (outs[::2] == expected).all() and not outs[1::2].any()


@both_devices
@each_form
@pytest.mark.parametrize("q_len", [1, 8, 130])
@pytest.mark.parametrize("page", one_in(2, [16, None]))
def test_nan_behind_the_window_stays_out(page, q_len, config, device):
    text = paged(q_len, 304, f"window=54,page={page},kv_heads=1", batch=2, heads=2)
    trial = trial_of(text, device, None if (config, q_len) == (HOPPER, 1) else config)
    (expected,), behind = trial.run(), 304 - q_len - 53
    if page:
        trial["pages"][trial["table"][:, : behind // page].long()] = torch.nan
        trial["table"][1, : behind // page] = -1
        trial["pages"][trial["table"][0, behind // page].long(), :, :, : behind % page] = torch.nan
    else:
        trial["k"][:, :behind], trial["v"][:, :behind] = torch.nan, torch.nan
    out = torch.full_like(expected, torch.nan)
    trial.kernel()(*trial.tensors.values(), out)
    assert torch.equal(out, expected)


@both_devices
@each_form
@pytest.mark.parametrize(
    "dtype, query, key",
    [("bfloat16", 133120, 133120), ("bfloat16", 3e15, -7e15), ("float16", 10008, 9992)],
)
def test_large_inputs_give_finite_results(dtype, query, key, config, device):
    """Of equal scores the result is the mean, and a far larger score takes all the weight."""
    trial = trial_of(dense(70, 600, f"dtype={dtype},lse=1", heads=2, dim=64), device, config)
    q, k, v = (trial[name] for name in "qkv")
    q.fill_(query), k.fill_(key), v.copy_(v.sign() * query)
    k[:, 77, 1] += abs(key) / 2
    out, lse = torch.full_like(q, torch.nan), q.new_full(q.shape[:-1], torch.nan).float()
    trial.kernel()(*trial.tensors.values(), out, lse)
    exact = torch.stack([v[0, :, 0].double().mean(0), v[0, 77, 1].double()]).expand_as(out)
    torch.testing.assert_close(
        out.double(), exact, rtol=torch.finfo(out.dtype).eps, atol=query / 1e4
    )
    scores = (q[0, 0].double() * k[0].double()).sum(-1) / 8
    torch.testing.assert_close(lse.double(), scores.logsumexp(0).expand_as(lse), rtol=1e-6, atol=0)
