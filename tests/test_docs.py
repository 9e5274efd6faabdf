"""The manual's code runs, its links lead somewhere, and its tables are current."""

import importlib
import re
import runpy
import shlex
from importlib.util import find_spec
from itertools import dropwhile, takewhile
from unittest import mock

import pytest
import tvm
from support import H100, ROOT, relax_module, run_python
from tvm import relax

import tirsched
from tirsched._cli import _parser, main
from tirsched._targets import present_gpu, target_for
from tirsched._tuning.tasks import parse_tunable
from tirsched.tir_kernels._operator import OPERATORS
from tirsched.tir_kernels._spec import KERNELS

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def check_command(line):
    """One that needs a GPU, the network or a terminal of its own is checked without being run."""
    line = line.replace("$(cat benchmarks/workloads.txt)", "gemv:n=8,k=8")
    words = dropwhile(lambda word: "=" in word, shlex.split(line, comments=True))
    program, *arguments = takewhile(lambda word: word != ">", words)
    if program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "tirsched" and arguments[0] in ("info", "show", "compile"):
        assert main(arguments) == 0
    elif program == "tirsched":
        assert all(map(parse_tunable, getattr(_parser().parse_args(arguments), "workloads", [])))
    else:
        assert program == "python"
        script = find_spec(arguments[1]).origin if arguments[0] == "-m" else arguments[0]
        source = (ROOT / script).read_text()
        source += (ROOT / "benchmarks" / "rows.py").read_text() * ("print_rows(" in source)
        assert all(f'"{word}"' in source for word in arguments if word.startswith("--"))


@pytest.fixture
def own_registries():
    """The architecture page adds a kernel."""
    importlib.import_module("tirsched.torch_ops")  # or its operators would go with the copies
    with mock.patch.dict(KERNELS), mock.patch.dict(OPERATORS):
        yield


@each_page
def test_code(page, tmp_path, monkeypatch, own_registries):
    monkeypatch.chdir(tmp_path)
    mod = relax_module(relax.op.linear, ((1, 256), "float16"), ((512, 256), "float16"))
    target = target_for(None) if present_gpu() else H100
    names = {"tirsched": tirsched, "tvm": tvm, "mod": mod, "target": target}
    for kind, code in re.findall(r"^```(.*?)\n(.*?)^```", page.read_text(), re.M | re.S):
        assert kind in ("", "sh", "python", "python gpu")
        if kind == "sh":
            for line in code.splitlines():
                check_command(line)
        elif kind:
            compiled = compile(code, page.name, "exec")
            if kind == "python" or present_gpu():
                exec(compiled, names)


@each_page
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        assert (page.parent / path).exists()
        if anchor:
            linked = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ]


@each_page
def test_the_tables_are_those_of_the_specs(page):
    with_tables = runpy.run_path(str(ROOT / "docs" / "tables.py"))["with_tables"]
    assert page.read_text() == with_tables(page.read_text()), "run python docs/tables.py"


def test_the_chart_is_current():
    axes = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["axes"]
    drawn = (ROOT / "docs" / "speed.svg").read_text()
    assert axes.texts and all(f">{note.get_text()}<" in drawn for note in axes.texts)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "docs" / "performance.md"], ids=["readme", "manual"]
)
def test_the_results_are_those_of_the_measurements(page):
    with_results = runpy.run_path(str(ROOT / "benchmarks" / "table.py"))["with_results"]
    text = page.read_text()
    assert text == with_results(text), "run python benchmarks/table.py"
    assert "| Speed-up |" in with_results(re.sub(r"^\|.*\n", "", text, flags=re.M))


def test_the_block_sizes_are_current():
    if present_gpu():
        pytest.skip("the model would take this GPU's SM count")
    printed = run_python(ROOT / "benchmarks" / "attention_blocks.py")
    assert printed in (ROOT / "docs" / "attention.md").read_text()
