"""What there is to tune in a workload or a module."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
from tvm import tirx
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._plan import plan
from tirsched._report import kernels_of
from tirsched._workload import Model, Workload, is_model, parse_model, parse_workload, workload_of
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.case import Case
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose

Tunable: TypeAlias = PathLike | tvm.IRModule


@dataclass(frozen=True)
class Task:
    """`workload` is built and measured, and the result is recorded for `func`'s `case`."""

    name: str
    func: tirx.PrimFunc
    case: Case[Any]
    workload: Workload
    measured: Case[Any]
    target: Target

    @property
    def key(self) -> tuple[str, int]:
        return encode(self.case.problem), self.case.gpu.arch

    def candidates(self) -> list[str]:
        return [encode(config) for config in self.case.candidates() if self.measured.fits(config)]


def parse_tunable(given: Tunable) -> Workload | Model:
    if isinstance(given, tvm.IRModule):
        return Model(given, None)
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"workloads must be texts, paths or IRModules, got {type(given).__name__}")
    if isinstance(given, os.PathLike) or is_model(given):
        return parse_model(os.fspath(given))
    workload = parse_workload(given)
    workload.require_sizes()
    return workload


def tasks_of(source: Workload | Model, target: Target) -> list[Task]:
    if isinstance(source, Workload):
        case = _case_of(source, target)
        return [Task(source.text, source.func(), case, source, case, target)]
    tasks: dict[tuple[str, int], Task] = {}
    for name, func in kernels_of(source.module, target).items():
        for task in _tasks_in(name, func, target):
            tasks.setdefault(task.key, task)
    if not tasks:
        raise ValueError("the module has no function to tune; `tirsched show` says why")
    return list(tasks.values())


def _tasks_in(name: str, func: tirx.PrimFunc, target: Target) -> Iterator[Task]:
    if func.attrs.get("tirx.is_scheduled"):
        return
    seen = set()
    for case in (choice.branch.case for choice in choose(rules_with(), func, target)):
        if (stand_in := case.stand_in()) is None:
            continue
        try:
            workload = workload_of(*stand_in)
            measured = _case_of(workload, target)
            if not case.is_measured_by(measured):
                raise ValueError(
                    "no kernel of tir_kernels has operands like these to measure it on"
                )
        except ValueError as error:
            warnings.warn(
                f"{name}: {encode(case.problem)} keeps its default: {error}", stacklevel=2
            )
            continue
        if workload.text not in seen:  # attention has a spare kernel for a call without keys
            seen.add(workload.text)
            yield Task(f"{name} as {workload.text}", func, case, workload, measured, target)


def _case_of(workload: Workload, target: Target) -> Case[Any]:
    return plan(workload.func(), target, no_logs).choices[0].branch.case
