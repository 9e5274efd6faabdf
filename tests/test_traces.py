"""Traces that replay, print as Python, and give MetaSchedule real decisions."""

import re

import pytest
import torch
import tvm
import tvm_ffi
from support import H100, both_devices, relax_module, run_python
from test_contraction import CASES, assert_exact, einsum, function, kernel_of
from test_tuning import without_a_gpu  # noqa: F401
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from tirsched import schedules, tir_kernels
from tirsched._cli import main
from tirsched._logs.reader import read_records

CONV = CASES["conv2d nhwc"]


def first_schedule(func):
    return next(filter(None, (rule.apply(func, H100, False) for rule in schedules.rules())))


@pytest.mark.parametrize("name", ["conv2d nhwc", "groups"])
def test_the_rules_trace_replays_on_the_prepared_function(name):
    func = function(CASES[name])
    sch, prepared = first_schedule(func), schedules.prepare(func, H100)
    assert prepared.same_as(func) == (name != "groups")
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(
        sch.trace.as_json(), again := tvm.s_tir.Schedule(prepared)
    )
    tvm.ir.assert_structural_equal(again.mod, sch.mod)


def test_the_rfactor_gemv_keeps_its_trace():
    sch = first_schedule(tir_kernels.gemv(n=512, k=1000, layout="kn"))
    kinds = {instruction.kind.name for instruction in sch.trace.insts}
    assert {"RFactor", "SampleCategorical"} <= kinds and "tirsched.chosen" in sch.mod["main"].attrs


@both_devices
@pytest.mark.parametrize("workload", ["gemv:n=512,k=8192", "gemm:m=256,n=128,k=256"])
def test_a_printed_trace_runs_with_other_decisions(workload, device, capsys):
    assert main(["show", workload, "--stage", "trace"]) == 0
    printed = capsys.readouterr().out
    edited = re.sub(r"(probs=\[[^]]*,[^]]*\], decision=)0", r"\g<1>1", printed)
    modules = []
    for script in (printed, edited):
        exec(script, names := {})
        modules.append(names["sch"].mod)
        x, w, out = (
            torch.randint(-2, 3, [*map(int, p.shape)]).to(getattr(torch, str(p.dtype)))
            for p in names["func"].params
        )
        kernel_of(modules[-1], H100, device)(x.to(device), w.to(device), out := out.to(device))
        assert torch.equal(out.cpu(), (x.double() @ w.double().mT).to(out.dtype))
    assert not tvm_ffi.structural_equal(*modules)


def test_a_modules_trace_runs_in_another_process(tmp_path, capsys):
    types = ((1, 16, 8, 8), "float16"), ((16, 16, 3, 3), "float16")
    (path := tmp_path / "model.json").write_text(
        tvm.ir.save_json(relax_module(relax.op.nn.conv2d, *types))
    )
    assert main(["show", str(path), "--stage", "trace"]) == 0
    (script := tmp_path / "trace.py").write_text(capsys.readouterr().out + "print(sch.mod)")
    assert "wgmma" in run_python(script)


@pytest.mark.filterwarnings("error:.*damaged")
def test_evolutionary_search_stores_real_decisions(tmp_path, without_a_gpu):  # noqa: F811
    case = einsum("ixy,jxy->ij", {"i": 128, "j": 128, "x": 4, "y": 64})
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=8, init_min_unmeasured=2, genetic_num_iters=1
    )
    options = without_a_gpu | {"strategy": strategy, "space": schedules.space(H100, candidates=1)}
    database = ms.tir_integration.tune_tir(
        function(case), H100, str(tmp_path), 3, num_trials_per_iter=2, **options
    )
    assert len({str(record.trace.as_json()[1]) for record in database.get_all_tuning_records()}) > 1
    assert_exact(
        ms.tir_integration.compile_tir(database, function(case), H100).mod,
        case,
        "float16",
        H100,
        "cpu",
    )
    assert read_records(tmp_path) == []
    program = f"""
import pathlib, tirsched.schedules, tvm.s_tir.meta_schedule as ms
records = pathlib.Path({str(tmp_path)!r}, "database_tuning_record.json")
tirsched.schedules.intrinsics.register(records.read_text())
print(len(ms.database.JSONDatabase(work_dir={str(tmp_path)!r})))
"""
    assert int(run_python("-c", program)) == len(database)
