"""`calibrate` fits the time models, and a log folder's constants then rank the defaults."""

import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from fake_gpu import FakeGpu
from support import A100, H100, ROOT, slow_for_a100

import tirsched
from tirsched._logs.constants import read_constants, write_constants
from tirsched._logs.folder import CONSTANTS
from tirsched._logs.reader import lookup_before_tuning, lookup_in
from tirsched._plan import plan
from tirsched._tuning.calibrate import calibrate_on
from tirsched._tuning.fitting import Sample, calibration_of
from tirsched._tuning.probes import Probe, groups_of, probes
from tirsched._workload import parse_workload
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.calibration import calibration_text
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.hardware import H100 as CHIP
from tirsched.schedules.core.rule import stored_choices

SLOW_SPLIT = {"plain_gemm.reduced_per_cycle": 0.25}
WEIGHTS = ("n=1536,k=896", "n=3584,k=3584", "n=2560,k=10240", "n=768,k=3072")
PRODUCTS = [f"gemm:m={m},{weights}" for m in (48, 100, 200, 400, 700) for weights in WEIGHTS]
SMALL = [Probe("gemv", {"n": 64, "k": 256}), Probe("gemv", {"n": 64, "k": 512})]


def choice_for(text, lookup=no_logs, target=H100):
    return plan(parse_workload(text).func(), target, lookup).choices[0]


def samples_of(numbers, texts=PRODUCTS, noise=0.01, seed=0, lookup=no_logs):
    """As a GPU with these constants would measure them."""
    draws, samples = random.Random(seed), []
    for case in (choice_for(text, lookup).branch.case for text in texts):
        gpu = replace(case.gpu, calibration=calibration_text(numbers))
        configs = case.candidates()[:16]
        times = [case.estimate_us(c, gpu) * (1 + draws.uniform(-noise, noise)) for c in configs]
        samples.append(Sample(case, [*zip(configs, times, strict=True)]))
    return samples


def test_a_fit_ranks_unseen_workloads_as_the_gpu_does():
    before, after, constants = calibration_of(samples := samples_of(SLOW_SPLIT))
    assert before > 0.05 and after < 0.02
    assert not any(name.startswith(("attention", "gemv")) for name in constants)
    losses = []
    for case, times_us in samples:
        gpu = replace(case.gpu, calibration=calibration_text(constants))
        _, us = min(times_us, key=lambda pair: case.estimate_us(pair[0], gpu))
        losses.append(us / min(us for _, us in times_us))
    assert statistics.fmean(losses) < 1.02


def test_constants_that_already_choose_well_stay():
    before, after, constants = calibration_of(samples_of({}))
    assert before == after < 0.02 and constants == {}


def test_a_fit_starts_from_the_present_calibration_and_keeps_it(tmp_path):
    write_constants(tmp_path, 90, SLOW_SPLIT)
    samples = samples_of(SLOW_SPLIT, PRODUCTS[::3], lookup=lookup_before_tuning(tmp_path))
    before, after, constants = calibration_of(samples)
    assert before == after < 0.02 and constants == SLOW_SPLIT


@pytest.mark.parametrize("seed", [9, 20, 22])  # with these, a fit happens to gain a little
def test_noise_in_a_few_samples_changes_no_constant(seed):
    texts = [f"{kernel}:{weights}" for kernel in ("gemv", "gemv_q4") for weights in WEIGHTS]
    assert calibration_of(samples_of({}, texts, 0.1, seed)).constants == {}


def test_a_folders_constants_change_its_architectures_defaults_and_the_caches_key(tmp_path):
    write_constants(tmp_path, 90, SLOW_SPLIT | {"gemm.of_a_later_release": 1})
    lookup, text = lookup_before_tuning(tmp_path), PRODUCTS[2]
    assert choice_for(text, lookup).config != choice_for(text).config
    assert choice_for(text, lookup, A100).config == choice_for(text, no_logs, A100).config
    func = parse_workload(text).func()
    own, plain = (stored_choices(rules_with(one), func, CHIP) for one in (lookup, no_logs))
    assert own != plain


@slow_for_a100
def test_each_probe_has_kernels_to_rank_at_each_of_its_sizes(target):
    for probe in list(probes())[::4]:
        groups = [*groups_of(probe, target, 3)]
        assert sum(len(group.points) for group in groups) == len(probe.sizes)
        for points, kernels in groups:
            assert len({kernel.config for kernel in kernels}) == len(kernels) >= 3
            for _, case, _ in points:
                assert all(case.estimate_us(kernel.config, case.gpu) > 0 for kernel in kernels)


def test_each_point_is_ranked_by_its_own_sizes():
    open_sizes = dict.fromkeys(("batch", "kv_len")) | {"q_len": 1, "heads": 32, "dim": 64}
    sizes = [{"batch": 3, "kv_len": 200}, {"batch": 9, "kv_len": 5000}]
    ((points, _),) = groups_of(Probe("attention", open_sizes, sizes), H100, 3)
    assert [point.case.sizes for point in points] == [(3, 1, 200), (9, 1, 5000)]
    sizes = [{"batch": 3, "m": 200}, {"batch": 75, "m": 300}]
    probe = Probe("gemm", {"batch": None, "m": None, "n": 96, "k": 128}, sizes)
    cases = [point.case for group in groups_of(probe, H100, 3) for point in group.points]
    assert [(case.problem.batch, case.m) for case in cases] == [(3, 200), (75, 300)]


def test_it_times_real_libraries_and_writes_beside_the_logs(tmp_path):
    timed = []

    def timer(point, paths):
        timed.append({Path(path).read_bytes() for path in paths})
        return [1.0] * len(paths)

    result = calibrate_on(FakeGpu().machine, timer, SMALL, tmp_path, 3)
    shipped = read_constants(ROOT / "tuning_logs" / "h100").get(90, {})
    assert [*map(len, timed)] == [3, 3] and result == (0, 0, shipped)
    assert read_constants(tmp_path) == {90: shipped} and lookup_in(tmp_path)
    with pytest.raises(ValueError, match="has times from Fake H100"):
        calibrate_on(FakeGpu(gpu="Fake H200").machine, None, SMALL, tmp_path, 3)


@pytest.mark.gpu
def test_it_measures_this_gpu(tmp_path, monkeypatch):
    sizes = [{"m": 300}, {"m": 330}]
    few = [Probe("gemm", {"m": None, "n": 1024, "k": 2048}, sizes), *SMALL[:1]]
    monkeypatch.setattr("tirsched._tuning.calibrate.probes", lambda: few)
    before, after, constants = tirsched.calibrate(tmp_path, trials=3)
    assert 0 <= after <= before < 1 and [*read_constants(tmp_path).values()] == [constants]


@pytest.mark.parametrize("text", ["", "[]", '{"sm_90": {"chip.cycles_per_us": 0}}', '{"x": {}}'])
def test_damaged_constants_are_named(tmp_path, text):
    (tmp_path / CONSTANTS).write_text(text)
    with pytest.raises(ValueError, match=r"calibration\.json is damaged"):
        lookup_before_tuning(tmp_path)


def test_constants_load_as_an_editor_saves_them(tmp_path):
    text = json.dumps({"sm_90": SLOW_SPLIT}, indent=2).replace("\n", "\r\n\r\n")
    (tmp_path / CONSTANTS).write_text(text, "utf-8-sig")
    assert read_constants(tmp_path) == {90: SLOW_SPLIT}


def test_too_few_trials_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="trials must be an integer of at least 3"):
        tirsched.calibrate(tmp_path / "logs", trials=2)
    assert not (tmp_path / "logs").exists()
