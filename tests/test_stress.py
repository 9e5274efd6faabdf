"""Every kernel on random shapes, options and configurations. A failure prints what was drawn."""

import os
from dataclasses import replace

import pytest
from draws import Draw
from emulator import emulated
from support import A100, H100, guarded, planned, require_form, source_of, with_few_sms

from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._toolchain import compile_source
from tirsched._workload import parse_workload
from tirsched.schedules.core.log_format import encode
from tirsched.tir_kernels._spec import KERNELS

ROUNDS_ON_CPU, ROUNDS_ON_GPU = int(os.environ.get("STRESS_ROUNDS", "1")), 40
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def drawn(kernel, seed, scale):
    draw = Draw(f"{kernel} {seed}", scale)
    target = A100 if seed % 3 == 1 and not kernel.endswith("fp8") else H100
    workload = parse_workload(draw.workload(kernel, target is H100))
    plan = planned(workload.func(draw.symbolic), target)
    choices = [replace(choice, config=draw.config(choice.branch.case)) for choice in plan.choices]
    print(workload.text, target.attrs["arch"], *(encode(choice.config) for choice in choices))
    return draw, workload, replace(plan, choices=choices)


def assert_right(draw, workload, kernel, device):
    subject = subject_for(workload, device)
    inputs = subject.inputs()
    if workload.kernel.endswith(("attention", "ssd", "delta")):
        draw.shorten(subject.named(inputs))
    checker = Checker(subject, inputs)
    checker.check(guarded(kernel, len(checker.exact)), rerun=device == "cuda")


@each_kernel
@pytest.mark.parametrize("seed", range(ROUNDS_ON_CPU))
def test_builds_and_is_right_in_the_emulator(kernel, seed):
    draw, workload, plan = drawn(kernel, seed, scale=1)
    plan = replace(plan, choices=[with_few_sms(choice) for choice in plan.choices])
    assert compile_source(source_of(plan), plan.choices[0].branch.case.gpu.arch).cubin
    assert_right(draw, workload, emulated(plan.scheduled, plan.target), "cpu")


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("seed", range(ROUNDS_ON_GPU))
def test_is_right_on_the_gpu(kernel, seed):
    draw, workload, plan = drawn(kernel, seed, scale=8)
    require_form(plan.target)
    assert_right(draw, workload, plan.build().mod["main"], "cuda")


@each_kernel
def test_an_edited_configuration_is_declined_or_within_the_limits(kernel):
    for seed in range(4):
        draw, _, plan = drawn(kernel, seed, scale=8)
        for case in (choice.branch.case for choice in plan.choices):
            for _ in range(100):
                config = case.decode(draw.edited(draw.choice(case.candidates())))
                if config is not None:
                    shared = int(case.explain(config)["shared memory"].split()[0])
                    assert 32 <= getattr(config, "threads", 32) <= 1024
                    assert shared <= case.gpu.shared_per_cta
