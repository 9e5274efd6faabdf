"""Tunes workloads into a log folder."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched._logs.folder import FAILED_SECONDS, PathLike
from tirsched._logs.reader import read_records
from tirsched._logs.writer import LogWriter, writing
from tirsched._targets import target_for
from tirsched._tuning.builder import Builder
from tirsched._tuning.progress import Progress
from tirsched._tuning.remote import Servers, tracker_address
from tirsched._tuning.runner import LocalGpu, Machine, Runner, Station, this_machine
from tirsched._tuning.tasks import Task, Tunable, parse_tunable, tasks_of
from tirsched._tuning.worker import Worker
from tirsched._workload import Model, Workload
from tirsched.schedules._hardware import with_sms
from tirsched.schedules._rule import encode
from tirsched.schedules._space import with_choices

_MAX_BUILDERS = 16
_FAILED = 1e10


def tune(
    workloads: Tunable | Iterable[Tunable],
    logs: PathLike,
    *,
    trials: int = 32,
    timeout: float = 20.0,
    tracker: str | None = None,
    key: str = "tirsched",
) -> dict[str, float]:
    """Measures each kernel's best `trials` candidates, and appends them to `logs`.

    Each of `workloads` is a workload's text, an IRModule, or the path of one in a `.json` file.
    They run on this GPU, or on the servers that the RPC `tracker` ("host:port") has under `key`.
    Candidates that `logs` already holds are not measured again, and one that runs for `timeout`
    seconds is dropped. Returns each kernel's best time in microseconds.
    """
    if isinstance(workloads, str | tvm.IRModule) or not isinstance(workloads, Iterable):
        workloads = [workloads]
    sources = [parse_tunable(given) for given in workloads]
    if not isinstance(trials, int) or trials < 1:
        raise ValueError(f"trials must be an integer of at least 1, got {trials!r}")
    if not 0 < timeout <= 86400:
        raise ValueError(f"timeout must be above 0 and at most 86400 seconds, got {timeout!r}")
    with closing(_station(tracker, key)) as station:
        return tune_at(station, sources, Path(logs), trials, timeout)


def _station(tracker: str | None, key: str) -> Station:
    if tracker is None:
        return LocalGpu(this_machine("tuning"))
    return Servers(tracker_address(tracker, key), key)


def tune_at(
    station: Station, sources: Sequence[Workload | Model], logs: Path, trials: int, timeout: float
) -> dict[str, float]:
    machine = station.machine
    tasks = [task for s in sources for task in tasks_of(s, _target(s.form, machine))]
    with ExitStack() as stack:
        log = stack.enter_context(writing(logs))
        for arch in sorted({task.case.gpu.arch for task in tasks}):
            log.note_run(_describe_run(arch, machine))
        artifacts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tirsched-")))
        count = min(len(os.sched_getaffinity(0)), _MAX_BUILDERS, trials)
        builders = [stack.enter_context(closing(Worker())) for _ in range(count)]
        for worker in builders:
            worker.wait_ready()
        threads = ThreadPoolExecutor(station.width)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        builder, batch = Builder(builders, artifacts, machine.arch), 2 * max(count, station.width)
        session = _Session(log, builder, station, threads, batch, timeout)
        return {task.name: session.tune(task, trials) * 1e6 for task in tasks}


class _Session:
    def __init__(
        self,
        log: LogWriter,
        builder: ms.Builder,
        station: Station,
        threads: ThreadPoolExecutor,
        batch: int,
        timeout: float,
    ) -> None:
        self._log, self._builder, self._station = log, builder, station
        self._threads, self._batch, self._timeout = threads, batch, timeout
        self._known: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
        for record in sorted(read_records(log.folder), key=lambda record: -record.seconds):
            self._known[record.problem, record.arch][record.config] = record.seconds

    def tune(self, task: Task, trials: int) -> float:
        times = self._known[task.key]
        if _best(times) is None:  # when everything failed, the machine was probably at fault
            times.clear()
        configs = [config for config in task.candidates()[:trials] if config not in times]
        stored = ms.database.Workload(tvm.IRModule({"main": task.func}))
        runner = Runner(self._station, task.workload.text, self._timeout)
        progress = Progress(task.name, len(configs))
        for first in range(0, len(configs), self._batch):
            batch = configs[first : first + self._batch]
            runs = {
                self._threads.submit(_run, runner, library): config
                for config, library in zip(batch, self._build(task, batch), strict=True)
            }
            stops = []
            for run in as_completed(runs):
                if stop := run.exception():  # trials that other GPUs are finishing still count
                    stops.append(stop)
                    continue
                times[runs[run]], error = run.result()
                self._record(task, stored, runs[run], times[runs[run]])
                progress.advance(_best(times), error)
            if stops:
                raise stops[0]
        if (best := _best(times)) is None:
            raise RuntimeError(f"{task.name}: every trial in {self._log.folder} failed")
        return best

    def _build(self, task: Task, configs: list[str]) -> list[ms.builder.BuilderResult]:
        func, problem = task.workload.func(), encode(task.measured.problem)
        candidates = [with_choices(func, {problem: config}).mod for config in configs]
        return self._builder.build([ms.builder.BuilderInput(c, task.target) for c in candidates])

    def _record(
        self, task: Task, stored: ms.database.Workload, config: str, seconds: float
    ) -> None:
        trace = with_choices(task.func, {task.key[0]: config}).trace
        # No argument list: MetaSchedule cannot describe a workspace's symbolic size.
        target = with_sms(task.target, None)
        self._log.add(ms.database.TuningRecord(trace, stored, [seconds], target, []))


def _best(times: dict[str, float]) -> float | None:
    return min((seconds for seconds in times.values() if seconds < FAILED_SECONDS), default=None)


def _run(runner: ms.Runner, library: ms.builder.BuilderResult) -> tuple[float, str | None]:
    if library.error_msg:
        return _FAILED, str(library.error_msg)
    (future,) = runner.run([ms.runner.RunnerInput(library.artifact_path, "cuda", [])])
    result = future.result()
    return (
        (_FAILED, str(result.error_msg)) if result.error_msg else (float(result.run_secs[0]), None)
    )


def _target(form: str | None, machine: Machine) -> Target:
    if form and machine.arch != 80:
        return target_for(form)
    return with_sms(Target(machine.target), machine.sms)


def _describe_run(arch: int, machine: Machine) -> dict[str, str]:
    run = {"arch": f"sm_{arch}", "gpu": machine.gpu, "tvm": tvm.__version__, "cuda": machine.cuda}
    if arch != machine.arch:
        run["note"] = f"sm_{arch} schedules ranked on an sm_{machine.arch} GPU; not sm_{arch} times"
    return run
