"""Tunes workloads into a log folder."""

import math
import os
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path

import tvm
from tqdm import tqdm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched._logs.folder import FAILED_SECONDS, PathLike
from tirsched._logs.reader import read_records
from tirsched._logs.writer import LogWriter, writing
from tirsched._targets import target_for
from tirsched._toolchain import require_host_compiler
from tirsched._tuning.builder import Builder
from tirsched._tuning.remote import Servers, tracker_address
from tirsched._tuning.runner import LocalGpu, Machine, Runner, Station, this_machine
from tirsched._tuning.tasks import Task, Tunable, parse_tunable, tasks_of
from tirsched._tuning.worker import Worker
from tirsched._workload import Model, Workload
from tirsched.schedules._space import with_choices
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.targets import with_sms

_MAX_BUILDERS = 16
_FAILED = 1e10
_Build = Future[list[ms.builder.BuilderResult]]
_Builds = dict[str, _Build]  # by encoded configuration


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
    require_host_compiler()
    machine = station.machine
    tasks = [task for s in sources for task in tasks_of(s, _target(s.form, machine))]
    with ExitStack() as stack:
        log = stack.enter_context(writing(logs))
        for arch in sorted({task.case.gpu.arch for task in tasks}):
            log.note_run(_describe_run(arch, machine))
        artifacts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tirsched-")))
        count = min(len(os.sched_getaffinity(0)), _MAX_BUILDERS, trials * len(tasks))
        workers = [stack.enter_context(closing(Worker())) for _ in range(count)]
        for worker in workers:
            worker.wait_ready()
        building, measuring = ThreadPoolExecutor(count), ThreadPoolExecutor(station.width)
        for threads in (building, measuring):
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        session = _Session(log, Builder(workers, artifacts, machine.arch), building, measuring)
        best, started = {}, deque[tuple[Task, _Builds]]()
        for task in [*tasks, None]:
            if task:
                started.append((task, session.start(task, trials)))
            # The next tasks are built while one is measured, enough to keep the cores busy.
            while started and (not task or sum(len(b) for _, b in [*started][1:]) >= 2 * count):
                due, builds = started.popleft()
                best[due.name] = session.finish(
                    due, builds, Runner(station, due.workload.text, timeout)
                )
        return {name: seconds * 1e6 for name, seconds in best.items()}


class _Session:
    def __init__(
        self, log: LogWriter, builder: ms.Builder, building: Executor, measuring: Executor
    ) -> None:
        self._log, self._builder, self._building, self._measuring = (
            log,
            builder,
            building,
            measuring,
        )
        self._started: set[tuple[str, int]] = set()
        self._known: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
        for record in sorted(read_records(log.folder), key=lambda record: -record.seconds):
            self._known[record.problem, record.arch][record.config] = record.seconds

    def start(self, task: Task, trials: int) -> _Builds:
        """Begins to build the candidates that have no record."""
        if task.key in self._started:
            return {}
        self._started.add(task.key)
        times = self._known[task.key]
        if _best(times) is None:  # when everything failed, the machine was probably at fault
            times.clear()
        func, problem = task.workload.func(), encode(task.measured.problem)
        inputs = {
            config: ms.builder.BuilderInput(with_choices(func, {problem: config}).mod, task.target)
            for config in task.candidates()[:trials]
            if config not in times
        }
        return {c: self._building.submit(self._builder.build, [one]) for c, one in inputs.items()}

    def finish(self, task: Task, builds: _Builds, runner: ms.Runner) -> float:
        times, failed = self._known[task.key], 0
        stored = ms.database.Workload(tvm.IRModule({"main": task.func}))
        runs = {self._measuring.submit(_run, runner, built): c for c, built in builds.items()}
        stops = []
        # Where the output goes to a file, it gets the first line and the last.
        pause = 0.1 if sys.stderr.isatty() else math.inf
        with tqdm(total=len(runs), desc=task.name, unit="trial", mininterval=pause) as bar:
            for run in (run for run in as_completed(runs) if not run.cancelled()):
                if stop := run.exception():  # trials that other GPUs are finishing still count
                    stops.append(stop)
                    for waiting in runs:
                        waiting.cancel()
                    continue
                times[runs[run]], error = run.result()
                self._record(task, stored, runs[run], times[runs[run]])
                if error:
                    failed += 1
                    tqdm.write(
                        f"trial {bar.n + 1} failed: {error.strip().splitlines()[0]}", sys.stderr
                    )
                best_so_far = f"best {(_best(times) or math.nan) * 1e6:.2f} us"
                bar.set_postfix_str(f"{best_so_far}, {failed} failed", refresh=False)
                bar.update()
        if stops:
            raise stops[0]
        if (best := _best(times)) is None:
            raise RuntimeError(f"{task.name}: every trial in {self._log.folder} failed")
        return best

    def _record(
        self, task: Task, stored: ms.database.Workload, config: str, seconds: float
    ) -> None:
        trace = with_choices(task.func, {task.key[0]: config}).trace
        # No argument list: MetaSchedule cannot describe a workspace's symbolic size.
        target = with_sms(task.target, None)
        self._log.add(ms.database.TuningRecord(trace, stored, [seconds], target, []))


def _best(times: dict[str, float]) -> float | None:
    return min((seconds for seconds in times.values() if seconds < FAILED_SECONDS), default=None)


def _run(runner: ms.Runner, built: _Build) -> tuple[float, str | None]:
    (library,) = built.result()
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
