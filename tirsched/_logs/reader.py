"""Finds the fastest stored configuration of a problem. Only JSON is parsed; no trace is run."""

import functools
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tirsched._logs.constants import read_constants
from tirsched._logs.folder import (
    FAILED_SECONDS,
    RECORDS,
    WORKLOADS,
    PathLike,
    numbered_lines,
    read_manifest,
    shipped_folders,
)
from tirsched.schedules._space import CHOICES
from tirsched.schedules.core.calibration import CALIBRATION, calibration_text
from tirsched.schedules.core.choice import Lookup, Stored
from tirsched.schedules.core.log_migration import read_choices
from tirsched.schedules.core.targets import arch_number

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class Record(NamedTuple):
    problem: str
    arch: int
    config: str
    seconds: float
    line: int


def read_records(folder: Path) -> list[Record]:
    """Every trial of ours, failed ones too."""
    read_manifest(folder)
    path = folder / RECORDS
    records: list[Record] = []
    for number, line in numbered_lines(path):
        try:
            records += _parse(line, number)
        except _DAMAGE as error:
            warnings.warn(f"{path}:{number}: skipped a damaged record ({error})", stacklevel=2)
    return records


def _parse(line: bytes, number: int) -> Iterator[Record]:
    _, ((instructions, _), times, target, _) = json.loads(line)
    ours = [inputs[1] for _, inputs, attributes, _ in instructions if attributes == [CHOICES]]
    if not ours and re.search(rb"tirsched(?!_)", line.lower()):  # a real trace is no damage
        raise ValueError(f"it has no {CHOICES}")
    for choices in ours:
        seconds = sum(times) / len(times) if times else FAILED_SECONDS
        if not seconds > 0:
            raise ValueError(f"its time is {seconds}")
        # A trace wraps a string in quotes, to tell it from the name of a variable.
        for problem, config in read_choices(choices[1:-1]).items():
            yield Record(problem, arch_number(target["arch"]), config, seconds, number)


def _report_damaged_workloads(path: Path) -> None:
    """Our lookup reads no workload, but a stock `JSONDatabase` stops at such a line."""
    for number, line in numbered_lines(path):
        try:
            _hash, _module = json.loads(line)
        except _DAMAGE as error:
            message = f"{path}:{number}: a damaged workload ({error}); its records still apply"
            warnings.warn(message, stacklevel=2)


class _Index:
    def __init__(self, folder: Path, label: str) -> None:
        self.label = label
        self.fastest_first: dict[str, list[Record]] = defaultdict(list)
        for record in sorted(read_records(folder), key=lambda record: record.seconds):
            if record.seconds < FAILED_SECONDS:
                self.fastest_first[record.problem].append(record)

    def find(self, problem: str, arch: int) -> list[Stored]:
        records = self.fastest_first.get(problem, [])
        return [Stored(r.config, f"{self.label}, line {r.line}") for r in records if r.arch == arch]


class _UserIndex(_Index):
    def find(self, problem: str, arch: int) -> list[Stored]:
        found = super().find(problem, arch)
        if not found and problem in self.fastest_first:
            other = self.fastest_first[problem][0]
            warnings.warn(
                f"{self.label}, line {other.line}: skipped, as it is for sm_{other.arch}"
                f" and the target is sm_{arch}",
                stacklevel=2,
            )
        return found


def _calibration_in(folder: Path) -> Lookup:
    held = {
        (CALIBRATION, arch): [Stored(calibration_text(numbers), str(folder))]
        for arch, numbers in read_constants(folder).items()
    }
    return lambda problem, arch: held.get((problem, arch), [])


def _in_turn(*lookups: Lookup) -> Lookup:
    return lambda problem, arch: [stored for one in lookups for stored in one(problem, arch)]


@functools.cache
def untuned() -> Lookup:
    """What a shape gets that no log holds: the shipped calibration, and no record."""
    return _in_turn(*map(_calibration_in, shipped_folders()))


@functools.cache
def _shipped() -> Lookup:
    records = (_Index(folder, f"shipped {folder.name} log").find for folder in shipped_folders())
    return _in_turn(*records, untuned())


def lookup_before_tuning(folder: Path) -> Lookup:
    """All that `lookup_in` has, but for the folder's own records."""
    return _in_turn(_calibration_in(folder), _shipped())


def lookup_in(logs: PathLike | None) -> Lookup:
    """The user's logs, then the shipped ones."""
    if logs is None:
        return _shipped()
    folder = Path(logs)
    if not (folder / RECORDS).is_file():
        raise FileNotFoundError(f"logs: {logs} is not a tuning-log folder: it has no {RECORDS}")
    if not (numbered_lines(folder / RECORDS) or read_constants(folder)):
        raise ValueError(f"logs: {folder / RECORDS} is empty: it has no record")
    _report_damaged_workloads(folder / WORKLOADS)
    return _in_turn(_UserIndex(folder, str(folder / RECORDS)).find, lookup_before_tuning(folder))
