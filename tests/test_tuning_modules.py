"""A saved Relax module's functions are tuned, and the pipeline then uses the logs."""

from dataclasses import replace

import pytest
import tvm
from fake_gpu import WORKLOAD, FakeGpu
from support import H100, both_targets, relax_module
from tvm import relax
from user_attention import VARIANTS, Written

import tirsched
from tirsched import tir_kernels
from tirsched._cli import main
from tirsched._logs.reader import lookup_in, read_records
from tirsched._measure.checker import WrongResult
from tirsched._measure.function import Agreement, Function
from tirsched._measure.subjects import subject_for
from tirsched._tuning.budget import allotted
from tirsched._tuning.tasks import parse_tunable, tasks_of
from tirsched._workload import parse_workload


def layer(x, w, b):
    return relax.op.nn.softmax(relax.op.linear(x, w, b))


def model(rows):
    return relax_module(layer, *((shape, "float16") for shape in ((rows, 64), (96, 64), (96,))))


def test_a_saved_module_is_tuned_and_its_report_names_the_log(tmp_path, capsys):
    saved, logs, gpu = tmp_path / "a model.json", tmp_path / "logs", FakeGpu()
    saved.write_text(tvm.ir.save_json(model(1)).replace("\n", "\r\n"), "utf-8-sig")
    (name,) = gpu.tune(logs, 2, saved)
    problem = "gemv:dtype=float16,k=64,m=1,n=96"
    assert name.endswith(f" as {problem}") and gpu.workloads == [problem] * 2
    header, row = capsys.readouterr().err.splitlines()[-2:]
    assert "before, us" in header and row.split()[0] == "1" and row.endswith(name)
    assert main(["show", str(saved), "--logs", str(logs)]) == 0
    report = capsys.readouterr().out
    assert f"from {logs}" in report and "softmax: tirsched RowWise" in report


def test_a_symbolic_function_is_tuned_at_the_sizes_that_it_branches_on():
    tasks = tasks_of(parse_tunable(model(tvm.tirx.Var("tokens", "int64"))), H100)
    rows = [task.specimen.func().params[-1].shape[0].value for task in tasks]
    assert rows == [1, 4, 8, 64, 128, 256, 512, 1024, 4096]


@both_targets
@pytest.mark.parametrize(
    "func",
    [
        tir_kernels.attention(batch=None, q_len=None, kv_len=None, heads=4, dim=64, bias=True),
        tir_kernels.paged_attention(batch=None, q_len=1, kv_len=None, heads=4, dim=64, scale=1.0),
        tir_kernels.ssd(batch=None, seq=None, heads=4, dim=64, z=True),
        tir_kernels.moe_gemv_q4(experts=4, top_k=2, n=64, k=128, group=64),
        tir_kernels.gemv_q4(m=None, n=64, k=128, group=64),
        tir_kernels.grouped_gemm(groups=4, m=None, n=64, k=64),
        tir_kernels.gemm_int4(m=None, n=64, k=128, batch=None),
    ],
    ids=["attention", "paged", "ssd", "moe", "q4", "grouped", "int4"],
)
@pytest.mark.filterwarnings("error:.*keeps its default")
def test_each_family_has_a_stand_in_that_can_measure_its_default(func, target):
    for task in tasks_of(parse_tunable(tvm.IRModule({"f": func})), target):
        if task.specimen.is_workload:
            parse_workload(task.specimen.source).require_sizes()
        else:
            assert all(int(size) for one in task.specimen.func().params for size in one.shape)
        assert task.case.decode(task.shortlist()[0]) == task.case.candidates()[0]


def gated(x, gate, up, down):
    hidden = relax.op.nn.silu(relax.op.linear(x, gate)) * relax.op.linear(x, up)
    return x + relax.op.linear(hidden, down)


def feed_forward(rows):
    shapes = (rows, 64), (128, 64), (128, 64), (64, 128)
    return relax_module(gated, *((shape, "float16") for shape in shapes))


def test_a_function_is_measured_with_its_epilogue_and_recorded_apart_from_the_plain_product():
    tasks = tasks_of(parse_tunable(feed_forward(100)), H100)
    found = {task.key[0]: len(task.specimen.func().params) for task in tasks}
    assert found == {
        "gemm:dtype=float16,fusion=gated+heavy,k=64,m=128,n=256": 4,
        "gemm:dtype=float16,fusion=light,k=128,m=128,n=64": 4,
    }


def soft_attention(q, k, v):
    scores = relax.op.matmul(q, relax.op.permute_dims(k, [0, 1, 3, 2]))
    return relax.op.matmul(relax.op.nn.softmax(relax.op.tanh(scores)), v)


def own_attention(length):
    return relax_module(soft_attention, *[((2, 4, length, 64), "float16")] * 3)


