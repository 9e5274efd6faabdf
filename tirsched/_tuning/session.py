"""Tunes workloads into a log folder."""

import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._logs.reader import lookup_before_tuning
from tirsched._logs.writer import writing
from tirsched._targets import target_for
from tirsched._toolchain import require_host_compiler
from tirsched._tuning.budget import LEAST_TRIALS, allotted, table
from tirsched._tuning.builder import builders, worker_count
from tirsched._tuning.remote import Servers, tracker_address
from tirsched._tuning.rounds import Rounds
from tirsched._tuning.runner import LocalGpu, Machine, Runner, Station, this_machine
from tirsched._tuning.tasks import Task, Tunable, parse_tunable, tasks_of
from tirsched._workload import Model, Workload
from tirsched.schedules.core.targets import with_sms


def tune(
    workloads: Tunable | Iterable[Tunable],
    logs: PathLike,
    *,
    trials: int = 32,
    timeout: float = 20.0,
    tracker: str | None = None,
    key: str = "tirsched",
) -> dict[str, float]:
    """Measures up to `trials` candidates of each kernel, and appends them to `logs`.

    Each of `workloads` is a workload's text, an IRModule, or the path of one in a `.json` file.
    They run on this GPU, or on the servers that the RPC `tracker` ("host:port") has under `key`.
    Candidates that `logs` already holds are not measured again, and one that runs for `timeout`
    seconds is dropped. Returns each kernel's best time in microseconds.
    """
    if isinstance(workloads, str | tvm.IRModule) or not isinstance(workloads, Iterable):
        workloads = [workloads]
    sources = [parse_tunable(given) for given in workloads]
    _require_budget(trials, timeout)
    with closing(_station_at(tracker, key)) as station:
        times = tune_at(station, sources, Path(logs), trials, timeout)
    return {task.name: min(own.values()) * 1e6 for task, own in times.items()}


def _require_budget(trials: int, timeout: float) -> None:
    if not isinstance(trials, int) or trials < 1:
        raise ValueError(f"trials must be an integer of at least 1, got {trials!r}")
    if not 0 < timeout <= 86400:
        raise ValueError(f"timeout must be above 0 and at most 86400 seconds, got {timeout!r}")


def _station_at(tracker: str | None, key: str) -> Station:
    if tracker is None:
        return LocalGpu(this_machine("tuning"))
    return Servers(tracker_address(tracker, key), key)


def tune_at(
    station: Station, sources: Sequence[Workload | Model], logs: Path, trials: int, timeout: float
) -> dict[Task, dict[str, float]]:
    """Each task's seconds, by configuration."""
    require_host_compiler()
    machine, lookup = station.machine, lookup_before_tuning(logs)
    tasks = [task for s in sources for task in tasks_of(s, _target(s.form, machine), lookup)]
    with ExitStack() as stack:
        log = stack.enter_context(writing(logs))
        for arch in sorted({task.case.gpu.arch for task in tasks}):
            log.note_run(describe_run(arch, machine))
        count = worker_count(trials * len(tasks))
        builder, building = stack.enter_context(builders(count, machine.arch))
        measuring = ThreadPoolExecutor(station.width)
        stack.callback(measuring.shutdown, wait=False, cancel_futures=True)

        def runner_for(task: Task) -> ms.Runner:
            return Runner(station, task.specimen.text, timeout)

        rounds = Rounds(log, builder, runner_for, (building, measuring), 2 * count)
        _search(rounds, tasks, trials, logs)
        return {task: rounds.times(task) for task in tasks}


def _search(rounds: Rounds, tasks: list[Task], trials: int, logs: Path) -> None:
    def best(task: Task) -> tuple[str, float]:
        if not (times := rounds.times(task)):
            raise RuntimeError(f"{task.name}: every trial in {logs} failed")
        return next(iter(times.items()))

    called = [task for task in tasks if task.calls]
    rounds.run(dict.fromkeys(called, 1), Task.shortlist)
    rounds.run({task: trials for task in called if not rounds.times(task)}, Task.shortlist)
    before = {t: rounds.times(t).get(t.specimen.incumbent) or best(t)[1] for t in called}
    counts = allotted(tasks, before, trials)
    rounds.run({t: max(n // 2, min(n, LEAST_TRIALS)) for t, n in counts.items()}, Task.shortlist)
    rounds.run(counts, lambda t: t.around(best(t)[0]) if rounds.times(t) else t.shortlist())
    after = {task: best(task)[1] for task in tasks}
    if called:
        print(table(before, after), file=sys.stderr)


def _target(form: str | None, machine: Machine) -> Target:
    if form and machine.arch != 80:
        return target_for(form)
    return with_sms(Target(machine.target), machine.sms)


def describe_run(arch: int, machine: Machine) -> dict[str, str]:
    run = {"arch": f"sm_{arch}", "gpu": machine.gpu, "tvm": tvm.__version__, "cuda": machine.cuda}
    if arch != machine.arch:
        run["note"] = f"sm_{arch} schedules ranked on an sm_{machine.arch} GPU; not sm_{arch} times"
    return run
