import json

import pytest
import tvm
from support import A100, H100, planned
from tvm.s_tir import meta_schedule as ms
from user_functions import bias_silu_residual

from tirsched import tir_kernels
from tirsched._logs.folder import MANIFEST, RECORDS, WORKLOADS
from tirsched._logs.reader import lookup_in, read_records
from tirsched._logs.writer import writing
from tirsched._plan import plan
from tirsched.schedules._space import with_choices
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.products.gemv.problem import Lanes

FUNC = tir_kernels.gemv(n=96, k=512, dtype="bfloat16")
SLOW, FAST, FAILED = (Lanes(rows, 32, 1, 1, 0) for rows in (2, 4, 8))


def add(folder, config, seconds, target=H100):
    problem = encode(planned(FUNC).choices[0].branch.case.problem)
    trace = with_choices(FUNC, {problem: encode(config)}).trace
    workload = ms.database.Workload(tvm.IRModule({"main": FUNC}))
    with writing(folder) as log:
        log.note_run({"gpu": "none"})
        log.add(ms.database.TuningRecord(trace, workload, [seconds], target, []))


@pytest.fixture
def logs(tmp_path):
    for config, seconds in ((SLOW, 2e-6), (FAST, 1e-6), (FAILED, 1e10)):
        add(tmp_path, config, seconds)
    return tmp_path


def chosen(folder, func=FUNC, target=H100):
    return plan(func, target, lookup_in(folder)).choices[0]


def test_the_fastest_record_wins_and_says_where_it_is(logs):
    assert (chosen(logs).config, chosen(logs).source) == (FAST, f"{logs / RECORDS}, line 2")
    assert len(ms.database.JSONDatabase(work_dir=str(logs))) == 3


@pytest.mark.parametrize("m", [1, None])
def test_a_record_serves_a_fused_or_symbolic_function(logs, m):
    assert chosen(logs, bias_silu_residual(m, 96, 512)[0]).config == FAST


@pytest.mark.parametrize("target", [A100, tvm.target.Target({"kind": "cuda", "arch": "sm_89"})])
def test_a_record_is_only_for_its_own_architecture(logs, target):
    with pytest.warns(UserWarning, match="line 2: skipped, as it is for sm_90"):
        assert chosen(logs, target=target).source == "default"


@pytest.mark.parametrize(
    "save",
    [
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b"\n" + b.replace(b"\n", b"\n \n"),
        lambda b: b"\xef\xbb\xbf" + b.strip(),
    ],
)
def test_line_ends_and_blank_lines_change_nothing(logs, save):
    for path in logs.iterdir():
        path.write_bytes(save(path.read_bytes()))
    assert len(read_records(logs)) == 3 and chosen(logs).config == FAST


def test_a_cut_line_is_named_and_the_rest_is_used(logs):
    cut = (logs / RECORDS).read_bytes()[:-40]
    (logs / RECORDS).write_bytes(cut)
    add(logs, FAILED, 5e-7)
    with pytest.warns(UserWarning, match=f"{RECORDS}:3: skipped a damaged record"):
        assert chosen(logs).config == FAILED
    assert (logs / RECORDS).read_bytes().startswith(cut)


@pytest.mark.parametrize("name", [RECORDS, WORKLOADS])
@pytest.mark.parametrize("line", [b"\xff\x00\xfe", b"{}", b"7", b"[" * 10**5], ids=len)
def test_a_garbled_line_is_named_and_left_as_it_was(logs, name, line):
    garbled = b"\n".join([line, *(logs / name).read_bytes().split(b"\n")[1:]])
    (logs / name).write_bytes(garbled)
    with pytest.warns(UserWarning, match=f"{name}:1: .*damaged"):
        assert chosen(logs).config == FAST
    assert (logs / name).read_bytes() == garbled


def test_a_garbled_annotation_is_named_though_the_line_is_json(logs):
    (logs / RECORDS).write_text((logs / RECORDS).read_text().replace(".choices", ".chioces", 1))
    with pytest.warns(UserWarning, match=f"{RECORDS}:1: .*no tirsched.choices"):
        assert chosen(logs).config == FAST


def test_loading_a_log_runs_no_code_from_it(logs):
    """Neither text that reads as Python, nor the workloads and traces that TVM would rebuild."""
    code = f"__import__('pathlib').Path({str(logs / 'ran')!r}).touch()"
    add(logs, Lanes(code, 32, 1, 1, 0), 1e-7)
    (logs / WORKLOADS).write_text(json.dumps(["0", code]))
    records = (logs / RECORDS).read_text()
    (logs / RECORDS).write_text(records.replace('"GetSBlock"', json.dumps(code)))
    with pytest.warns(UserWarning, match="line 4: skipped"):
        assert chosen(logs).config == FAST
    assert "GetSBlock" in records and not (logs / "ran").exists()


def test_an_illegal_configuration_is_skipped(logs):
    add(logs, Lanes(64, 64, 1, 1, 0), 1e-7)
    with pytest.warns(UserWarning, match="line 4: skipped"):
        assert chosen(logs).config == FAST


def test_a_mistyped_folder_is_an_error_and_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a tuning-log folder"):
        lookup_in(tmp_path / "lgos")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["", "\r\n", "\ufeff"])
def test_an_empty_record_file_is_an_error(logs, text):
    (logs / RECORDS).write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"{RECORDS} is empty"):
        lookup_in(logs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", [RECORDS, WORKLOADS])
def test_another_encoding_is_named_once(logs, name, encoding):
    (logs / name).write_text((logs / name).read_text(), encoding)
    with pytest.raises(ValueError, match=f"{name} must be saved as UTF-8, and is UTF-16"):
        lookup_in(logs)


def test_a_newer_format_is_refused(logs):
    (logs / MANIFEST).write_text(json.dumps({"format": 3, "runs": []}))
    with pytest.raises(ValueError, match="has format 3"):
        lookup_in(logs)


def test_a_second_writer_is_refused(logs):
    with writing(logs), pytest.raises(RuntimeError, match="another tuner"), writing(logs):
        pass
