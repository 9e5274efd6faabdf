"""Tunes the benchmark's workloads and models on this GPU, and ships their best records."""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

import tirsched
from tirsched._logs.folder import (
    FAILED_SECONDS,
    read_manifest,
)
from tirsched._logs.reader import Record, read_records
from tirsched._logs.writer import writing
from tirsched._targets import NAMED, present_arch, require_gpu
from tirsched.schedules._space import with_choices
from tirsched.schedules.core import blocks

HERE = Path(__file__).parent
KEPT = 3  # records of each problem
NOTHING = tirx.Evaluate(0)


def rows_for(gpu: str) -> list[str]:
    """The benchmarks' workloads that it runs: Ampere has no products in fp8."""
    texts = [text for path in sorted(HERE.glob("*.txt")) for text in path.read_text().split()]
    in_fp8 = [t for t in texts if t.startswith("gemm") and ("fp8" in t or "float8" in t)]
    return [text for text in texts if gpu == "h100" or text not in in_fp8]


def best_records(folder: Path) -> dict[str, list[Record]]:
    """Of each problem, the fastest first."""
    records = read_records(folder)
    best: dict[str, list[Record]] = {record.problem: [] for record in records}
    for record in sorted(records, key=lambda record: record.seconds):
        if record.seconds < FAILED_SECONDS and len(best[record.problem]) < KEPT:
            best[record.problem].append(record)
    return best


def ship(tuned: Path, folder: Path) -> None:
    """`tuned` replaces `folder`, whose other problems stay if the same GPU measured them."""
    runs, before = (read_manifest(one)["runs"] for one in (tuned, folder))
    same_gpu = {run["gpu"] for run in before} == {run["gpu"] for run in runs}
    best = (best_records(folder) if same_gpu else {}) | best_records(tuned)
    # A record is found by its problem. A real function would take 25 KB, and nothing reads it.
    empty = tvm.IRModule({"main": blocks.with_body(tirx.PrimFunc([], NOTHING), NOTHING)})
    workload = ms.database.Workload(empty)
    with tempfile.TemporaryDirectory() as draft:
        with writing(Path(draft)) as log:
            for run in runs + before * same_gpu:
                log.note_run(run)
            for record in itertools.chain(*best.values()):
                trace = with_choices(empty, {record.problem: record.config}).trace
                target = Target({"kind": "cuda", "arch": f"sm_{record.arch}"})
                log.add(ms.database.TuningRecord(trace, workload, [record.seconds], target, []))
        for path in Path(draft).iterdir():
            shutil.copyfile(path, folder / path.name)


def main() -> None:
    from models import NAMES, module_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=NAMED, help="the folder of tuning_logs to replace")
    parser.add_argument("--only", metavar="TEXT", default="", help="the workloads that contain it")
    parser.add_argument("--trials", type=int, default=32)
    arguments = parser.parse_args()
    require_gpu("tuning")
    ampere, arch = arguments.gpu == "a100", present_arch()
    if arch != 90 and not (ampere and arch == 80):
        parser.error(f"gpu: {arguments.gpu} cannot be measured on this GPU, an sm_{arch}")

    work = HERE.parent / "build" / f"{arguments.gpu}_logs"  # kept, so that a second run resumes
    work.mkdir(parents=True, exist_ok=True)
    texts = [text for text in rows_for(arguments.gpu) if arguments.only in text]
    for model in (name for name in NAMES if arguments.only in name):
        texts.append(str(work / f"{model}.json"))
        Path(texts[-1]).write_text(tvm.ir.save_json(module_of(model)))
    if not texts:
        parser.error(f"--only: no workload for {arguments.gpu} contains {arguments.only!r}")
    tirsched.tune([text + "@a100" * ampere for text in texts], work, trials=arguments.trials)
    ship(work, HERE.parent / "tuning_logs" / arguments.gpu)


if __name__ == "__main__":
    main()
