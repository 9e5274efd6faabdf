"""What many tests do: schedule, build, and hold a result to its reference."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import tvm
from emulator import emulated
from tvm import relax
from tvm.support import nvcc

import tirsched
from tirsched._graph.fusion import fuse
from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._plan import Plan, cuda_source, plan
from tirsched._targets import present_arch, target_for
from tirsched._toolchain import compile_source
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.targets import arch_number

ROOT = Path(__file__).parents[1]
H100, A100 = target_for("h100"), target_for("a100")
both_targets = pytest.mark.parametrize("target", [H100, A100], ids=["h100", "a100"])
slow_for_a100 = pytest.mark.parametrize(
    "target", [H100, pytest.param(A100, marks=pytest.mark.slow)], ids=["h100", "a100"]
)
both_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def planned(func, target=H100, config=None, few_sms=False):
    """The rules' plan for `func`, with `config` wherever it is legal.

    `few_sms` then shrinks the GPU, so that a small problem still gives each CTA several tiles.
    """
    choices = plan(func, target, no_logs).choices
    legal = [
        type(config) in c.branch.case.config_types and c.branch.case.fits(config) for c in choices
    ]
    assert config is None or any(legal)
    choices = [
        replace(c, config=config) if fits else c for c, fits in zip(choices, legal, strict=True)
    ]
    return Plan(func, target, [with_few_sms(c) for c in choices] if few_sms else choices)


def with_few_sms(choice):
    case = choice.branch.case
    gpu = replace(case.gpu, sms=max(2, getattr(choice.config, "cluster", 1) * 11 // 10 + 1))
    return replace(choice, branch=choice.branch._replace(case=replace(case, gpu=gpu)))


def source_of(chosen):
    with chosen.target:
        return cuda_source(chosen.build())


def assert_builds(chosen):
    compiled = compile_source(source_of(chosen), chosen.choices[0].branch.case.gpu.arch)
    assert compiled.cubin and compiled.fault is None


def nvcc_ptx(chosen):
    if shutil.which("nvcc") is None:
        pytest.skip("nvcc is not on PATH; the other tests build with NVRTC")
    with chosen.target:
        return nvcc.compile_cuda(source_of(chosen), "ptx", compiler="nvcc").decode()


def kernel_on(device, func, target=H100, config=None):
    """The scheduled `func` on "cuda", or emulated on "cpu"."""
    if device == "cpu":
        return emulated(planned(func, target, config, few_sms=True).scheduled, target)
    require_form(target)
    return planned(func, target, config).build().mod["main"]


def require_form(target):
    if target is H100 and present_arch() != 90:
        pytest.skip("the Hopper form needs an sm_90 GPU")


def gpu_kernel(func, target=H100, config=None):
    return kernel_on("cuda", func, target, config)


def guarded(call, outputs=1):
    """`call` with each output set inside a larger tensor, whose margins must stay as they were."""

    def run(*tensors):
        margin, results = 256, tensors[-outputs:]
        rooms = [t.new_full((t.numel() + 2 * margin,), 7) for t in results]
        views = [
            room[margin:-margin].view_as(t).copy_(t) for room, t in zip(rooms, results, strict=True)
        ]
        call(*tensors[:-outputs], *views)
        for room, view, result in zip(rooms, views, results, strict=True):
            assert (room[:margin] == 7).all() and (room[-margin:] == 7).all()
            result.copy_(view)

    return run


def check(device, text, target=H100, config=None, symbolic=False):
    workload = parse_workload(text)
    checker = Checker(subject_for(workload, device))
    kernel = kernel_on(device, workload.func(symbolic), target, config)
    checker.check(guarded(kernel, len(checker.exact)), rerun=device == "cuda")


class Trial:
    """A workload's inputs by name, to be edited before they are checked.

    Without a target, the plain kernel runs.
    """

    def __init__(self, text, device, target=H100, config=None, **arguments):
        workload = parse_workload(text)
        self.workload = replace(workload, arguments=workload.arguments | arguments)
        self.device, self.target, self.config = device, target, config
        self.subject = subject_for(self.workload, device)
        self.tensors = self.subject.named(self.subject.inputs())

    def __getitem__(self, name):
        return self.tensors[name]

    def set(self, name, values):
        self[name].copy_(torch.as_tensor(values))

    def kernel(self, symbolic=False):
        func = self.workload.func(symbolic)
        if self.target is None:
            return cpu_kernel(func)
        return kernel_on(self.device, func, self.target, self.config)

    def run(self, symbolic=False):
        """The outputs, once they have been held to the reference."""
        checker = Checker(self.subject, list(self.tensors.values()))
        kernel, outputs = guarded(self.kernel(symbolic), len(checker.exact)), []

        def call(*tensors):
            kernel(*tensors)
            outputs[:] = tensors[len(self.tensors) :]

        checker.check(call, rerun=self.device == "cuda")
        return outputs


def check_on_gpu(text, target=H100, config=None, symbolic=False):
    check("cuda", text, target, config, symbolic)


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
            tensors.append(bits.int().view(dtype) if dtype.itemsize == 4 else bits.to(dtype))
    tensors[-1].fill_(torch.nan)
    return tensors


def relax_module(body, *types):
    """`main` takes a tensor for each `(shape, dtype)`."""
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"in{i}", relax.TensorType(*kind)) for i, kind in enumerate(types)]
    with builder.function("main", inputs):
        with builder.dataflow():
            out = builder.emit_output(body(*inputs))
        builder.emit_func_output(out)
    return builder.get()


def relax_main(mod, device, name="main"):
    """A function through the pipeline, on PyTorch tensors."""
    target = (
        tvm.target.Target.from_device("cuda") if device == "cuda" else tvm.target.Target("llvm")
    )
    executable = tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target))
    model = relax.VirtualMachine(executable, tvm.device(device))

    def call(*tensors):
        out = model[name](*(tvm.runtime.from_dlpack(t.detach().clone()) for t in tensors))
        return torch.from_dlpack(out) if hasattr(out, "shape") else [*map(torch.from_dlpack, out)]

    return call


def fused_main(mod, device, name="main"):
    """`relax_main`, but the CPU too runs the functions that a GPU's pipeline fuses."""
    with mock.patch("tirsched._pipeline.fuse", lambda **_: fuse(for_our_rules=True)):
        return relax_main(mod, device, name)


