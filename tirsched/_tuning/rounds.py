"""Builds, measures and records rounds of trials."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, as_completed

import tvm
from tqdm import tqdm
from tvm.s_tir import meta_schedule as ms

from tirsched._logs.folder import FAILED_SECONDS
from tirsched._logs.reader import read_records
from tirsched._logs.writer import LogWriter
from tirsched._tuning.tasks import Task
from tirsched.schedules._space import with_choices
from tirsched.schedules.core.targets import with_sms

_FAILED = 1e10
_Build = Future[list[ms.builder.BuilderResult]]
_Builds = dict[str, _Build]  # by encoded configuration


class Rounds:
    """`ahead` builds are kept waiting while a task is measured, so that the cores stay busy."""

    def __init__(
        self,
        log: LogWriter,
        builder: ms.Builder,
        runner_for: Callable[[Task], ms.Runner],
        threads: tuple[Executor, Executor],
        ahead: int,
    ) -> None:
        self._log, self._builder, self._runner_for = log, builder, runner_for
        (self._building, self._measuring), self._ahead = threads, ahead
        self._known: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
        for record in sorted(read_records(log.folder), key=lambda record: -record.seconds):
            self._known[record.problem, record.arch][record.config] = record.seconds
        for times in self._known.values():
            if _best(times) is None:  # when everything failed, the machine was probably at fault
                times.clear()

    def times(self, task: Task) -> dict[str, float]:
        """Of the trials that did not fail, the quickest first."""
        ranked = sorted(self._known[task.key].items(), key=lambda trial: trial[1])
        return {config: seconds for config, seconds in ranked if seconds < FAILED_SECONDS}

    def run(self, counts: Mapping[Task, int], order: Callable[[Task], list[str]]) -> None:
        """Brings each task's trials up to its count. The incumbent is always among them."""
        started = deque[tuple[Task, _Builds]]()
        for task in [*{task.key: task for task in counts}.values(), None]:
            if task and (configs := self._missing(task, counts[task], order)):
                started.append((task, self._start(task, configs)))
            while started and (not task or sum(len(b) for _, b in [*started][1:]) >= self._ahead):
                self._finish(*started.popleft())

    def _missing(self, task: Task, count: int, order: Callable[[Task], list[str]]) -> list[str]:
        held, incumbent = self._known[task.key], task.specimen.incumbent
        room = max(count - len(held), incumbent not in held)
        wanted = dict.fromkeys([incumbent, *order(task)]) if room else {}
        return [config for config in wanted if config not in held][:room]

    def _start(self, task: Task, configs: list[str]) -> _Builds:
        func, problem = task.specimen.func(), task.specimen.problem
        inputs = {
            config: ms.builder.BuilderInput(with_choices(func, {problem: config}).mod, task.target)
            for config in configs
        }
        return {c: self._building.submit(self._builder.build, [one]) for c, one in inputs.items()}

    def _finish(self, task: Task, builds: _Builds) -> None:
        runner = self._runner_for(task)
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
