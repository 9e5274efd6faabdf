import json
import shutil
import sys

import pytest
import tvm
import tvm_ffi
from fake_gpu import FakeGpu
from support import ROOT
from tvm.s_tir import meta_schedule as ms

from tirsched import schedules
from tirsched._logs.folder import read_manifest
from tirsched._logs.reader import lookup_in, read_records
from tirsched._plan import cuda_source, plan
from tirsched._targets import NAMED, target_for
from tirsched._workload import parse_workload

sys.path.append(str(ROOT / "benchmarks"))
from ship_logs import KEPT, ship

SHIPPED = ROOT / "tuning_logs"
SHARES = 6  # of the workloads; CI has time for one


def stock_records(folder):
    return ms.database.JSONDatabase(work_dir=str(folder)).get_all_tuning_records()


@pytest.mark.filterwarnings("error:.*skipped")
@pytest.mark.parametrize("name, arch", [("h100", "sm_90"), ("a100", "sm_80")])
@pytest.mark.parametrize(
    "share", [0, *(pytest.param(share, marks=pytest.mark.slow) for share in range(1, SHARES))]
)
def test_they_load_in_tvm_and_their_best_records_build(name, arch, share):
    for run in read_manifest(SHIPPED / name)["runs"]:
        assert run["arch"] == arch
        assert name.upper() in run["gpu"] or "ranked on" in run["note"]
    records = sorted(stock_records(SHIPPED / name), key=lambda record: -float(record.run_secs[0]))
    best = {tvm_ffi.structural_hash(record.workload.mod): record for record in records}
    assert len(best) >= 10
    for record in list(best.values())[share::SHARES]:
        func, target = record.workload.mod["main"], record.target
        sources = [choice.source for choice in plan(func, target, lookup_in(None)).choices]
        assert any(source.startswith(f"shipped {name}") for source in sources)
        sch = tvm.s_tir.Schedule(record.workload.mod)
        record.trace.apply_to_schedule(sch, remove_postproc=False)
        choices = json.loads(str(record.trace.insts[1].inputs[1]))
        replayed = schedules.lower(target)(sch.mod)["main"]
        assert all(
            f"{p} {c} trace" in replayed.attrs["tirsched.chosen"] for p, c in choices.items()
        )
        with target:  # a model's functions are private
            built = tvm.compile(replayed.with_attr("global_symbol", "main"), target)
        assert "__global__" in cuda_source(built)


@pytest.mark.parametrize("name", NAMED)
def test_they_cover_the_benchmarks_rows(name):
    for text in (ROOT / "benchmarks" / "workloads.txt").read_text().split():
        if name == "h100" or not ("fp8" in text or "float8" in text):
            func = parse_workload(text).func()
            (choice,) = plan(func, target_for(name), lookup_in(None)).choices
            assert choice.source.startswith(f"shipped {name}"), text


def test_they_are_small():
    files = {path.resolve() for path in SHIPPED.glob("*/*.json")}
    assert sum(path.stat().st_size for path in files) < 2.5e6


@pytest.mark.slow
def test_shipping_replaces_another_gpus_records_and_adds_to_its_own(tmp_path):
    root = shutil.copytree(SHIPPED, tmp_path / "shipped", symlinks=True)
    for n, trials, records in ((64, KEPT + 1, KEPT), (32, 1, KEPT + 1)):
        best = FakeGpu().tune(tmp_path / str(n), trials, f"gemv:n={n},k=64@a100")
        ship(tmp_path / str(n), root, "a100")
        assert len(stock_records(root / "a100")) == records
        assert min(best.values()) in [r.seconds * 1e6 for r in read_records(root / "a100")]
    assert [run["gpu"] for run in read_manifest(root / "a100")["runs"]] == ["Fake H100"]
    for ours, before in zip(*(stock_records(f / "h100") for f in (root, SHIPPED)), strict=True):
        assert ours.run_secs == before.run_secs
        assert tvm_ffi.structural_equal(ours.workload.mod, before.workload.mod)
