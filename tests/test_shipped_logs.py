import shutil
import sys

import pytest
from fake_gpu import FakeGpu
from support import ROOT, assert_builds, one_in
from tvm.s_tir import meta_schedule as ms

from tirsched._logs.constants import read_constants
from tirsched._logs.folder import read_manifest
from tirsched._logs.reader import lookup_in, read_records, untuned
from tirsched._plan import plan
from tirsched._report import kernels_of
from tirsched._results import read_rows
from tirsched._targets import NAMED, target_for
from tirsched._workload import parse_workload
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.calibration import Fit
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose

sys.path.append(str(ROOT / "benchmarks"))
import models
from ship_logs import KEPT, rows_for, ship

SHIPPED = ROOT / "tuning_logs"
SHARES = 6  # of the workloads; CI has time for one


def stock_records(folder):
    return ms.database.JSONDatabase(work_dir=str(folder)).get_all_tuning_records()


@pytest.mark.parametrize("name, arch", [("h100", "sm_90"), ("a100", "sm_80")])
def test_they_load_in_stock_tvm(name, arch):
    for run in read_manifest(SHIPPED / name)["runs"]:
        assert run["arch"] == arch
        assert name.upper() in run["gpu"] or "ranked on" in run["note"]
    assert len(stock_records(SHIPPED / name)) == len(read_records(SHIPPED / name)) > 100


@pytest.mark.parametrize("name", one_in(2, NAMED))
def test_each_record_is_legal_for_a_row_or_a_model(name, monkeypatch):
    for config in models.CONFIGS.values():
        monkeypatch.setattr(config, "num_hidden_layers", 1)
    target, funcs = target_for(name), [parse_workload(text).func() for text in rows_for(name)]
    funcs += [f for one in models.NAMES for f in kernels_of(models.module_of(one), target).values()]
    rules = rules_with(lookup_in(None))
    cases = [choice.branch.case for func in funcs for choice in choose(rules, func, target)]
    # A tree's attention has the plain one's key, and takes the nearest tile that fits it.
    own = [(encode(case.problem), case) for case in cases]
    parts = {encode(problem) for case in cases for problem in case.similar_problems()}
    for record in read_records(SHIPPED / name):
        users = [case for key, case in own if key == record.problem]
        assert any(case.decode(record.config) for case in users) or (
            not users and record.problem in parts
        ), record


@pytest.mark.filterwarnings("error:.*skipped")
@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("share", one_in(SHARES, range(SHARES)))
def test_they_cover_the_measured_rows_and_build_cleanly(name, share):
    measured = read_rows(ROOT / "benchmarks" / "h100.json")
    for at, text in enumerate(text for text in rows_for(name) if text in measured):
        chosen = plan(parse_workload(text).func(), target_for(name), lookup_in(None))
        assert chosen.choices[0].source.startswith(f"shipped {name}"), text
        if at % SHARES == share:
            assert_builds(chosen)


def test_their_calibration_names_real_constants_and_ranks_hopper_kernels_alone():
    (constants,) = read_constants(SHIPPED / "h100").values()
    func = parse_workload("attention:batch=3,q_len=1,kv_len=900,heads=8,dim=64").func()
    for lookup in (lookup_in(None), untuned()):
        h100, a100 = (
            plan(func, target_for(name), lookup).choices[0].branch.case.gpu.fit.numbers()
            for name in NAMED
        )
        assert constants and constants.items() <= h100.items() and a100 == Fit().numbers()


def test_they_are_small():
    assert sum(path.stat().st_size for path in SHIPPED.glob("*/*.json")) < 0.6e6


@pytest.mark.slow
def test_shipping_replaces_another_gpus_records_and_adds_to_its_own(tmp_path):
    folder = shutil.copytree(SHIPPED / "a100", tmp_path / "shipped")
    for n, trials, records in ((64, KEPT + 1, KEPT), (32, 1, KEPT + 1)):
        best = FakeGpu().tune(tmp_path / str(n), trials, f"gemv:n={n},k=64@a100")
        ship(tmp_path / str(n), folder)
        assert len(stock_records(folder)) == records
        assert min(best.values()) in [r.seconds * 1e6 for r in read_records(folder)]
    assert [run["gpu"] for run in read_manifest(folder)["runs"]] == ["Fake H100"]
