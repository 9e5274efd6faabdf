"""A saved Relax module's functions are tuned on stand-ins, and the pipeline then uses the logs."""

import pytest
import tvm
from fake_gpu import FakeGpu
from support import H100, both_targets, relax_module
from tvm import relax

import tirsched
from tirsched import tir_kernels
from tirsched._cli import main
from tirsched._tuning.tasks import parse_tunable, tasks_of


def layer(x, w, b):
    return relax.op.nn.softmax(relax.op.linear(x, w, b))


def model(rows):
    return relax_module(layer, *((shape, "float16") for shape in ((rows, 64), (96, 64), (96,))))


def test_a_saved_module_is_tuned_and_its_report_names_the_log(tmp_path, capsys):
    saved, logs, gpu = tmp_path / "a model.json", tmp_path / "logs", FakeGpu()
    saved.write_text(tvm.ir.save_json(model(1)).replace("\n", "\r\n"), "utf-8-sig")
    (name,) = gpu.tune(logs, 2, saved)
    assert name.endswith(" as gemv:n=96,k=64") and gpu.workloads == ["gemv:n=96,k=64"] * 2
    assert main(["show", str(saved), "--logs", str(logs)]) == 0
    report = capsys.readouterr().out
    assert f"from {logs}" in report and "softmax: tirsched RowWise" in report


def test_a_symbolic_function_is_tuned_at_the_sizes_that_it_branches_on():
    tasks = tasks_of(parse_tunable(model(tvm.tirx.Var("tokens", "int64"))), H100)
    rows = [task.workload.arguments["m"] for task in tasks]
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
        task.workload.require_sizes()
        assert task.case.decode(task.candidates()[0]) == task.case.candidates()[0]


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
def test_a_module_is_tuned_on_the_gpu(tmp_path):
    (microseconds,) = tirsched.tune(model(100), tmp_path, trials=2).values()
    assert 0 < microseconds < 100
