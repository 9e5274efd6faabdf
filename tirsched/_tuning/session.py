"""Tunes workloads into a log folder."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched._logs.folder import FAILED_SECONDS, PathLike
from tirsched._logs.reader import read_records
from tirsched._logs.writer import LogWriter, writing
from tirsched._measure import require_torch
from tirsched._plan import plan
from tirsched._targets import present_arch, present_gpu, require_gpu, target_for
from tirsched._toolchain import cuda_version
from tirsched._tuning.builder import Builder
from tirsched._tuning.progress import Progress
from tirsched._tuning.runner import Runner
from tirsched._tuning.worker import Worker
from tirsched._workload import Workload, parse_workload
from tirsched.schedules._rule import encode, no_logs
from tirsched.schedules._space import with_choices

_MAX_BUILDERS = 16
_FAILED = 1e10


def tune(
    workloads: str | Iterable[str], logs: PathLike, *, trials: int = 32, timeout: float = 20.0
) -> dict[str, float]:
    """Measures each workload's best `trials` candidates on this GPU, and appends them to `logs`.

    Candidates that `logs` already holds are not measured again, and one that runs for `timeout`
    seconds is dropped. Returns each workload's best time in microseconds.
    """
    parsed = [parse_workload(w) for w in ([workloads] if isinstance(workloads, str) else workloads)]
    for workload in parsed:
        workload.require_sizes()
    if not isinstance(trials, int) or trials < 1:
        raise ValueError(f"trials must be an integer of at least 1, got {trials!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, got {timeout!r}")
    require_gpu("tuning")
    require_torch("tuning")
    with ExitStack() as stack:
        log = stack.enter_context(writing(Path(logs)))
        artifacts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tirsched-")))
        count = min(len(os.sched_getaffinity(0)), _MAX_BUILDERS, trials)
        builders = [stack.enter_context(closing(Worker())) for _ in range(count)]
        measurer = stack.enter_context(closing(Worker(fragile=True)))
        for worker in (*builders, measurer):
            worker.wait_ready()
        session = _Session(
            log, Builder(builders, artifacts, present_arch()), measurer, 2 * count, timeout
        )
        return {workload.text: session.tune(workload, trials) * 1e6 for workload in parsed}


@dataclass(frozen=True)
class _Session:
    log: LogWriter
    builder: ms.Builder
    measurer: Worker
    batch: int
    timeout: float

    def tune(self, workload: Workload, trials: int) -> float:
        func, target = workload.func(), target_for(workload.form)
        case = plan(func, target, no_logs).choices[0].branch.case
        problem, arch = encode(case.problem), case.gpu.arch
        self.log.note_run(_describe_run(arch))
        known = [r for r in read_records(self.log.folder) if (r.problem, r.arch) == (problem, arch)]
        times, tried = [record.seconds for record in known], {record.config for record in known}
        configs = [c for c in map(encode, case.candidates()[:trials]) if c not in tried]

        stored = ms.database.Workload(tvm.IRModule({"main": func}))
        runner = Runner(self.measurer, workload.text, self.timeout)
        progress = Progress(workload.text, len(configs))
        for first in range(0, len(configs), self.batch):
            batch = [with_choices(func, {problem: c}) for c in configs[first : first + self.batch]]
            built = self.builder.build([ms.builder.BuilderInput(s.mod, target) for s in batch])
            for sch, library in zip(batch, built, strict=True):
                seconds, error = _run(runner, library)
                self._record(sch, stored, seconds, target)
                times.append(seconds)
                progress.advance(min(times) if min(times) < FAILED_SECONDS else None, error)
        if min(times) >= FAILED_SECONDS:
            raise RuntimeError(f"{workload.text}: every trial in {self.log.folder} failed")
        return min(times)

    def _record(
        self, sch: s_tir.Schedule, workload: ms.database.Workload, seconds: float, target: Target
    ) -> None:
        # No argument list: MetaSchedule cannot describe a workspace's symbolic size.
        self.log.add(ms.database.TuningRecord(sch.trace, workload, [seconds], target, []))


def _run(runner: ms.Runner, library: ms.builder.BuilderResult) -> tuple[float, str | None]:
    if library.error_msg:
        return _FAILED, str(library.error_msg)
    (future,) = runner.run([ms.runner.RunnerInput(library.artifact_path, "cuda", [])])
    result = future.result()
    return (
        (_FAILED, str(result.error_msg)) if result.error_msg else (float(result.run_secs[0]), None)
    )


def _describe_run(arch: int) -> dict[str, str]:
    run = {
        "arch": f"sm_{arch}",
        "gpu": str(present_gpu()),
        "tvm": tvm.__version__,
        "cuda": cuda_version(),
    }
    if arch != present_arch():
        run["note"] = (
            f"sm_{arch} schedules ranked on an sm_{present_arch()} GPU; not sm_{arch} times"
        )
    return run
