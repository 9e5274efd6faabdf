"""A MetaSchedule runner that checks each result, then times it with a cold cache."""

import functools
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import (
    LocalRunnerFuture,
    PyRunner,
    RunnerFuture,
    RunnerInput,
)

from tirsched._tuning.worker import TaskFailed, Worker
from tirsched._workload import parse_workload

_PREPARE_SECONDS = 300
_REPLAYS = 5
_HEAVY_SECONDS = 150e-6  # such kernels lower the clocks, which then need a pause between runs


@derived_object
class Runner(PyRunner):
    def __init__(self, worker: Worker, workload: str, timeout: float) -> None:
        self.worker, self.workload, self.timeout = worker, workload, timeout

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        return [self._run_one(item.artifact_path) for item in runner_inputs]

    def _run_one(self, path: str) -> RunnerFuture:
        # A failure here is the workload's, such as too little memory, and ends the run.
        self.worker.call(_PREPARE_SECONDS, _prepare, self.workload)
        try:
            seconds, wrong = self.worker.call(self.timeout, _trial, self.workload, str(path))
        except TaskFailed as error:
            seconds, wrong = None, str(error)
        return LocalRunnerFuture(None, wrong) if wrong else LocalRunnerFuture([seconds], None)


@functools.lru_cache(maxsize=1)
def _tensors(workload: str) -> tuple[Any, Any]:
    from tirsched._measure.subject import Checker
    from tirsched._measure.subjects import subject_for
    from tirsched._measure.timing import Rotation

    subject = subject_for(parse_workload(workload))
    checker = Checker(subject)
    return checker, Rotation(subject, checker)


def _prepare(workload: str) -> None:
    _tensors(workload)


def _trial(workload: str, path: str) -> tuple[float | None, str | None]:
    from tirsched._measure.subject import WrongResult
    from tirsched._measure.timing import compare

    checker, rotation = _tensors(workload)
    library = tvm.runtime.load_module(path)
    try:
        checker.check(library["main"])
    except WrongResult as error:
        _tensors.cache_clear()  # a wrong kernel may have written over the inputs
        return None, str(error)
    replay = rotation.capture(library["main"])
    seconds = replay.seconds(_REPLAYS)
    if seconds > _HEAVY_SECONDS:
        (seconds,) = compare([replay], rounds=3, pause=0.05)
    return seconds, None
