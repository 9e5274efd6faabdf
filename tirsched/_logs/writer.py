"""Appends trials to a log folder. Stored lines are never rewritten."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from tirsched._logs.folder import MANIFEST, RECORDS, WORKLOADS, numbered_lines, read_manifest
from tirsched.schedules.core.log_format import FORMAT


class LogWriter:
    """Writes the lines that `JSONDatabase` would, which cannot open a folder with one bad line."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._workloads = [line.strip() for _, line in numbered_lines(folder / WORKLOADS)]

    def note_run(self, run: dict[str, str]) -> None:
        manifest = read_manifest(self.folder)
        for earlier in manifest["runs"]:
            if earlier.get("arch") == run.get("arch") and earlier.get("gpu") != run["gpu"]:
                raise ValueError(
                    f"logs: {self.folder} has times from {earlier.get('gpu')}, which cannot be"
                    f" ranked with times from {run['gpu']}; use another folder"
                )
        runs = manifest["runs"] + [run] * (run not in manifest["runs"])
        if (noted := manifest | {"format": FORMAT, "runs": runs}) != manifest:
            draft = self.folder / f"{MANIFEST}.new"
            draft.write_text(json.dumps(noted, indent=2) + "\n")
            draft.replace(self.folder / MANIFEST)

    def add(self, record: ms.database.TuningRecord) -> None:
        workload = _compact(record.workload.as_json())
        if workload not in self._workloads:
            self._append(WORKLOADS, workload)
            self._workloads.append(workload)
        self._append(RECORDS, _compact([self._workloads.index(workload), record.as_json()]))

    def _append(self, name: str, line: bytes) -> None:
        path = self.folder / name
        with path.open("a+b") as file:
            # A killed run may have left half a line, which must not swallow this one.
            size = file.tell()
            unfinished = os.pread(file.fileno(), 1, max(size - 1, 0)) not in (b"", b"\n")
            try:
                with path.open("ab") as end:
                    end.write(b"\n" * unfinished + line + b"\n")
                os.fsync(file.fileno())
            except OSError as error:
                file.truncate(size)
                raise OSError(f"{path}: {error.strerror}; the trials so far are kept") from None


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@contextmanager
def writing(folder: Path) -> Iterator[LogWriter]:
    """One writer at a time: records point at workloads by line number."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WORKLOADS).touch()
    with (folder / RECORDS).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"logs: another tuner is writing to {folder}") from None
        yield LogWriter(folder)
