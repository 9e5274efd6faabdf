"""Attention as a server uses it: uneven batches, an fp8 cache, and a latent one."""

import pytest
import torch
from support import (
    A100,
    H100,
    Trial,
    assert_builds,
    both_devices,
    both_targets,
    check_on_cpu,
    check_on_gpu,
    planned,
)

from tirsched import tir_kernels
from tirsched._workload import parse_workload
from tirsched.schedules.attention.latent.problem import Halves
from tirsched.schedules.attention.problem import Mma

FEW, FP8 = Mma(16, 64, 1, 4, 4, spread=4, prefetch=32), "cache_dtype=float8_e4m3fn"


def paged(batch, q_len, kv_len, options):
    return f"paged_attention:batch={batch},q_len={q_len},kv_len={kv_len},{options}"


def latent(*arguments):
    return paged(*arguments).replace("paged", "latent", 1)


def spoil_unused_slots(trial, lengths):
    """With NaN, and with ids that lead nowhere."""
    trial.set("lengths", lengths)
    pages, page = trial["pages"].view(torch.uint8), trial["pages"].shape[-2]
    for b, length in enumerate(lengths):
        places = torch.arange(length, trial["table"].shape[1] * page, device=trial.device)
        pages.movedim(-2, 1)[trial["table"][b, places // page], places % page] = 0xFF
        trial["table"][b, length // page + 1 :] = -5


@both_devices
@pytest.mark.parametrize(
    "lengths, options",
    [
        ([3, 1200, 0, 300, 700], "lse=1,sinks=1"),
        ([9] * 37 + [1200, 0], "dtype=bfloat16"),
        ([1200, 1200], "window=700"),
        ([1200, 50], FP8),
    ],
)
def test_one_long_sequence_among_short_ones(lengths, options, device):
    text = paged(len(lengths), 2, 1200, f"heads=2,kv_heads=1,dim=32,{options}")
    trial = Trial(text, device, H100, FEW)
    spoil_unused_slots(trial, lengths)
    trial.run()


@both_devices
@pytest.mark.parametrize(
    "q_len, options, config",
    [
        (1, "heads=4,dim=64,lse=1,sinks=1", Mma(16, 64, 1, 4, 4, prefetch=128, cluster=8)),
        (3, "heads=7,dim=40,window=200", Mma(16, 32, 1, 2, 3, cluster=4)),
        (5, f"heads=4,dim=32,packed=1,{FP8}", Mma(32, 64, 2, 2, 4, cluster=2)),
    ],
)
def test_a_cluster_shares_a_short_context(q_len, options, config, device):
    trial = Trial(paged(3, q_len, 608, f"kv_heads=1,{options}"), device, H100, config)
    spoil_unused_slots(trial, [600, 0, 70])
    trial.run()


def test_a_short_context_takes_one_launch():
    text = paged(1, 1, 1024, "heads=32,kv_heads=8,dim=128")
    (choice,) = planned(parse_workload(text).func()).choices
    assert choice.config.cluster > 1 and choice.branch.case.launches(choice.config) == 1


@both_devices
def test_uneven_queries_over_uneven_keys(device):
    trial = Trial(paged(4, 6, 900, "heads=4,kv_heads=1,dim=32,packed=1,lse=1"), device, H100, FEW)
    trial.set("q_offsets", [0, 1, 1, 22, 24]), trial.set("lengths", [900, 10, 800, 2])
    trial.run()


@both_devices
def test_a_small_workspace_only_costs_the_split(device):
    trial = Trial(paged(2, 1, 1200, "heads=1,dim=32"), device, H100, FEW)
    trial.tensors["workspace"] = trial["workspace"][:8]
    trial.run()


def test_a_short_sequence_in_a_wide_table_is_not_split():
    trial = Trial(paged(1, 1, 4096, "heads=1,dim=32"), "cpu", H100, FEW)
    trial.set("lengths", [200]), trial.run()
    assert trial["workspace"].isnan().all()
    trial.set("lengths", [1000]), trial.run()
    assert not trial["workspace"].isnan().all()


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize(
    "text", [paged(9, 1, 8192, "heads=32,kv_heads=8,dim=128"), latent(9, 1, 8192, "heads=128")]
)
def test_a_graph_stays_valid_as_the_lengths_change(text, target):
    trial, graph = Trial(text, "cuda", target), torch.cuda.CUDAGraph()
    kernel = trial.kernel()
    trial.kernel = lambda symbolic: kernel
    out = torch.empty_like(trial.run()[0])
    with torch.cuda.graph(graph):
        kernel(*trial.tensors.values(), out)
    for lengths in ([1] * 8 + [8192], [0] * 9, [*range(8000, 0, -900)]):
        trial.set("lengths", lengths), out.fill_(torch.nan), graph.replay()
        assert torch.equal(out, trial.run()[0])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        paged(2, 3, 37, f"heads=4,kv_heads=2,dim=16,append=1,page=5,softcap=3,{FP8}"),
        latent(2, 3, 37, "heads=3,dim=128,rope_dim=8,page=5,packed=1,lse=1"),
    ],
)
def test_plain_algorithm(text, symbolic):
    check_on_cpu(text, symbolic)


@both_devices
@both_targets
@pytest.mark.parametrize(
    "text",
    [
        paged(2, 1, 600, f"heads=4,kv_heads=2,dim=48,append=1,lse=1,{FP8}"),
        paged(1, 40, 100, f"heads=2,dim=64,dtype=bfloat16,window=30,{FP8}"),
    ],
)
def test_an_fp8_cache(text, target, device):
    Trial(text, device, target).run()


@both_devices
@pytest.mark.parametrize("target", [H100, A100, None], ids=["h100", "a100", "plain"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_e4m3_value_is_read_and_written_exactly(dtype, target, device):
    """With one key, the output is its value."""
    device = device if target else "cpu"
    trial = Trial(paged(1, 1, 16, f"heads=8,dim=32,dtype={dtype},{FP8}"), device, target)
    every = torch.arange(256, device=device).byte().view(8, 32)
    trial["pages"].view(torch.uint8)[0, 1, :, 0] = every
    trial.set("lengths", [1]), trial["v_scale"].fill_(1)
    out = torch.empty_like(trial["q"])
    trial.kernel()(*trial.tensors.values(), out)
    wanted = every.view(torch.float8_e4m3fn).to(out.dtype)
    torch.testing.assert_close(out[0, 0], wanted, rtol=0, atol=0, equal_nan=True)

    trial = Trial(paged(1, 4, 16, f"heads=8,dim=32,dtype={dtype},append=1,{FP8}"), device, target)
    halfway = (wanted.flatten().float() + wanted.flatten().roll(1).float()).view(8, 32) / 2
    new = torch.stack([wanted, halfway, wanted * 2, wanted / 3]).to(out.dtype)
    trial["new_v"].copy_(new), trial["v_scale"].fill_(1)
    trial.kernel()(*trial.tensors.values(), torch.empty_like(trial["q"]))
    got = trial["pages"][0, 1, :, -4:].transpose(0, 1).float()
    rounded = new.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(got, rounded, rtol=0, atol=0, equal_nan=True)


@both_devices
@pytest.mark.parametrize(
    "heads, options, config",
    [
        (12, "rope_dim=32,page=16", Mma(32, 32, 2, 4, 3, 1, 32)),
        (5, "page=7,dtype=bfloat16,causal=0", Mma(16, 16, 1, 4, 4, 1)),
        (12, "rope_dim=32,page=16", Halves(64, 2, prefetch=1)),
        (128, "page=64,dtype=bfloat16", Halves(32, 3, cluster=2)),
    ],
)
def test_a_latent_cache(heads, options, config, device):
    trial = Trial(latent(3, 2, 320, f"heads={heads},dim=128,lse=1,{options}"), device, H100, config)
    spoil_unused_slots(trial, [290, 0, 7])
    trial.run()


@both_devices
@both_targets
def test_deepseeks_widths_with_packed_queries(target, device):
    trial = Trial(latent(2, 3, 70, "heads=16,packed=1"), device, target)
    trial.set("q_offsets", [0, 5, 6]), trial.run()


DEFAULTS = [
    paged(16, 1, 4096, f"heads=32,kv_heads=8,dim=128,{FP8}"),
    latent(8, 1, 4096, "heads=128,dtype=bfloat16"),
    latent(8, 1, 4096, "heads=16"),
    latent(3, 4, 3000, "heads=64,page=16,lse=1"),
    latent(2, 300, 1000, "heads=40,dim=256,rope_dim=32,packed=1"),
    paged(2, 500, 1000, f"heads=8,kv_heads=2,dim=128,dtype=bfloat16,append=1,{FP8}"),
    paged(5, 4, 3000, f"heads=16,kv_heads=2,dim=256,dtype=bfloat16,packed=1,{FP8}"),
    paged(40, 16, 3000, "heads=32,kv_heads=4,dim=128,window=1000,sinks=1"),
]


@both_targets
@pytest.mark.parametrize(
    "text", [pytest.param(t, marks=[pytest.mark.slow] * (at > 1)) for at, t in enumerate(DEFAULTS)]
)
def test_defaults_neither_spill_nor_serialise(text, target):
    assert_builds(planned(parse_workload(text).func(), target))


@pytest.mark.gpu
@both_targets
@pytest.mark.parametrize("text", DEFAULTS)
def test_default_schedule(text, target):
    check_on_gpu(text, target)


@pytest.mark.parametrize(
    "kernel, options, message",
    [
        ("paged_attention", {"page": None}, "cache_dtype must be left out without pages"),
        ("paged_attention", {"dim": 24}, "dim must be a multiple of 16"),
        ("latent_attention", {"dim": 96}, "dim must be one of 128, 256, 512"),
        ("latent_attention", {"rope_dim": 72}, "rope_dim must be an integer from 1 to 64"),
    ],
)
def test_shapes_that_cannot_work_are_refused(kernel, options, message):
    given = {"batch": 1, "q_len": 1, "kv_len": 64, "heads": 4, "dim": 128}
    given |= {"cache_dtype": "float8_e4m3fn"} if kernel == "paged_attention" else {}
    with pytest.raises(ValueError, match=message):
        getattr(tir_kernels, kernel)(**given | options)
