"""A MetaSchedule runner that checks each result, then times it with a cold cache."""

import functools
import platform
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import (
    LocalRunnerFuture,
    PyRunner,
    RunnerFuture,
    RunnerInput,
)

import tirsched
from tirsched._measure import require_torch
from tirsched._targets import present_arch, present_gpu, require_gpu, target_for
from tirsched._toolchain import cuda_version
from tirsched._tuning.worker import TaskFailed, Worker
from tirsched._workload import parse_workload

PREPARE_SECONDS = 300
_REPLAYS = 5
_HEAVY_SECONDS = 150e-6  # such kernels lower the clocks, which then need a pause between runs


class Machine(NamedTuple):
    gpu: str
    arch: int
    sms: int
    target: str  # as JSON
    cuda: str
    software: str


class Outcome(NamedTuple):
    seconds: float | None
    error: str | None


def software() -> str:
    return f"tirsched {tirsched.__version__} and TVM {tvm.__version__} on {platform.machine()}"


def this_machine(purpose: str) -> Machine:
    require_gpu(purpose)
    require_torch(purpose)
    target, sms = str(target_for(None)), tvm.cuda().multi_processor_count
    return Machine(str(present_gpu()), present_arch(), sms, target, cuda_version(), software())


class Station(ABC):
    """Where trials run: `width` at a time, on GPUs of one model."""

    machine: Machine
    width = 1

    @abstractmethod
    def measure(self, workload: str, path: str, timeout: float) -> Outcome:
        """Raises for a failure that is not the library's, such as too little memory."""

    @abstractmethod
    def close(self) -> None: ...


class LocalGpu(Station):
    def __init__(self, machine: Machine) -> None:
        self.machine, self._worker = machine, Worker(fragile=True)

    def measure(self, workload: str, path: str, timeout: float) -> Outcome:
        self._worker.call(PREPARE_SECONDS, _prepare, workload)
        try:
            return Outcome(*self._worker.call(timeout, _trial, workload, path))
        except TaskFailed as error:
            return Outcome(None, str(error))

    def close(self) -> None:
        self._worker.close()


@derived_object
class Runner(PyRunner):
    def __init__(self, station: Station, workload: str, timeout: float) -> None:
        self.station, self.workload, self.timeout = station, workload, timeout

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        return [self._run_one(str(item.artifact_path)) for item in runner_inputs]

    def _run_one(self, path: str) -> RunnerFuture:
        seconds, error = self.station.measure(self.workload, path, self.timeout)
        return LocalRunnerFuture(None, error) if error else LocalRunnerFuture([seconds], None)


@functools.lru_cache(maxsize=1)
def _tensors(workload: str) -> tuple[Any, Any]:
    from tirsched._measure.checker import Checker
    from tirsched._measure.subjects import subject_for
    from tirsched._measure.timing import Rotation

    subject = subject_for(parse_workload(workload))
    checker = Checker(subject)
    return checker, Rotation(subject, checker)


def _prepare(workload: str) -> None:
    _tensors(workload)


def _trial(workload: str, path: str) -> tuple[float | None, str | None]:
    from tirsched._measure.checker import WrongResult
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
