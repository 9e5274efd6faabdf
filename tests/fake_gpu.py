"""Stands in for the GPU alone: building, logging and RPC around it are the real ones.

As a script it tunes or serves, so that a test can kill it.
"""

import sys
import time
import zlib
from pathlib import Path

from tirsched._targets import target_for
from tirsched._tuning.remote import tracker_address
from tirsched._tuning.runner import Machine, Outcome, Station, software
from tirsched._tuning.server import serve
from tirsched._tuning.session import tune_at
from tirsched._tuning.specimen import Specimen
from tirsched._tuning.tasks import parse_tunable
from tirsched._tuning.worker import TaskFailed

WORKLOAD = "gemv:n=64,k=256"
TOO_LARGE = "gemv:n=8,k=8"


class FakeGpu(Station):
    """`journal` gets a line as each trial starts. Trial `stalls_at` waits until it is deleted."""

    def __init__(self, journal=None, stalls_at=0, gpu="Fake H100", sms=132):
        self.machine = Machine(gpu, 90, sms, str(target_for("h100")), "13.0", software())
        self.journal, self.stalls_at, self.workloads = journal, int(stalls_at), []

    def measure(self, specimen, path, timeout):
        specimen = Specimen.of(specimen)
        workload = specimen.source if specimen.is_workload else specimen.problem
        if workload == TOO_LARGE:
            raise TaskFailed("out of memory")
        library = Path(path).read_bytes()
        assert library.startswith(b"\x7fELF") and b"main_kernel" in library
        self.workloads.append(workload)
        if self.journal:
            with open(self.journal, "a") as file:
                print(workload, file=file)
            while self.stalls_at and trials_in(self.journal) == self.stalls_at:
                time.sleep(0.02)
        return Outcome(1e-6 + zlib.crc32(library) * 1e-15, None)

    def close(self):
        pass

    def tune(self, logs, trials, *workloads):
        sources = [parse_tunable(given) for given in workloads or [WORKLOAD]]
        return {
            t.name: min(own.values()) * 1e6
            for t, own in tune_at(self, sources, Path(logs), int(trials), 20).items()
        }


def trials_in(journal):
    return Path(journal).read_text().count("\n") if Path(journal).exists() else 0


if __name__ == "__main__":
    verb, place, value, *options = sys.argv[1:]
    if verb == "tune":
        FakeGpu(*options).tune(place, value)
    else:
        serve(lambda: FakeGpu(*options), tracker_address(place, value), value, "127.0.0.1", 19091)
