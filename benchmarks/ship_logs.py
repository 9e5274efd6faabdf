"""Tunes the benchmark's workloads and models on this GPU, and ships their best records."""

import argparse
import base64
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import tvm

import tirsched
from tirsched._logs.folder import (
    FAILED_SECONDS,
    MANIFEST,
    RECORDS,
    WORKLOADS,
    numbered_lines,
    read_manifest,
)
from tirsched._logs.reader import read_records
from tirsched._targets import NAMED, present_arch, require_gpu

HERE = Path(__file__).parent
KEPT = 3  # records of each problem
Best = dict[str, list[tuple[str, Any]]]  # a problem's (workload line, record) pairs, fastest first


def best_records(folder: Path) -> Best:
    workloads = [compacted(line) for _, line in numbered_lines(folder / WORKLOADS)]
    lines, records = dict(numbered_lines(folder / RECORDS)), read_records(folder)
    best: Best = {record.problem: [] for record in records}
    for record in sorted(records, key=lambda record: record.seconds):
        if record.seconds < FAILED_SECONDS and len(best[record.problem]) < KEPT:
            index, stored = json.loads(lines[record.line])
            best[record.problem].append((workloads[index], stored))
    return {problem: kept for problem, kept in best.items() if kept}


def compacted(workload: bytes) -> str:
    """The module is a length and then indented JSON, in base64. Over half of it is spaces."""
    digest, module = json.loads(workload)
    text = dense(json.loads(base64.b64decode(module)[8:])).encode()
    return dense([digest, base64.b64encode(len(text).to_bytes(8, "little") + text).decode()])


def dense(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def ship(tuned: Path, root: Path, name: str) -> None:
    """`tuned` replaces `root / name`, whose other problems stay if the same GPU measured them."""
    shipped = {gpu: best_records(root / gpu) for gpu in NAMED}
    manifest, before = read_manifest(tuned), read_manifest(root / name)["runs"]
    if {run["gpu"] for run in before} == {run["gpu"] for run in manifest["runs"]}:
        manifest["runs"] += [run for run in before if run not in manifest["runs"]]
    else:
        shipped[name] = {}
    shipped[name] |= best_records(tuned)

    indices: dict[str, int] = defaultdict(lambda: len(indices))
    for gpu, best in shipped.items():
        records = [[indices[line], stored] for kept in best.values() for line, stored in kept]
        (root / gpu / RECORDS).write_text("".join(f"{dense(record)}\n" for record in records))
    # Both folders' workload files are one, through a link.
    (root / name / WORKLOADS).write_text("".join(f"{line}\n" for line in indices))
    (root / name / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def main() -> None:
    from models import TUNED, module_of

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
    texts = [
        text for text in (HERE / "workloads.txt").read_text().split() if arguments.only in text
    ]
    texts = [text for text in texts if not (ampere and ("fp8" in text or "float8" in text))]
    for model in (name for name in TUNED if arguments.only in name):
        texts.append(str(work / f"{model}.json"))
        Path(texts[-1]).write_text(tvm.ir.save_json(module_of(model)))
    if not texts:
        parser.error(f"--only: no workload for {arguments.gpu} contains {arguments.only!r}")
    tirsched.tune([text + "@a100" * ampere for text in texts], work, trials=arguments.trials)
    ship(work, HERE.parent / "tuning_logs", arguments.gpu)


if __name__ == "__main__":
    main()
