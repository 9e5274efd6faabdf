"""What a rule makes of a function: a case for each kernel, and the condition to launch it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from tvm import s_tir, tirx

from tirsched.schedules.core import log_format
from tirsched.schedules.core.hardware import Gpu

SYMBOLIC = 0  # in a problem, a size that is known only at run time
_ALIKE = 0.6  # a `distance`: about one field doubled
ConfigT = TypeVar("ConfigT")
StandIn = tuple[str, dict[str, Any]]  # a kernel of `tir_kernels`, and arguments for it


class Case(ABC, Generic[ConfigT]):
    """One kernel of a matched function, for one range of its symbolic length."""

    family: ClassVar[str]  # as `tirsched.report` names it
    config_types: ClassVar[Sequence[type]]
    problem: Any  # a frozen description, which logs are looked up by
    gpu: Gpu

    @abstractmethod
    def candidates(self) -> list[ConfigT]:
        """The configurations worth trying, the default first."""

    @abstractmethod
    def fits(self, config: ConfigT) -> bool:
        """Whether `config`, which may come from a log, is legal here."""

    @abstractmethod
    def emit(self, config: ConfigT) -> None:
        """Emits the kernel's launches, through `core.code`."""

    @abstractmethod
    def explain(self, config: ConfigT) -> dict[str, str]: ...

    def similar_problems(self) -> list[Any]:
        """Those whose records serve this case, as nearly as is legal, if it has none of its own."""
        return []

    def traced(self, config: ConfigT) -> tuple[tirx.PrimFunc, s_tir.Schedule] | None:
        """If primitives make this kernel: the function that they start from, and their schedule."""
        return None

    def launches(self, config: ConfigT) -> int:
        """The kernels that one call starts."""
        return 1

    def checks(self, config: ConfigT) -> list[tirx.Stmt]:
        """What the host verifies before it launches this kernel."""
        return []

    def times_us(self, own: ConfigT, later: "Case[Any]", theirs: Any) -> tuple[float, float]:
        """This case's time with its own kernel, and with the next branch's, by the model.

        The latter is infinite unless that kernel can take all of this branch's calls.
        """
        return 0, math.inf

    @staticmethod
    def dealt(branches: "list[Branch]", most: int) -> "list[tuple[Branch, Any]]":
        """Better kernels than the defaults of these successive branches, for the same calls."""
        return []

    def at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> "Case[ConfigT]":
        """The case that ranks and estimates for one call of these sizes."""
        return self

    def default_at(self, sizes: Mapping[tirx.Var, tirx.Expr]) -> ConfigT | None:
        """A better default for a call of these sizes, where each kernel is built on first use."""
        return None

    def estimate_us(self, config: ConfigT, gpu: Gpu) -> float:
        """By the time model, if its constants are among those of `gpu.fit`."""
        raise NotImplementedError

    def typical_sizes(self) -> list[tuple[tirx.Expr, int]]:
        """Its extents, and values to measure them at; empty if random inputs make no sense."""
        return []

    def stand_in(self) -> StandIn | None:
        """What the tuner measures without `typical_sizes`; `None` if there is nothing to tune.

        Arguments that the kernel lacks are dropped, and lengths that are `None` get typical values.
        """
        return None

    def is_measured_by(self, stand_in: "Case[Any]") -> bool:
        """Whether times of the stand-in's case hold for this one."""
        return True

    def decode(self, text: str) -> ConfigT | None:
        """The configuration that a log holds as `text`, if it is legal here."""
        config = log_format.decode(text.removeprefix(log_format.NEAR), self.config_types)
        if config is None or self.fits(config):
            return config
        if not text.startswith(log_format.NEAR):
            return None
        return min(self.candidates(), key=lambda other: distance(config, other), default=None)


def distance(config: Any, other: Any) -> float:
    if type(config) is not type(other):
        return math.inf
    pairs = zip(vars(config).values(), vars(other).values(), strict=True)
    return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)


def unlike(configs: Iterable[ConfigT], others: Sequence[ConfigT]) -> Iterator[ConfigT]:
    """Those that are too far from all `others` to run as one of them does."""
    return (one for one in configs if all(distance(one, other) > _ALIKE for other in others))


class Branch(NamedTuple):
    """The first branch whose condition holds is launched; if none does, nothing is."""

    condition: tirx.Expr
    case: Case[Any]
