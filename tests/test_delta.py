"""The gated delta rule against its recurrence in float64, and what both scans share."""

from dataclasses import replace

import pytest
import torch
from emulator import emulated
from support import (
    A100,
    H100,
    Trial,
    assert_builds,
    both_devices,
    check,
    check_on_cpu,
    check_on_gpu,
    guarded,
    kernel_on,
    planned,
    slow_for_a100,
    source_of,
)

from tirsched import tir_kernels
from tirsched._measure.checker import Checker, largest_error
from tirsched._workload import parse_workload
from tirsched.schedules.core.calibration import SCAN
from tirsched.schedules.scan.problem import Delta, DeltaStep, Fused

STATES = "initial_states=1,final_states=1"
BF16 = "dtype=bfloat16"


def delta(seq, options="", batch=1, heads=1, key_heads=1, dim=64):
    sizes = f"batch={batch},heads={heads},key_heads={key_heads},dim={dim},{options}"
    return f"gated_delta:seq={seq},{sizes}" if seq else f"gated_delta_step:{sizes}"


@pytest.mark.parametrize(
    "text",
    [
        delta(70, f"{STATES},l2norm=1,v_dim=8,scale=0.3,lengths=1", 2, 4, 2),
        delta(9, f"{BF16},g_dtype=bfloat16,beta_dtype=float32,packed=1,v_dim=8", 3),
        delta(0, "slots=1,l2norm=1,v_dim=16", 3, 2),
    ],
)
def test_plain_algorithm(text):
    check_on_cpu(text, symbolic=True)


@both_devices
@pytest.mark.parametrize(
    "text, target, config",
    [
        (delta(200, f"{STATES},{BF16},l2norm=1", dim=128), H100, Delta(64, 3, 128)),
        (delta(130, f"{STATES},v_dim=72", heads=2), H100, Delta(64, 4, 64)),
        (delta(70, f"{STATES},l2norm=1,v_dim=16", dim=256), H100, Delta(32, 3, 64)),
        (delta(130, f"{STATES},{BF16},l2norm=1,scale=2"), A100, Delta(64, 3, 64)),
        (delta(40, "g_dtype=float16,beta_dtype=float32", 1, 2, 2), A100, Delta(16, 4, 64)),
        (delta(1, "final_states=1"), H100, None),
        (delta(0, "l2norm=1,slots=1,v_dim=40", 2, 2), H100, None),
        (delta(0, f"{BF16},v_dim=16", dim=256), A100, DeltaStep(8, 2)),
    ],
)
def test_each_feature_on_ragged_edges(text, target, config, device):
    check(device, text, target, config)


def repeated_keys(trial):
    trial["k"][:] = trial["k"][:, :1]
    trial.set("g", 0)
    trial.set("beta", 1)


def strong_decay(trial):
    trial["g"][:, ::7] = -1e4
    trial["g"][:, 20] = -torch.inf


EXTREMES = {
    "no decay": lambda trial: trial.set("g", 0),
    "growth": lambda trial: trial.set("g", 0.01),
    "strong decay": strong_decay,
    "beta of 0": lambda trial: trial.set("beta", 0),
    "beta of 1": lambda trial: trial.set("beta", 1),
    "repeated keys": repeated_keys,
}


@both_devices
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extremes(extreme, dtype, device):
    trial = Trial(delta(100, f"{STATES},dtype={dtype},v_dim=16"), device, H100, Delta(64, 3, 64))
    EXTREMES[extreme](trial)
    trial.run()


@both_devices
@slow_for_a100
def test_nan_in_the_padding_stays_out(target, device):
    trial, lengths = (
        Trial(delta(140, f"{STATES},lengths=1,l2norm=1", 3), device, target),
        [0, 1, 70],
    )
    trial.set("lengths", lengths)
    for b, length in enumerate(lengths):
        for name in ("q", "k", "v", "g", "beta"):
            trial[name][b, length:] = torch.nan
    assert not trial.run(symbolic=True)[0][2, 70:].any()


@both_devices
@slow_for_a100
def test_packed_boundaries_inside_a_chunk(target, device):
    trial = Trial(delta(30, f"{STATES},packed=1", 4), device, target)
    trial.set("offsets", [0, 3, 3, 100, 120])
    trial.run(symbolic=True)


@both_devices
def test_steps_continue_a_prefill(device):
    whole = Trial(delta(70, f"{STATES},l2norm=1"), device)
    checker, series = (
        Checker(whole.subject, [*whole.tensors.values()]),
        [*whole.tensors.values()][:5],
    )
    out, state = torch.empty_like(whole["v"][:, :67]), torch.empty_like(whole["initial_states"])
    whole.kernel(True)(*(x[:, :67].clone() for x in series), whole["initial_states"], out, state)
    step, last = kernel_on(device, parse_workload(delta(0, "l2norm=1")).func()), out[:, 0].clone()
    for t in range(67, 70):
        step(state, *(x[:, t].clone() for x in series), last)
        assert largest_error(last, checker.exact[0][:, t]) <= checker.allowed[0]
    assert largest_error(state, checker.exact[1]) <= checker.allowed[1]


SSD = "ssd:batch=1,heads=1,dim=16,state=64,chunk=64"


