"""A MetaSchedule runner that checks each result, then times it with a cold cache."""

import platform
from abc import ABC, abstractmethod
from typing import NamedTuple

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

PREPARE_SECONDS = 300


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
    def measure(self, specimen: str, path: str, timeout: float) -> Outcome:
        """Raises for a failure that is not the library's, such as too little memory."""

    @abstractmethod
    def close(self) -> None: ...


class LocalGpu(Station):
    def __init__(self, machine: Machine) -> None:
        self.machine, self._worker = machine, Worker(fragile=True)

    def measure(self, specimen: str, path: str, timeout: float) -> Outcome:
        self._worker.call(PREPARE_SECONDS, _prepare, specimen)
        try:
            return Outcome(*self._worker.call(timeout, _trial, specimen, path))
        except TaskFailed as error:
            return Outcome(None, str(error))

    def close(self) -> None:
        self._worker.close()


@derived_object
class Runner(PyRunner):
    def __init__(self, station: Station, specimen: str, timeout: float) -> None:
        self.station, self.specimen, self.timeout = station, specimen, timeout

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        return [self._run_one(str(item.artifact_path)) for item in runner_inputs]

    def _run_one(self, path: str) -> RunnerFuture:
        seconds, error = self.station.measure(self.specimen, path, self.timeout)
        return LocalRunnerFuture(None, error) if error else LocalRunnerFuture([seconds], None)


def _prepare(specimen: str) -> None:
    from tirsched._tuning import trial  # only the worker needs PyTorch

    trial.bench_for(specimen)


def _trial(specimen: str, path: str) -> tuple[float | None, str | None]:
    from tirsched._tuning import trial

    return trial.run(specimen, path)
