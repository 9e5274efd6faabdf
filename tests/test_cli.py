import json

import pytest

from tirsched._cli import main
from tirsched._results import update_row
from tirsched._targets import present_gpu
from tirsched._workload import parse_workload


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_info_says_that_the_a100_log_was_not_measured_on_one(capsys):
    status, out, _ = run(capsys, "info")
    assert status == 0 and "logs: h100" in out and "not sm_80 times" in out


@pytest.mark.parametrize(
    "workload, facts",
    [
        ("gemv:n=4096,k=4096", ["layout", "shipped h100 log"]),
        ("gemv:n=4000,k=4096,m=None@a100", ["when", "default"]),
        (
            "gemm:m=4096,n=7168,k=1024",
            ["tile", "stages", "shared memory", "registers", "CTAs per SM", "% full"],
        ),
    ],
)
def test_show_explains_the_choice(capsys, workload, facts):
    status, out, _ = run(capsys, "show", workload)
    assert status == 0 and all(fact in out for fact in facts)


@pytest.mark.parametrize(
    "stage, text", [("tir", "T.sblock"), ("scheduled", "blockIdx.x"), ("cuda", "__global__")]
)
def test_show_prints_each_stage(capsys, stage, text):
    assert text in run(capsys, "show", "gemv:n=64,k=64", "--stage", stage)[1]


@pytest.mark.parametrize("target", ["h100", "a100"])
def test_compile_writes_a_library(capsys, tmp_path, target):
    status, out, _ = run(
        capsys, "compile", "gemv_q4:n=64,k=64", "--target", target, "-o", tmp_path / "a b.so"
    )
    assert status == 0 and "registers" in out and (tmp_path / "a b.so").stat().st_size


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["show", "gemx:n=1"], "the kernel must be one of"),
        (["show", "gemv:n=8"], "missing a required"),
        (["show", "gemv:n=8,k=8,j=1"], "gemv takes n, k, m"),
        (["show", "gemv:n=8,n=8,k=8"], "each key once"),
        (["show", "gemv:n=8,k=8,m=9"], "m must be an integer from 1 to 8"),
        (["show", "gemv:n=0,k=8"], "n must be an integer from 1"),
        (["show", "gemv:n=8.5,k=8"], "n must be an integer"),
        (["show", "gemv:n=8,k=8,dtype=int8"], "dtype must be one of float16, bfloat16"),
        (["show", "gemv_q4:n=8,k=48"], "k must be a multiple of group (32)"),
        (["show", "gemv_q4:n=8,k=64,group=16"], "group must be one of 32, 64, 128"),
        (["show", "moe_gemv:experts=4,top_k=2,n=8,k=8,x_rows=3"], "x_rows must be one of 1, 2"),
        (["show", f"moe_gemv:experts=4,top_k={2**30},n=1024,k=8"], f"over {2**30} tiles"),
        (
            ["show", "ssd:batch=1,seq=8,heads=1,dim=8,dt_limit=(a,b)"],
            "dt_limit must be (low, high)",
        ),
        (["show", "gemv:n=8,k=8@v100"], "the only suffix is @a100"),
        (["show", "gemv:n=8,k=8@a100", "--target", "h100"], "contradicts"),
        (["show", "gemv:n=8,k=8", "--logs", "no such folder"], "not a tuning-log folder"),
        (["compile", "gemv:n=8,k=8", "-o", "no/such/folder.so"], "-o must be"),
        (["bench", "gemv:n=8,k=8,m=None"], "m needs a value"),
        (["bench", "gemv:n=8,k=8", "--json", __file__], "is not a results file"),
    ],
)
def test_bad_input_is_named(capsys, arguments, message):
    status, _, err = run(capsys, *arguments)
    assert status == 1 and message in err


@pytest.mark.skipif(present_gpu() is not None, reason="this machine has a GPU")
@pytest.mark.parametrize("command", [["bench"], ["tune", "--logs", "unused"]])
def test_measuring_without_a_gpu_says_so(capsys, command):
    assert "needs a CUDA GPU" in run(capsys, *command, "gemv:n=8,k=8")[2]


def test_results_are_updated_row_by_row(tmp_path):
    path = tmp_path / "results.json"
    for workload, us in (("a", 1), ("b", 2), ("a", 3)):
        update_row(path, {"workload": workload, "us": us})
    rows = json.loads(path.read_text())["rows"]
    assert [(row["workload"], row["us"]) for row in rows] == [("a", 3), ("b", 2)] and rows[0][
        "commit"
    ]


ATTENTION, SCAN = (
    "attention:batch=1,q_len=8,kv_len=8,heads=1,dim=8",
    "ssd:batch=1,seq=8,heads=1,dim=8",
)


@pytest.mark.parametrize(
    "typed, meant",
    [
        (f"{ATTENTION},scale=1E-2", {"scale": 0.01}),
        (
            f"{ATTENTION},softcap=50.,causal=true,lse=FALSE",
            {"softcap": 50, "causal": True, "lse": False},
        ),
        (f"{ATTENTION},mask=1111,bias=B1QK", {"bias": "b1qk"}),
        (f"{SCAN},dt_limit=(0,1),d=none", {"dt_limit": (0, 1), "d": None}),
        (f"{SCAN}, dt_limit = [1e-3, inf] ,", {"dt_limit": (0.001, float("inf"))}),
        ("gemv:n=4_096,k=8,dtype=fp16", {"n": 4096, "dtype": "float16"}),
        (
            " GEMM : M=8 N=16  K = 24, dtype=BF16 @ A100\n",
            {"m": 8, "n": 16, "k": 24, "dtype": "bfloat16"},
        ),
    ],
)
def test_workloads_as_people_type_them(typed, meant):
    workload = parse_workload(typed)
    assert meant.items() <= workload.arguments.items()
    assert workload.form == ("a100" if "@" in typed else None)


@pytest.mark.parametrize("text", ["[]", "", "7", "null", "{}", '{"nodes": 1}'])
def test_a_file_that_holds_no_module_is_named(capsys, tmp_path, text):
    (tmp_path / "model.json").write_text(text)
    status, _, err = run(capsys, "show", f"{tmp_path / 'model.json'}@A100")
    assert status == 1 and "must be an IRModule that tvm.ir.save_json wrote" in err


def test_a_missing_host_compiler_is_named(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, _, err = run(capsys, "compile", "gemv:n=8,k=8", "-o", tmp_path / "a.so")
    assert status == 1 and "needs a C++ compiler" in err
