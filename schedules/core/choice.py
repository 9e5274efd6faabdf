"""A case's configuration: a stored one if any applies, or else the default."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tirsched.schedules.core.calibration import CALIBRATION
from tirsched.schedules.core.case import Branch, Case
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.expr import static
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.log_format import NEAR, encode

_LEAST_SAVING, _LEAST_SAVED_US = 0.05, 1  # for a kernel to be worth its build time


class Stored(NamedTuple):
    config: str
    source: str


# (encoded problem, architecture) to the stored configurations, the preferred first.
Lookup = Callable[[str, int], Sequence[Stored]]


def no_logs(problem: str, arch: int) -> Sequence[Stored]:
    return ()


def pinned(choices: Mapping[str, str]) -> Lookup:
    return lambda problem, _: [Stored(choices[problem], "trace")] if problem in choices else []


def calibrated(gpu: Gpu, lookup: Lookup) -> Gpu:
    found = lookup(CALIBRATION, gpu.arch)
    return replace(gpu, calibration=found[0].config) if found else gpu


@dataclass(frozen=True)
class Choice:
    branch: Branch
    config: Any
    source: str


def stored_choice(branch: Branch, lookup: Lookup) -> Choice | None:
    case, similar = branch.case, [*map(encode, branch.case.similar_problems())]
    for problem in dict.fromkeys([encode(case.problem), *similar]):
        for stored in lookup(problem, case.gpu.arch):
            text = NEAR + stored.config.removeprefix(NEAR) if problem in similar else stored.config
            if (config := case.decode(text)) is not None:
                return Choice(branch, config, stored.source)
            message = f"{stored.source}: skipped, as {stored.config} does not apply"
            warnings.warn(message, stacklevel=1)
    return None


def default_choice(branch: Branch) -> Choice:
    case = branch.case
    candidates = case.candidates()
    if not candidates:
        raise Declined("no configuration fits the GPU")
    for check in case.checks(candidates[0]):
        require(static(check.condition) != 0, "".join(part.value for part in check.message_parts))
    return Choice(branch, candidates[0], "default")


def kernels_for(choices: Sequence[Choice]) -> list[Choice]:
    """Those that a function gets."""
    kept, kernels = _without_spare_kernels(choices), list[Choice]()
    for (kind, is_default), group in itertools.groupby(choices, _kind):
        alike = list(group)
        own = [choice for choice in alike if any(choice is other for other in kept)]
        dealt = kind.dealt([c.branch for c in alike], len(own)) if is_default and own else []
        kernels += [Choice(branch, config, "default") for branch, config in dealt] or own
    return kernels


def _kind(choice: Choice) -> tuple[type[Case[Any]], bool]:
    return type(choice.branch.case), choice.source == "default"


def _without_spare_kernels(choices: Sequence[Choice]) -> list[Choice]:
    """Each kernel takes time to build, so a default gives way to a next one that is as quick."""
    kept = list(choices[-1:])
    for choice in reversed(choices[:-1]):
        own, other = choice.branch.case.times_us(choice.config, kept[0].branch.case, kept[0].config)
        if choice.source != "default" or other - own > max(_LEAST_SAVING * own, _LEAST_SAVED_US):
            kept.insert(0, choice)
    return kept
