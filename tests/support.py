"""What many tests do: schedule, build, and hold a result to its reference."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import tvm
from tvm.support import nvcc

from tirsched._measure.subject import Checker
from tirsched._measure.subjects import subject_for
from tirsched._plan import Plan, cuda_source, plan
from tirsched._targets import present_arch, target_for
from tirsched._toolchain import compile_source
from tirsched._workload import parse_workload
from tirsched.schedules._rule import Choice, no_logs

ROOT = Path(__file__).parents[1]
H100, A100 = target_for("h100"), target_for("a100")
both_targets = pytest.mark.parametrize("target", [H100, A100], ids=["h100", "a100"])


def planned(func, target=H100, config=None):
    """The rules' plan for `func`, with `config` wherever it is legal."""
    chosen = plan(func, target, no_logs)
    if config is None:
        return chosen
    assert any(choice.branch.case.fits(config) for choice in chosen.choices)
    choices = [
        Choice(choice.branch, config, "test") if choice.branch.case.fits(config) else choice
        for choice in chosen.choices
    ]
    return Plan(func, target, choices)


def source_of(chosen):
    with chosen.target:
        return cuda_source(chosen.build())


def assert_builds(chosen):
    compiled = compile_source(source_of(chosen), chosen.choices[0].branch.case.gpu.arch)
    assert compiled.cubin and compiled.fault is None


def nvcc_ptx(chosen):
    with chosen.target:
        return nvcc.compile_cuda(source_of(chosen), "ptx", compiler="nvcc").decode()


def gpu_kernel(func, target=H100, config=None):
    if target is H100 and present_arch() != 90:
        pytest.skip("the Hopper form needs an sm_90 GPU")
    return planned(func, target, config).build().mod["main"]


def guarded(call, outputs=1):
    """`call` with each output set inside a larger tensor, whose margins must stay as they were."""

    def run(*tensors):
        margin, results = 256, tensors[-outputs:]
        rooms = [t.new_full((t.numel() + 2 * margin,), 7) for t in results]
        views = [room[margin:-margin].view_as(t).copy_(t) for room, t in zip(rooms, results, strict=True)]
        call(*tensors[:-outputs], *views)
        for room, view, result in zip(rooms, views, results, strict=True):
            assert (room[:margin] == 7).all() and (room[-margin:] == 7).all()
            result.copy_(view)

    return run


def check_on_gpu(text, target=H100, config=None, symbolic=False):
    workload = parse_workload(text)
    checker = Checker(subject_for(workload))
    kernel = gpu_kernel(workload.func(symbolic), target, config)
    checker.check(guarded(kernel, len(checker.exact)))


def check_on_cpu(text, symbolic=False):
    workload = parse_workload(text)
    Checker(subject_for(workload, "cpu")).check(cpu_kernel(workload.func(symbolic)))


def cpu_kernel(func):
    return tvm.compile(func, "llvm").mod["main"]


def random_arguments(func, sizes=None, device="cuda"):
    """Tensors for all of `func`'s parameters; the last is filled with NaN."""
    generator, tensors = torch.Generator(device).manual_seed(0), []
    for buffer in func.params:
        shape = [int(e) if isinstance(e, tvm.tirx.IntImm) else sizes[e.name] for e in buffer.shape]
        dtype = getattr(torch, str(buffer.dtype))
        if dtype.is_floating_point:
            tensors.append((torch.randn(shape, generator=generator, device=device) / 4).to(dtype))
        else:
            bits = torch.randint(-(2**31), 2**31, shape, generator=generator, device=device)
            tensors.append(bits.int().view(dtype))
    tensors[-1].fill_(torch.nan)
    return tensors


def run_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [*options.pop("under", []), sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as elsewhere:
        result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=elsewhere)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout
