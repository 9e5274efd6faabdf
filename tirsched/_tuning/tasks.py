"""What there is to tune in a workload or a module."""

import os
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import tvm
from tvm import tirx
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._pipeline import into_kernels
from tirsched._plan import plan
from tirsched._report import calls_in, kernels_in_module
from tirsched._tuning.specimen import Specimen, at_typical_sizes
from tirsched._workload import Model, Workload, is_model, parse_model, parse_workload, workload_of
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.case import Case, distance
from tirsched.schedules.core.choice import Choice, Lookup, no_logs, pinned
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import choose

Tunable: TypeAlias = PathLike | tvm.IRModule


@dataclass(frozen=True, eq=False)
class Task:
    """`specimen` is built and measured, and the result is recorded for `func`'s `case`."""

    name: str
    func: tirx.PrimFunc
    case: Case[Any]
    specimen: Specimen
    measured: Case[Any]
    target: Target
    # Calls by each Relax function, with the kernel's place among its function's, from the last.
    calls: Counter[tuple[str, int]] = field(default_factory=Counter)

    @property
    def key(self) -> tuple[str, int]:
        return encode(self.case.problem), self.case.gpu.arch

    def shortlist(self) -> list[str]:
        """The incumbent, and then the others in the time model's order."""
        return [*dict.fromkeys([self.specimen.incumbent, *map(encode, self._candidates())])]

    def around(self, best: str) -> list[str]:
        centre = self.case.decode(best)
        return [*map(encode, sorted(self._candidates(), key=partial(distance, centre)))]

    def _candidates(self) -> list[Any]:
        return [config for config in self.case.candidates() if self.measured.fits(config)]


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


def tasks_of(source: Workload | Model, target: Target, lookup: Lookup = no_logs) -> list[Task]:
    """`lookup` decides the incumbents."""
    if isinstance(source, Workload):
        choice = plan(source.func(), target, lookup).choices[0]
        return [_task(source.text, source.func(), choice, source.text, choice.branch.case, target)]
    tasks: dict[tuple[str, int], Task] = {}
    fused = into_kernels(target)(source.module)
    calls = {entry: Counter(names) for entry, names in calls_in(fused).items()}
    for name, func in kernels_in_module(fused).items():
        for place, task in reversed([*enumerate(_tasks_in(name, func, target, lookup)[::-1])]):
            own = {(entry, place): counts[name] for entry, counts in calls.items() if counts[name]}
            tasks.setdefault(task.key, task).calls.update(own)
    if not tasks:
        raise ValueError("the module has no function to tune; `tirsched show` says why")
    return list(tasks.values())


def _tasks_in(name: str, func: tirx.PrimFunc, target: Target, lookup: Lookup) -> list[Task]:
    if func.attrs.get("tirx.is_scheduled"):
        return []
    tasks: dict[str, Task] = {}  # by what is measured: attention has a spare kernel for no keys
    for choice in choose(rules_with(lookup), func, target):
        try:
            if found := _measurable(func, choice, target):
                source, shown, measured = found
                task = _task(f"{name} as {shown}", func, choice, source, measured, target)
                tasks.setdefault(shown, task)
        except ValueError as error:
            problem = encode(choice.branch.case.problem)
            warnings.warn(f"{name}: {problem} keeps its default: {error}", stacklevel=2)
    return [*tasks.values()]


def _measurable(
    func: tirx.PrimFunc, choice: Choice, target: Target
) -> tuple[str, str, Case[Any]] | None:
    """A specimen's source, its name and its case: of the function itself, or of a stand-in."""
    case = choice.branch.case
    lookup = _pinned_at_any_batch(choice)  # which may decide the family
    if (fixed := at_typical_sizes(func, case)) is not None:
        measured = plan(fixed, target, lookup).choices[0].branch.case
        if type(measured) is type(case) and measured.fits(choice.config):
            return tvm.ir.save_json(fixed), encode(case.problem), measured
    if (stand_in := case.stand_in()) is None:
        return None
    workload = workload_of(*stand_in)
    measured = plan(workload.func(), target, lookup).choices[0].branch.case
    if not (case.is_measured_by(measured) and measured.fits(choice.config)):
        raise ValueError("no kernel of tir_kernels has operands like these to measure it on")
    return workload.text, workload.text, measured


def _pinned_at_any_batch(choice: Choice) -> Lookup:
    """A symbolic batch is measured at a typical size."""
    unsized = partial(re.sub, r"batch=\d+", "batch")
    own = pinned({unsized(encode(choice.branch.case.problem)): encode(choice.config)})
    return lambda problem, arch: own(unsized(problem), arch)


def _task(
    name: str, func: tirx.PrimFunc, choice: Choice, source: str, measured: Case[Any], target: Target
) -> Task:
    specimen = Specimen(source, str(target), encode(measured.problem), encode(choice.config))
    return Task(name, func, choice.branch.case, specimen, measured, target)
