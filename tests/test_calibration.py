"""`calibrate` fits the time models, and a log folder's constants then rank the defaults."""

import json
import random
from dataclasses import replace

import pytest
from fake_gpu import FakeGpu
from support import A100, H100

import tirsched
from tirsched._logs.constants import read_constants, write_constants
from tirsched._logs.folder import CONSTANTS
from tirsched._logs.reader import lookup_before_tuning, lookup_in
from tirsched._plan import plan
from tirsched._tuning.calibrate import WORKLOADS, calibrate_at, calibration_of
from tirsched._tuning.fitting import Sample, regret
from tirsched._workload import parse_workload
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.calibration import calibration_text
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.hardware import H100 as CHIP
from tirsched.schedules.core.rule import stored_choices

SLOW_SPLIT = {"plain_gemm.reduced_per_cycle": 0.25}
PRODUCTS = [text for text in WORKLOADS if text.startswith("gemm:")][:9]


def choice_for(text, lookup=no_logs, target=H100):
    return plan(parse_workload(text).func(), target, lookup).choices[0]


def samples_of(numbers):
    """As a GPU with these constants would measure them, to 1%."""
    draws, samples = random.Random(0), []
    for case in (choice_for(text).branch.case for text in PRODUCTS):
        gpu = replace(case.gpu, calibration=calibration_text(numbers))
        configs = case.candidates()[:16]
        times = [(one, case.estimate_us(one, gpu) * draws.uniform(0.99, 1.01)) for one in configs]
        samples.append(Sample(case, times))
    return samples


def test_a_fit_ranks_unseen_workloads_as_the_gpu_does():
    before, after, constants = calibration_of(samples := samples_of(SLOW_SPLIT))
    assert before > 0.05 and after < 0.02 and regret(samples, constants) < 0.02


def test_a_folders_constants_change_its_architectures_defaults_and_the_caches_key(tmp_path):
    write_constants(tmp_path, 90, SLOW_SPLIT | {"gemm.of_a_later_release": 1})
    lookup, text = lookup_before_tuning(tmp_path), PRODUCTS[2]
    assert choice_for(text, lookup).config != choice_for(text).config
    assert choice_for(text, lookup, A100).config == choice_for(text, no_logs, A100).config
    func = parse_workload(text).func()
    own, plain = (stored_choices(rules_with(one), func, CHIP) for one in (lookup, no_logs))
    assert own != plain


@pytest.mark.parametrize("target", [H100, A100], ids=["h100", "a100"])
def test_each_workload_has_a_model_to_fit(target):
    for choice in (choice_for(text, target=target) for text in WORKLOADS):
        case = choice.branch.case
        assert case.estimate_us(choice.config, case.gpu) > 0 and len(case.candidates()) > 2


def test_it_writes_beside_its_trials(tmp_path):
    texts = [f"gemv:n=64,k={k}" for k in (256, 512, 1024)]
    result = calibrate_at(FakeGpu(), texts, tmp_path, 2, 20)
    assert read_constants(tmp_path) == {90: result.constants}
    assert str(tmp_path) in choice_for(texts[0], lookup_in(tmp_path)).source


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
    with pytest.raises(ValueError, match="trials must be at least 3"):
        tirsched.calibrate(tmp_path / "logs", trials=2)
    assert not (tmp_path / "logs").exists()