@pytest.mark.parametrize("length", [200, tvm.tirx.Var("length", "int64")], ids=str)
def test_a_users_attention_is_measured_with_its_own_score(length):
    tasks = tasks_of(parse_tunable(own_attention(length)), H100)
    assert tasks and all("tanh" in str(task.specimen.func()) for task in tasks)
    assert not any(task.specimen.is_workload for task in tasks)


def specimen_of(variant):
    func = Written(variant, q_len=512, kv_len=512).func()
    (task,) = tasks_of(parse_tunable(tvm.IRModule({"f": func})), H100)
    return task.specimen


def test_lengths_in_a_tensor_are_not_drawn_at_random():
    specimen = specimen_of(replace(VARIANTS["prefix"], mask=lambda f, b, h, i, j, n: j < n[b]))
    assert specimen.is_workload and parse_workload(specimen.source).arguments["kv_len"] == 512


@pytest.mark.parametrize(
    "variant, axes",
    [
        (replace(VARIANTS["documents"], mask=lambda f, b, h, i, j, ids: ids[b, j] != 0), "b11k"),
        (VARIANTS["documents"], "b1qk"),
        (VARIANTS["tree"], "11qk"),
    ],
    ids=["padding", "documents", "tree"],
)
def test_a_stand_ins_mask_has_the_functions_axes_and_favours_no_tile(variant, axes):
    workload = parse_workload(specimen_of(variant).source)
    subject = subject_for(workload, "cpu")
    seen = subject.named(subject.inputs())["mask"].sum(-1)
    assert workload.arguments["mask"] == axes
    assert seen.min() >= 256 and (seen % 64).any()


def test_trials_go_where_the_time_is():
    slow, quick = tasks = tasks_of(parse_tunable(feed_forward(100)), H100)
    assert allotted(tasks, {slow: 8e-6, quick: 2e-6}, 32) == {slow: 32, quick: 8}
    assert allotted(tasks, {slow: 8e-6, quick: 1e-9}, 32) == {slow: 32, quick: 4}
    quick.calls["main", 0] = 8
    assert allotted(tasks, {slow: 8e-6, quick: 2e-6}, 32) == {slow: 16, quick: 32}


def test_the_shipped_choice_is_the_first_trial():
    text, shipped = "gemm:m=4096,n=2112,k=7168,dtype=bfloat16", lookup_in(None)
    (task,) = tasks_of(parse_tunable(text), H100, shipped)
    assert task.shortlist()[0] == shipped(*task.key)[0].config


def test_the_second_half_of_the_trials_is_around_the_best(tmp_path):
    (task,) = tasks_of(parse_tunable(WORKLOAD), H100)
    FakeGpu().tune(tmp_path, 6)
    records = read_records(tmp_path)
    first, later = ({record.config for record in part} for part in (records[:4], records[4:]))
    best = min(records[:4], key=lambda record: record.seconds).config
    assert first == {*task.shortlist()[:4]}
    assert later == {*[config for config in task.around(best) if config not in first][:2]}
    assert task.around(best)[0] == best


def test_a_function_must_agree_with_its_untuned_kernel():
    func = tir_kernels.gemv_q4(n=8, k=64)
    right = tvm.compile(func, "llvm")["main"]
    checker = Agreement(Function(func.params, 1, right, "cpu"))
    assert checker.check(right) == 0 and checker.plain[0].std() > 0
    for wrong in (lambda *_: None, lambda *given: (right(*given), given[-1].mul_(1.01))):
        with pytest.raises(WrongResult):
            checker.check(wrong)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "must be an IRModule"),
        ('{"rows": []}', "must be an IRModule"),
        (tvm.ir.save_json(tir_kernels.gemv(n=8, k=8)), "it holds a PrimFunc"),
        (tvm.ir.save_json(relax_module(relax.op.exp, ((4,), "float16"))), "no function to tune"),
    ],
    ids=["empty", "other", "function", "nothing"],
)
def test_a_file_with_nothing_to_tune_is_refused(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        FakeGpu().tune(tmp_path / "logs", 1, tmp_path / "model.json")
    assert not (tmp_path / "logs").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100])
def test_a_module_is_tuned_on_the_gpu(tmp_path, rows):
    times = tirsched.tune(feed_forward(rows), tmp_path, trials=2)
    assert len(times) == 2 and all(0 < microseconds < 100 for microseconds in times.values())
    assert all(record.seconds < 1 for record in read_records(tmp_path))


@pytest.mark.gpu
def test_a_users_attention_is_tuned_on_the_gpu(tmp_path):
    (microseconds,) = tirsched.tune(own_attention(200), tmp_path, trials=2).values()
    assert 0 < microseconds < 100
    assert [record.seconds < 1 for record in read_records(tmp_path)] == [True, True]
