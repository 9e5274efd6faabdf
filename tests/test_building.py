"""The pipeline builds our functions apart, and keeps them on disk."""

import time

import pytest
import torch
import tvm
from support import H100, cuda_sources, relax_module
from tvm import relax

import tirsched
from tirsched import tir_kernels
from tirsched._build import progress
from tirsched._plan import plan
from tirsched._targets import present_gpu, target_for
from tirsched.schedules.core import rule
from tirsched.schedules.core.choice import no_logs

TARGET = target_for(None) if present_gpu() else H100


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRSCHED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def scheduled(monkeypatch):
    """The functions that a rule has scheduled so far."""
    funcs, realise = [], rule.realise
    monkeypatch.setattr(rule, "realise", lambda f, choices: funcs.append(f) or realise(f, choices))
    return funcs


def model(inner=96, rows=40):
    def body(x, up, down):
        return relax.op.cumsum(relax.op.linear(relax.op.nn.silu(relax.op.linear(x, up)), down), 0)

    return relax_module(body, *((s, "float16") for s in ((rows, 64), (inner, 64), (72, inner))))


def build(mod, **options):
    return tvm.compile(mod, TARGET, relax_pipeline=tirsched.pipeline(TARGET), **options)


def test_a_second_build_schedules_nothing_and_gives_the_same_kernels(scheduled):
    first, count = sorted(cuda_sources(build(model()))), len(scheduled)
    assert sorted(cuda_sources(build(model()))) == first and len(scheduled) == count >= 2
    assert sorted(cuda_sources(build(model(104)))) != first and len(scheduled) > count


def test_a_damaged_file_is_built_again(folder):
    first = sorted(cuda_sources(build(model())))
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="is damaged, and is built again"):
        assert sorted(cuda_sources(build(model()))) == first


@pytest.mark.gpu
@pytest.mark.parametrize("exec_mode", ["bytecode", "compiled"])
def test_a_cached_build_runs_and_exports(exec_mode, tmp_path):
    mod, generator = model(rows=tvm.tirx.Var("m", "int64")), torch.manual_seed(0)
    for _ in range(2):
        built = relax.build(
            mod, TARGET, relax_pipeline=tirsched.pipeline(TARGET), exec_mode=exec_mode
        )
    built.export_library(str(tmp_path / "model.so"))
    for library in (built, tvm.runtime.load_module(str(tmp_path / "model.so"))):
        call = relax.VirtualMachine(library, tvm.cuda())["main"]
        for rows in (1, 5, 100, 3000):
            shapes = (rows, 64), (96, 64), (72, 96)
            x, up, down = tensors = [torch.randn(s, generator=generator).half() / 8 for s in shapes]
            got = torch.from_dlpack(call(*(tvm.runtime.from_dlpack(t.cuda()) for t in tensors)))
            exact = (torch.nn.functional.silu(x.double() @ up.double().T) @ down.double().T).cumsum(
                0
            )
            assert (got.cpu() - exact).norm() < 2 * torch.finfo(torch.half).eps * exact.norm()


@pytest.mark.parametrize("quiet_seconds, shown", [(0.01, True), (60, False)])
def test_only_a_long_build_shows_progress(quiet_seconds, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    with progress.building(2) as bar:
        time.sleep(0.2)
        bar.update()
    assert ("building 1/2" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("rows, bound", [(1, 1), (7, 8), (9000, 4096), (0, 4096)])
def test_an_operator_builds_only_the_kernel_for_its_rows(rows, bound):
    whole = plan(tir_kernels.gemm(m=None, n=1024, k=1024), H100, no_logs)
    part = whole.only(*whole.kernel_for([(rows, 1024), (1024, 1024)]))
    assert len(whole.choices) > 3
    assert [choice.branch.case.problem.m for choice in part.choices] == [bound]
