"""Logs of every format so far open whole, and still apply."""

import importlib
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import tvm
from support import A100, H100, planned
from tvm.s_tir import meta_schedule as ms

from tirsched import schedules
from tirsched._logs.reader import lookup_in
from tirsched._plan import plan
from tirsched._workload import parse_workload
from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.choice import pinned, stored_choice
from tirsched.schedules.core.log_format import encode, fields_of
from tirsched.schedules.core.log_migration import read_choices

HERE = Path(__file__).parent


def test_a_folder_of_format_1_applies_through_our_lookup_and_through_its_traces(tmp_path):
    shutil.copytree(HERE / "logs_format_1", tmp_path, dirs_exist_ok=True)
    kinds = set()
    for record in ms.database.JSONDatabase(work_dir=str(tmp_path)).get_all_tuning_records():
        choice = plan(record.workload.mod["main"], record.target, lookup_in(tmp_path)).choices[0]
        assert choice.source.startswith(str(tmp_path))
        kinds.add((choice.branch.case.problem.kind, choice.config.kind))
        sch = tvm.s_tir.Schedule(record.workload.mod)
        record.trace.apply_to_schedule(sch, remove_postproc=False)
        (replayed,) = schedules.lower(record.target)(sch.mod)["main"].attrs["tirsched.chosen"]
        assert replayed.endswith(f"{encode(choice.config)} trace")
    assert len(kinds) == 5


def migrated(text, target, problem, config):
    case = planned(parse_workload(text).func(), target).choices[0].branch.case
    stored = json.dumps({json.dumps(problem): json.dumps(config)})
    choice = stored_choice(Branch(None, case), pinned(read_choices(stored)))
    return case, choice and choice.config


GEMM = {"kind": "gemm", "m": 64, "n": 512, "k": 256, "dtype": "float16"}
FP8 = GEMM | {"dtype": "float8_e4m3fn"}
WGMMA = {"kind": "wgmma", "rows": 64, "columns": 32, "warpgroups": 1, "stages": 4, "depth": 128}
MMA = {"kind": "mma", "rows": 32, "columns": 128, "depth": 64, "stages": 3}
MMA |= {"warp_rows": 1, "warp_columns": 4}
Q4 = GEMM | {"q4_group": 32, "tma": False}


@pytest.mark.parametrize(
    "text, problem",
    [
        ("gemv_q4:m=64,n=512,k=256", Q4),
        ("gemm_int4:m=64,n=512,k=256", GEMM | {"int4_group": 128}),
        ("gemm_fp8:m=64,n=512,k=256", FP8 | {"block_scales": True}),
        ("gemm_fp8:m=64,n=512,k=128", FP8 | {"block_scales": True, "k": 128}),
        ("gemm_fp8:m=64,n=512,k=256,scales=row", FP8),
        (
            "grouped_gemm_fp8:groups=2,m=64,n=512,k=128",
            FP8 | {"block_scales": True, "k": 128, "grouped": True, "batch": 2},
        ),
    ],
)
def test_each_format_of_weights_keeps_its_record(text, problem):
    _, config = migrated(text, H100, problem, WGMMA)
    assert {"kind": config.kind, **vars(config)}.items() >= WGMMA.items()


def test_a_renamed_field_keeps_its_value():
    scan = {"kind": "scan", "kernel": "ssd", "batch": 1, "seq": 256, "heads": 2, "groups": 1}
    scan |= {"dim": 64, "state": 128, "dtype": "float16"}
    old = {"kind": "fused", "own_loaders": 1, "stages": 4, "tokens": 64}
    assert migrated("ssd:batch=1,seq=256,heads=2,dim=64", H100, scan, old)[1].tma == 1


@pytest.mark.parametrize("target", [H100, A100], ids=["h100", "a100"])
@pytest.mark.parametrize("changes", [{}, {"rows": 16, "columns": 64, "depth": 32, "stages": 9}])
def test_a_record_of_the_form_that_is_gone_gets_a_legal_one(changes, target):
    case, config = migrated("gemv_q4:m=64,n=512,k=256", target, Q4, MMA | changes)
    assert case.fits(config)
    if not changes:  # the same tile, with the weights along its rows
        assert (config.rows, config.columns, config.warp_rows) == (128, 32, 4)


def test_a_record_of_a_newer_format_is_named():
    with pytest.raises(ValueError, match="has format 3, and this release reads up to 2"):
        read_choices('{"format":3,"choices":{}}')


def logged_types():
    for module in pkgutil.walk_packages(schedules.__path__, "tirsched.schedules."):
        for value in vars(importlib.import_module(module.name)).values():
            if getattr(value, "__module__", "") == module.name and isinstance(
                getattr(value, "kind", None), str
            ):
                yield value


def words_of(record_type):
    """`name` for a field that is always written, and `name=default` for the others."""
    return {
        name if "MISSING" in repr(field.default) else f"{name}={field.default}"
        for name, field in fields_of(record_type).items()
    }


def test_the_names_and_defaults_of_format_2_stand():
    """A type may gain a field with a default, which no stored record has."""
    present = [(one.kind, words_of(one)) for one in logged_types()]
    for line in (HERE / "log_format_2.txt").read_text().splitlines():
        kind, *words = line.split()
        gained = [now - {*words} for name, now in present if name == kind and now >= {*words}]
        assert any(all("=" in word for word in new) for new in gained), line
