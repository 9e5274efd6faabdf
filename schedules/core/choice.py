"""A case's configuration: a stored one if any applies, or else the default."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tirsched.schedules.core.case import Branch
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.expr import static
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


def without_spare_kernels(choices: Sequence[Choice]) -> list[Choice]:
    """Each kernel takes time to build, so a default gives way to a next one that is as quick."""
    kept = list(choices[-1:])
    for choice in reversed(choices[:-1]):
        own, other = choice.branch.case.times_us(choice.config, kept[0].branch.case, kept[0].config)
        if choice.source != "default" or other - own > max(_LEAST_SAVING * own, _LEAST_SAVED_US):
            kept.insert(0, choice)
    return kept
