"""Measures a GPU, and writes the constants that make its defaults."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tirsched._logs.constants import write_constants
from tirsched._logs.folder import PathLike
from tirsched._tuning.fitting import Sample, fitted, regret
from tirsched._tuning.runner import Station
from tirsched._tuning.session import require_budget, station_at, tune_at
from tirsched._workload import parse_workload

_FOLDS = 3
_WEIGHTS = ((1536, 896), (3584, 3584), (2560, 10240), (18944, 3584))
_ATTENTION = "attention:batch={},q_len={},kv_len={},heads={},kv_heads={},dim={},causal={}"
WORKLOADS = [
    *(f"gemv:m={m},n={n},k={k}" for m, (n, k) in zip((1, 4, 2, 1), _WEIGHTS, strict=True)),
    *(f"gemv_q4:m={m},n={n},k={k}" for m, (n, k) in zip((1, 1, 4, 8), _WEIGHTS, strict=True)),
    *(f"gemm:m={m},n={n},k={k}" for m, (n, k) in itertools.product((48, 200, 700, 2500), _WEIGHTS)),
    *(f"gemm_int4:m={m},n=3584,k=3584" for m in (32, 256)),
    *(
        _ATTENTION.format(*sizes)
        for sizes in (
            (16, 200, 200, 12, 12, 64, 0),
            (2, 1500, 1500, 20, 20, 64, 0),
            (4, 1000, 1000, 32, 32, 96, 1),
            (8, 300, 300, 28, 4, 128, 1),
            (1, 3000, 3000, 24, 8, 128, 1),
            (2, 2000, 2000, 8, 4, 256, 1),
            (1, 1, 6000, 28, 4, 128, 0),
            (24, 1, 1500, 24, 8, 128, 0),
            (6, 1, 3000, 14, 2, 64, 0),
            (4, 8, 2000, 32, 8, 128, 1),
        )
    ),
]


class Calibration(NamedTuple):
    """How much slower the model's first choice is than the best candidate that was measured."""

    before: float
    after: float  # each workload's by a fit to the others alone
    constants: dict[str, float]  # empty if the fit does no better


def calibrate(
    logs: PathLike,
    *,
    trials: int = 10,
    timeout: float = 20.0,
    tracker: str | None = None,
    key: str = "tirsched",
) -> Calibration:
    """Tunes a fixed set of workloads into `logs`, and fits the time models to them.

    Whatever is given `logs` then ranks by those constants. The options are those of `tune`.
    """
    require_budget(trials, timeout)
    if trials < _FOLDS:
        raise ValueError(f"trials must be at least {_FOLDS} to calibrate, got {trials}")
    with closing(station_at(tracker, key)) as station:
        return calibrate_at(station, WORKLOADS, Path(logs), trials, timeout)


def calibrate_at(
    station: Station, workloads: Sequence[str], logs: Path, trials: int, timeout: float
) -> Calibration:
    samples = []
    for task, times in tune_at(
        station, [*map(parse_workload, workloads)], logs, trials, timeout
    ).items():
        legal = ((task.case.decode(config), seconds * 1e6) for config, seconds in times.items())
        # Were the quickest first, a model that cannot tell them apart would seem right.
        in_order = sorted((pair for pair in legal if pair[0]), key=lambda pair: repr(pair[0]))
        samples.append(Sample(task.case, in_order))
    result = calibration_of(samples)
    write_constants(logs, samples[0].case.gpu.arch, result.constants)
    return result


def calibration_of(samples: Sequence[Sample]) -> Calibration:
    before, held_out = regret(samples, {}), 1.0
    for fold in range(_FOLDS):
        own = samples[fold::_FOLDS]
        others = [sample for at, sample in enumerate(samples) if at % _FOLDS != fold]
        held_out *= (1 + regret(own, fitted(others))) ** (len(own) / len(samples))
    after = held_out - 1
    return Calibration(before, after, fitted(samples) if after < before else {})