def launches(mod):
    """For each call in the report: how many kernels it starts, and whose they are."""
    calls = re.findall(
        r"^ +(\d+)(?:-(\d+))?  \S+ +(?:tirsched )?(\w+)", tirsched.report(mod, H100), re.M
    )
    return [(int(last or first) - int(first) + 1, family) for first, last, family in calls]


def builds_for_a_gpu(mod, target=H100):
    """Whether the pipeline makes CUDA kernels of `mod`. They must compile."""
    executable = tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target))
    arch = arch_number(str(target.attrs["arch"]))
    return bool([compile_source(source, arch) for source in cuda_sources(executable)])


def cuda_sources(executable):
    libraries = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    return [library.inspect_source("cuda") for library in libraries]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def imported(function, *tensors, **options):
    return tirsched.from_torch(torch.export.export(Function(function), tensors, **options))


def _environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


@contextmanager
def started(*arguments):
    """A Python process in a group of its own, as a shell would start it."""
    command = [sys.executable, *map(str, arguments)]
    # A test run in the background ignores Ctrl-C, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"env": _environment(), "start_new_session": True, "preexec_fn": heed}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def run_python(*arguments, **options):
    environment = _environment()
    command = [*options.pop("under", []), sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as elsewhere:
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, cwd=elsewhere
        )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def one_in(count, values):
    """CI has time for so few of `values`; the others are `slow`."""
    return [
        pytest.param(value, marks=[pytest.mark.slow] * (at % count > 0))
        for at, value in enumerate(values)
    ]
