import json
import logging
import os
import re
import signal
import sys
import time
import types
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import tvm
from support import H100, ROOT, cuda_sources, planned, relax_module, source_of
from tvm import relax
from tvm.s_tir import meta_schedule as ms

import tirsched
from tirsched import schedules, tir_kernels
from tirsched._logs.reader import lookup_in, read_records
from tirsched._plan import cuda_source, plan
from tirsched._targets import present_arch, present_gpu, target_for
from tirsched._toolchain import compile_source
from tirsched._tuning.builder import Builder
from tirsched._tuning.runner import LocalGpu, Runner, this_machine
from tirsched._tuning.tasks import parse_tunable, tasks_of
from tirsched._tuning.worker import TaskFailed, Worker
from tirsched.schedules._space import with_choices
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import realise
from tirsched.schedules.products.gemv.problem import Mma


def test_a_crash_or_a_hang_costs_one_task():
    with closing(Worker()) as worker:
        first = worker.call(5, os.getpid)
        with pytest.raises(TaskFailed, match="ValueError"):
            worker.call(5, int, "x")
        assert worker.call(5, os.getpid) == first
        with pytest.raises(TaskFailed, match="died with status -9"):
            worker.call(5, signal.raise_signal, signal.SIGKILL)
        with pytest.raises(TaskFailed, match=r"no answer in 0\.2 s"):
            worker.call(0.2, time.sleep, 60)
        assert worker.call(5, abs, -3) == 3


def test_the_builder_rejects_a_candidate_that_spills(tmp_path):
    func = tir_kernels.gemv_q4(n=4096, k=4096, m=8)
    starved = Mma(warps=8, tiles=4, unroll=4, prefetch=0, registers=32)
    choice = planned(func).choices[0]
    good = with_choices(func, {encode(choice.branch.case.problem): encode(choice.config)}).mod
    bad = tvm.IRModule({"main": realise(func, [replace(choice, config=starved)])})
    with closing(Worker()) as worker:
        inputs = [ms.builder.BuilderInput(mod, H100) for mod in (bad, good)]
        rejected, built = Builder([worker], tmp_path, 90).build(inputs)
    assert "spills registers" in rejected.error_msg
    assert built.error_msg is None and os.path.getsize(built.artifact_path)


def test_serialised_wgmma_is_reported():
    source = source_of(planned(tir_kernels.gemm(m=128, n=128, k=512)))
    assert compile_source(source, 90).fault is None
    # A call that ptxas cannot see through, between products, forces it to wait for each.
    commit = '"wgmma.commit_group.sync.aligned;" :  :  : "memory");'
    assert commit in source
    assert (
        "serialised" in compile_source(source.replace(commit, commit + ' printf("x");'), 90).fault
    )


def test_a_candidate_fails_loudly_until_it_is_lowered():
    mod = with_choices(tir_kernels.gemv(n=64, k=64), {}).mod
    with pytest.raises(Exception, match=r"tirsched\.schedules\.lower"):
        tvm.compile(mod, H100)
    with H100:
        assert "__global__" in cuda_source(tvm.compile(schedules.lower(H100)(mod), H100))


@tvm.ir.utils.derived_object
class _CountsInsteadOfTiming(ms.runner.PyRunner):
    """Stands in for a GPU: each candidate is slower than the one before."""

    def __init__(self):
        self.runs = 0

    def run(self, runner_inputs):
        self.runs += len(runner_inputs)
        first = self.runs - len(runner_inputs) + 1
        return [ms.runner.LocalRunnerFuture([1e-6 * run]) for run in range(first, self.runs + 1)]


@tvm.ir.utils.derived_object
class _Inspects(ms.builder.PyBuilder):
    def build(self, build_inputs):
        sources = [cuda_source(tvm.compile(item.mod, item.target)) for item in build_inputs]
        assert all("__global__" in source for source in sources)
        return [
            ms.builder.BuilderResult(tvm.support.utils.tempdir().relpath("unused"), None)
            for _ in sources
        ]


@pytest.fixture
def without_a_gpu(monkeypatch):
    # Our space uses none of the stock intrinsics, whose import takes minutes in a full test run.
    intrinsics = types.ModuleType("tvm.s_tir.tensor_intrin")
    monkeypatch.setitem(sys.modules, intrinsics.__name__, intrinsics)
    # MetaSchedule cannot set up its logging beside the nameless handlers that pytest adds.
    logging.getLogger("tvm.s_tir.meta_schedule").propagate = True
    return {
        "space": schedules.space(H100, candidates=4),
        "strategy": "replay-trace",
        "cost_model": "random",
        "builder": _Inspects(),
        "runner": _CountsInsteadOfTiming(),
        "measure_callbacks": [ms.measure_callback.AddToDatabase()],
    }


