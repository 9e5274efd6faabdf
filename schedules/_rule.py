"""What every rule shares: match a function, choose a configuration for each case, schedule."""

import dataclasses
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched.schedules import _blocks as blocks
from tirsched.schedules._checks import argument_checks
from tirsched.schedules._expr import simplify, static
from tirsched.schedules._hardware import Gpu, gpu_for
from tirsched.schedules._identify import label_of
from tirsched.schedules._product.stages import Declined, require
from tirsched.schedules._sm90a import compile_wgmma_for_sm90a
from tirsched.schedules._tiles import code
from tirsched.schedules._tiles.launch import DEPENDENT_LAUNCH

CHOSEN = "tirsched.chosen"  # a scheduled function's attribute: what was chosen, and from where
ConfigT = TypeVar("ConfigT")


def encode(value: Any) -> str:
    """A problem or configuration as logs hold it.

    Fields at their default are left out, so that adding one changes no stored record.
    """
    fields = {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != field.default
    }
    return json.dumps({"kind": value.kind, **fields}, sort_keys=True, separators=(",", ":"))


class Case(ABC, Generic[ConfigT]):
    """One kernel of a matched function, for one range of its symbolic length."""

    config_types: ClassVar[Sequence[type]]
    tunable: ClassVar[bool] = True
    problem: Any  # a frozen description, which logs are looked up by
    gpu: Gpu

    @abstractmethod
    def candidates(self) -> list[ConfigT]:
        """The configurations worth trying, the default first."""

    @abstractmethod
    def fits(self, config: ConfigT) -> bool:
        """Whether `config`, which may come from a log, is legal here."""

    @abstractmethod
    def schedule(self, config: ConfigT) -> s_tir.Schedule: ...

    @abstractmethod
    def explain(self, config: ConfigT) -> dict[str, str]: ...

    def checks(self, config: ConfigT) -> list[tirx.Stmt]:
        """What the host verifies before it launches this kernel."""
        return []

    def decode(self, text: str) -> ConfigT | None:
        """The configuration that `encode` wrote, if it is legal here."""
        try:
            fields = json.loads(text)
            config = {t.kind: t for t in self.config_types}[fields.pop("kind")](**fields)  # type: ignore[attr-defined]
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        whole_numbers = all(isinstance(value, int) and value >= 0 for value in fields.values())
        return config if whole_numbers and self.fits(config) else None


class Branch(NamedTuple):
    """The first branch whose condition holds is launched; if none does, nothing is."""

    condition: tirx.Expr
    case: Case[Any]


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


class Rule(dlight.ScheduleRule):
    # Kernels of `tir_kernels` that only this rule can put on a GPU: their loops have no blocks.
    only_rule_for: ClassVar[Sequence[str]] = ()

    def __init__(self, lookup: Lookup = no_logs) -> None:
        self._lookup = lookup

    def _match(self, func: tirx.PrimFunc, gpu: Gpu) -> list[Branch]:
        """Raises `Declined` if the rule does not apply."""
        raise NotImplementedError

    def is_target_available(self, target: Target) -> bool:
        return gpu_for(target) is not None

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        reasons: list[str] = []
        choices = choose([self], func, target, reasons)
        if not choices and label_of(func) in self.only_rule_for:
            raise ValueError(f"{label_of(func)} gets no GPU kernel: {'; '.join(reasons)}")
        with _sparing_the_model(self, func):
            return realise(func, choices) if choices else None
        return None


@contextmanager
def _sparing_the_model(rule: Rule, func: tirx.PrimFunc) -> Iterator[None]:
    """A fault of ours costs a user's function its speed, and not the whole build."""
    try:
        yield
    except Exception as error:
        if label_of(func):
            raise
        message = f"the {type(rule).__name__} rule failed, and declines the function: {error!r}"
        warnings.warn(message, stacklevel=2)


def choose(
    rules: Sequence[Rule], func: tirx.PrimFunc, target: Target, reasons: list[str] | None = None
) -> list[Choice]:
    """The first matching rule's choices; empty if all decline. `reasons` collects why they did."""
    gpu, reasons = gpu_for(target), [] if reasons is None else reasons
    if gpu is None or not isinstance(func, tirx.PrimFunc):
        reasons.append("the rules need a PrimFunc, and sm_80 or newer")
        return []
    for rule in rules:
        with _sparing_the_model(rule, func):
            try:
                return [_choose(branch, rule._lookup) for branch in rule._match(func, gpu)]
            except Declined as reason:
                reasons.append(str(reason))
    return []


def _choose(branch: Branch, lookup: Lookup) -> Choice:
    case = branch.case
    for stored in lookup(encode(case.problem), case.gpu.arch):
        config = case.decode(stored.config)
        if config is not None:
            return Choice(branch, config, stored.source)
        warnings.warn(f"{stored.source}: skipped, as {stored.config} does not apply", stacklevel=2)
    candidates = case.candidates()
    if not candidates:
        raise Declined("no configuration fits the GPU")
    for check in case.checks(candidates[0]):
        require(static(check.condition) != 0, "".join(part.value for part in check.message_parts))
    return Choice(branch, candidates[0], "default")


def realise(func: tirx.PrimFunc, choices: Sequence[Choice]) -> s_tir.Schedule:
    """One function that holds every choice's kernel, and picks one on the host."""
    buffers, untaken = [], tirx.const(True, "bool")
    with code.recording() as bodies:
        bodies += argument_checks(func)
        for choice in choices:
            root = choice.branch.case.schedule(choice.config).mod["main"].body.block
            buffers += root.alloc_buffers
            with code.on_host_if(simplify(tirx.all(untaken, choice.branch.condition))):
                code.emit(blocks.sequence([*choice.branch.case.checks(choice.config), root.body]))
            untaken = tirx.all(untaken, tirx.Not(choice.branch.condition))
    chosen = [f"{encode(c.branch.case.problem)} {encode(c.config)} {c.source}" for c in choices]
    attributes: dict[str, Any] = {CHOSEN: chosen}
    if choices[0].branch.case.gpu.hopper:
        attributes |= DEPENDENT_LAUNCH
        compile_wgmma_for_sm90a()
    return s_tir.Schedule(
        blocks.with_body(func, blocks.sequence(bodies), buffers).with_attr(attributes)
    )