@both_devices
@pytest.mark.parametrize("form", [None, H100], ids=["plain", "scheduled"])
@pytest.mark.parametrize(
    "text", [delta(0, "slots=1,v_dim=16", 3), "ssd_step:batch=3,heads=2,dim=8,slots=1"]
)
def test_a_step_changes_only_its_slots_of_a_pool(text, form, device):
    device = device if form else "cpu"
    trial = Trial(text, device, form)
    pool = trial.tensors["state"] = torch.cat([trial["state"]] * 2) * 2
    for absent in (-1, len(pool)):
        trial.set("slots", [4, absent, 1])
        (out,), after = trial.run(), pool.clone()
        trial.kernel()(after, *[*trial.tensors.values()][1:], torch.empty_like(out))
        assert (after != pool).flatten(1).any(1).tolist() == [slot in (1, 4) for slot in range(6)]
        assert not out[1].any()


@both_devices
@pytest.mark.parametrize("text", [delta(200, f"{STATES},v_dim=16"), f"{SSD},seq=200,{STATES}"])
def test_a_state_beyond_float16(text, device):
    """It fades, so the last outputs are small again. bfloat16 has the range, and fewer bits."""
    trial = Trial(text, device)
    trial["initial_states"].mul_(1e6)
    trial["q" if "q" in trial.tensors else "C"].mul_(1e-2)
    trial.set(*(("g", -0.12) if "g" in trial.tensors else ("dt", 0.1)))
    exact = trial.subject.compute([*trial.tensors.values()], torch.float64)
    got = [torch.empty_like(exact[0]).half(), torch.empty_like(exact[1]).float()]
    trial.kernel()(*trial.tensors.values(), *got)
    for ours, wanted in (
        (got[0][:, :64], exact[0][:, :64]),
        (got[0][:, 192:], exact[0][:, 192:]),
        (got[1], exact[1]),
    ):
        assert largest_error(ours, wanted) <= 2**-8 * wanted.abs().max()


@both_devices
@pytest.mark.parametrize(
    "text, target, config",
    [
        (f"{SSD},seq=330,{STATES},lengths=1", H100, Fused(64, 2, 1, 4)),
        (f"{SSD},seq=150,{STATES},packed=1", A100, Fused(32, 3, 0, 5)),
        (delta(170, f"{STATES},{BF16},lengths=1,v_dim=24"), H100, Delta(32, 3, 64, 4)),
        (delta(270, "final_states=1"), A100, Delta(64, 3, 64, 4)),
    ],
)
def test_a_sequence_in_segments(text, target, config, device, monkeypatch):
    short = replace(SCAN, least_segment=16)
    monkeypatch.setattr("tirsched.schedules.scan.segments.SCAN", short)
    trial = Trial(text, device, target, config)
    trial["g" if "g" in trial.tensors else "A"].mul_(0.02)  # so that no segment forgets
    if "lengths" in trial.tensors:
        trial["lengths"].sub_(40)
    chosen = planned(trial.workload.func(True), target, config)
    assert source_of(chosen).count("__global__") > 2
    kernel = emulated(chosen.scheduled, target) if device == "cpu" else chosen.build().mod["main"]
    checker = Checker(trial.subject, [*trial.tensors.values()])
    checker.check(guarded(kernel, len(checker.exact)), rerun=device == "cuda")


@pytest.mark.parametrize(
    "text, splits",
    [
        ("ssd:batch=1,seq=32768,heads=24,dim=64", True),
        ("ssd:batch=8,seq=32768,heads=24,dim=64", False),
        ("ssd:batch=1,seq=512,heads=24,dim=64", False),
        (delta(32768, heads=4, dim=128), True),
        (delta(4096, "", 8, 32, 16, 128), False),
    ],
)
def test_the_model_splits_only_few_long_sequences(text, splits):
    assert (planned(parse_workload(text).func()).choices[0].config.splits > 1) == splits


@slow_for_a100
@pytest.mark.parametrize(
    "text",
    [
        delta(4096, f"{STATES},l2norm=1,packed=1", 8, 32, 16, 128),
        *(
            pytest.param(text, marks=pytest.mark.slow)
            for text in (
                delta(4096, BF16, 8, 32, 16, 128),
                delta(8192, f"{STATES},{BF16},lengths=1", 1, 4, 2, 128),
                delta(4096, f"{STATES},l2norm=1", 1, 8, 8, 256),
                delta(4096, f"{STATES},l2norm=1", 4, 32, 16, 64),
                f"ssd:batch=1,seq=32768,heads=24,dim=64,z=1,{STATES}",
                f"ssd:batch=1,seq=32768,heads=24,dim=64,state=256,z=1,{STATES}",
                "chunk_scan:batch=8,seq=4096,heads=80,dim=64,packed=1,z=1,d=full",
            )
        ),
    ],
)
def test_defaults_neither_spill_nor_serialise(text, target):
    assert_builds(planned(parse_workload(text).func(), target))


@pytest.mark.gpu
@pytest.mark.parametrize("target", [H100, A100], ids=["h100", "a100"])
@pytest.mark.parametrize(
    "text",
    [
        delta(1000, f"{STATES},{BF16},l2norm=1", 5, 32, 16, 128),
        delta(4100, STATES, 1, 4, 2, 256),
        f"ssd:batch=1,seq=5000,heads=24,dim=64,z=1,{STATES}",
    ],
)
def test_real_sizes(text, target):
    check_on_gpu(text, target, symbolic=True)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"dim": 96}, "dim must be one of 64, 128, 256"),
        ({"key_heads": 3}, r"heads must be a multiple of key_heads \(3\)"),
        ({"packed": True, "lengths": True}, "lengths must be left out"),
    ],
)
def test_limits(change, message):
    with pytest.raises(ValueError, match=message):
        tir_kernels.gated_delta(**dict(batch=1, seq=8, heads=4, key_heads=2, dim=64) | change)