def test_the_space_plugs_into_tune_relax(tmp_path, without_a_gpu):
    mod = relax_module(
        lambda x, w: relax.op.nn.softmax(relax.op.linear(x, w)),
        ((1, 1024), "float16"),
        ((512, 1024), "float16"),
    )
    with H100:
        fused = relax.get_pipeline("zero")(relax.transform.FuseTransposeMatmul()(mod))
    database = ms.relax_integration.tune_relax(
        fused, {}, H100, str(tmp_path), 4, 2, **without_a_gpu
    )
    assert f"from {tmp_path}" in str(tirsched.report(mod, H100, logs=tmp_path))
    with H100, database:
        replayed = relax.transform.MetaScheduleApplyDatabase()(fused)
    executable = tvm.compile(replayed, H100, relax_pipeline=tirsched.pipeline(H100))
    source = "".join(cuda_sources(executable))
    assert "griddepcontrol" in source and "softmax_kernel" in source


def test_the_space_plugs_into_tune_tir(tmp_path, without_a_gpu):
    func = tir_kernels.gemv(n=512, k=1024)
    database = ms.tune_tir(func, H100, str(tmp_path), 3, **without_a_gpu)
    assert len(database) == 3
    (choice,) = plan(func, H100, lookup_in(tmp_path)).choices
    assert choice.source.endswith("line 1") and choice.config in choice.branch.case.candidates()[:4]
    replayed = schedules.lower(H100)(ms.tir_integration.compile_tir(database, func, H100).mod)
    assert encode(choice.config) in replayed["main"].attrs["tirsched.chosen"][0]


ATTENTION = tir_kernels.attention(batch=1, q_len=256, kv_len=256, heads=2, dim=64)


def test_tune_tir_takes_attention_with_a_fixed_workspace(tmp_path, without_a_gpu):
    fixed = schedules.with_fixed_workspace(ATTENTION)
    assert len(ms.tune_tir(fixed, H100, str(tmp_path), 2, **without_a_gpu)) == 2
    (choice,) = plan(ATTENTION, H100, lookup_in(tmp_path)).choices
    assert choice.source.endswith("line 1")


@pytest.mark.parametrize(
    "func, message",
    [
        (tir_kernels.gemm(m=None, n=512, k=512), "x has the symbolic size m: make it a number"),
        (ATTENTION, "symbolic size workspace_size: tune schedules.with_fixed_workspace"),
    ],
    ids=["rows", "workspace"],
)
def test_tune_tir_names_a_symbolic_size(func, message, tmp_path, without_a_gpu):
    with pytest.raises(ValueError, match=message):
        ms.tune_tir(func, H100, str(tmp_path), 2, **without_a_gpu)


@pytest.mark.slow
def test_the_manuals_builder_finishes_every_trial(tmp_path, monkeypatch, without_a_gpu):
    measuring = {name: without_a_gpu[name] for name in ("runner", "measure_callbacks")}
    monkeypatch.setattr(ms, "tune_tir", partial(ms.tune_tir, **measuring))
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python gpu\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.S)
    exec(code, {"tvm": tvm, "target": H100})
    assert measuring["runner"].runs == 4


@pytest.mark.parametrize(
    "options, message", [({"trials": 0}, "trials must be"), ({"timeout": 0}, "timeout must be")]
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tirsched.tune("gemv:n=8,k=8", tmp_path / "logs", **options)
    assert not (tmp_path / "logs").exists()


@pytest.mark.gpu
def test_tuning_writes_a_stock_database_and_resumes(tmp_path):
    text = "gemv:n=1024,k=2048"
    first = tirsched.tune(text, tmp_path, trials=2)[text]
    assert tirsched.tune(text, tmp_path, trials=3)[text] <= first
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) == 3
    assert json.loads((tmp_path / "manifest.json").read_text())["runs"][0]["gpu"] == present_gpu()
    (choice,) = plan(
        tir_kernels.gemv(n=1024, k=2048), target_for(None), lookup_in(tmp_path)
    ).choices
    assert encode(choice.config) == min(read_records(tmp_path), key=lambda r: r.seconds).config


@pytest.mark.gpu
def test_the_runner_refuses_a_wrong_kernel_and_survives_a_fault(tmp_path):
    func = tir_kernels.gemv(n=512, k=512)
    target = target_for(None)
    source = source_of(planned(func, target))

    def library(name, text):
        cubin = bytearray(compile_source(text, present_arch()).cubin)
        original = tvm.get_global_func("tvm_callback_cuda_compile")
        tvm.register_global_func("tvm_callback_cuda_compile", lambda _: cubin, override=True)
        try:
            planned(func, target).build().export_library(str(tmp_path / name))
        finally:
            tvm.register_global_func("tvm_callback_cuda_compile", original, override=True)
        return ms.runner.RunnerInput(str(tmp_path / name), "cuda", [])

    start = source.index("{", source.rindex("__global__")) + 1
    bodies = {"idle.so": "return;", "fault.so": "__trap();", "right.so": ""}
    inputs = [
        library(name, source[:start] + body + source[start:]) for name, body in bodies.items()
    ]
    (task,) = tasks_of(parse_tunable("gemv:n=512,k=512"), target)
    with closing(LocalGpu(this_machine("the test"))) as station:
        idle, fault, right = (
            f.result() for f in Runner(station, task.specimen.text, 60).run(inputs)
        )
    assert "wrong result" in idle.error_msg and fault.error_msg and right.run_secs[0] > 0
