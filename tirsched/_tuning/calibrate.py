"""Measures a GPU, and writes the constants that make its defaults."""

import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import tvm
from tqdm import tqdm
from tvm.target import Target

from tirsched._logs.constants import read_constants, write_constants
from tirsched._logs.folder import PathLike
from tirsched._logs.writer import writing
from tirsched._toolchain import require_host_compiler
from tirsched._tuning.builder import builders, worker_count
from tirsched._tuning.fitting import Calibration, Sample, calibration_of
from tirsched._tuning.probes import Point, Probe, groups_of, library_of, probes
from tirsched._tuning.runner import Machine, this_machine
from tirsched._tuning.session import describe_run

_LEAST_TRIALS = 3
Timer = Callable[[Point, Sequence[str]], list[float]]  # each library's microseconds at a point


def calibrate(logs: PathLike, *, trials: int = 7) -> Calibration:
    """Times a fixed set of kernels on this GPU, and writes the fitted constants into `logs`.

    Whatever is given `logs` then ranks by them. Each size gets at least `trials` candidates.
    """
    if not isinstance(trials, int) or trials < _LEAST_TRIALS:
        raise ValueError(f"trials must be an integer of at least {_LEAST_TRIALS}, got {trials!r}")
    return calibrate_on(this_machine("calibrating"), _times_us, probes(), Path(logs), trials)


def calibrate_on(
    machine: Machine, timer: Timer, wanted: Iterable[Probe], logs: Path, trials: int
) -> Calibration:
    require_host_compiler()
    read_constants(logs)  # a damaged file is refused before anything is timed
    with writing(logs) as log:
        log.note_run(describe_run(machine.arch, machine))
        result = calibration_of(_measured(machine, timer, wanted, trials))
        write_constants(logs, machine.arch, result.constants)
    return result


def _measured(machine: Machine, timer: Timer, wanted: Iterable[Probe], trials: int) -> list[Sample]:
    target, samples = Target(machine.target), []
    with builders(worker_count(sys.maxsize), machine.arch) as (builder, threads):
        started = [
            (group, [threads.submit(builder.built, library_of, k, target) for k in group.kernels])
            for probe in wanted
            for group in groups_of(probe, target, trials)
        ]
        # Where the output goes to a file, it gets the first line and the last.
        pause = 0.1 if sys.stderr.isatty() else math.inf
        for (points, kernels), builds in tqdm(started, "calibrating", mininterval=pause):
            libraries = zip(kernels, (build.result() for build in builds), strict=True)
            paths = {k.config: str(own.artifact_path) for k, own in libraries if not own.error_msg}
            if not paths:
                raise RuntimeError(f"{points[0].workload.text}: {builds[0].result().error_msg}")
            for point in points:
                times = timer(point, [*paths.values()])
                samples.append(Sample(point.case, [*zip(paths, times, strict=True)]))
    return samples


def _times_us(point: Point, paths: Sequence[str]) -> list[float]:
    """The mean of the two settings in which the tuner times."""
    import torch

    from tirsched._measure.subjects import subject_for
    from tirsched._measure.timing import Rotation

    subject = subject_for(point.workload)
    output = torch.empty(point.shapes[-1], dtype=subject.dtype, device="cuda")
    rotation = Rotation(subject, subject.inputs(), [output])
    libraries = map(tvm.runtime.load_module, paths)
    return [statistics.fmean(rotation.seconds(one["main"])) * 1e6 for one in libraries]
