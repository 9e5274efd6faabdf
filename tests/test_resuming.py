"""A tuning run that is cut short keeps every finished trial."""

import os
import resource
import signal
from contextlib import contextmanager

import fake_gpu
import pytest
from fake_gpu import FakeGpu, trials_in
from support import H100, started, wait_until
from tvm.s_tir import meta_schedule as ms

from tirsched import tir_kernels
from tirsched._logs.folder import RECORDS
from tirsched._logs.reader import read_records
from tirsched._tuning.builder import Builder
from tirsched._tuning.runner import Outcome
from tirsched._tuning.worker import Worker
from tirsched.schedules._space import with_choices


def assert_resumes(logs, kept, trials):
    before, gpu = (logs / RECORDS).read_bytes(), FakeGpu()
    assert len(read_records(logs)) == kept
    gpu.tune(logs, trials)
    assert len(gpu.workloads) == trials - kept and (logs / RECORDS).read_bytes().startswith(before)
    assert len({record.config for record in read_records(logs)}) == trials
    assert len(ms.database.JSONDatabase(work_dir=str(logs))) == trials


@pytest.mark.parametrize(
    "how",
    [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL],
    ids=["ctrl-c", "kill"],
)
def test_after_a_signal(tmp_path, how):
    logs, journal = tmp_path / "logs", tmp_path / "journal"
    with started(fake_gpu.__file__, "tune", logs, 4, journal, 3) as tuner:
        wait_until(lambda: trials_in(journal) == 3 and trials_in(logs / RECORDS) == 2)
        with pytest.raises(RuntimeError, match="another tuner"):
            FakeGpu().tune(logs, 4)
        os.killpg(tuner.pid, how)
        journal.unlink()
        assert tuner.wait(20) == -how
    assert_resumes(logs, kept=2, trials=4)


@contextmanager
def restoring_file_limit():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
def test_after_a_full_disk(tmp_path):
    class FillsTheDisk(FakeGpu):
        def measure(self, workload, path, timeout):
            if len(self.workloads) == 1:  # leaves room for part of the second record
                wait_until(lambda: trials_in(tmp_path / RECORDS) == 1)
                limit((tmp_path / RECORDS).stat().st_size + 100)
            return super().measure(workload, path, timeout)

    with pytest.raises(OSError, match="trials so far are kept"), restoring_file_limit() as limit:
        FillsTheDisk().tune(tmp_path, 2)
    assert_resumes(tmp_path, kept=1, trials=2)


def test_a_library_that_cannot_be_written_is_no_failed_trial(tmp_path):
    worker, mod = Worker(), with_choices(tir_kernels.gemv(n=64, k=64), {}).mod
    worker.call(60, resource.setrlimit, resource.RLIMIT_FSIZE, (2000, 2000))
    with pytest.raises(RuntimeError, match="cannot write a library"):
        Builder([worker], tmp_path, 90).build([ms.builder.BuilderInput(mod, H100)])
    worker.close()


def test_a_workload_whose_trials_all_failed_is_tried_again(tmp_path):
    class Broken(FakeGpu):
        def measure(self, workload, path, timeout):
            return Outcome(None, "the driver is unwell")

    with pytest.raises(RuntimeError, match="every trial"):
        Broken().tune(tmp_path, 1)
    assert FakeGpu().tune(tmp_path, 1)[fake_gpu.WORKLOAD] < 10
    with pytest.raises(ValueError, match="has times from Fake H100"):
        FakeGpu(gpu="Fake H200").tune(tmp_path, 2)
    assert len(read_records(tmp_path)) == 2
