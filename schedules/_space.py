"""The rules' candidates as a MetaSchedule space.

A candidate's trace is one annotation that holds its choices by value, and `lower` applies them.
The rules rebuild a function before they schedule it, which a trace of primitives cannot express.
"""

import itertools
import random
from collections.abc import Mapping
from contextlib import suppress

import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import dlight
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched.schedules._families import all_rules, rules_with, tf32_rules
from tirsched.schedules.analysis.contraction.prepare import prepared
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.choice import pinned
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.log_format import encode, write_choices
from tirsched.schedules.core.log_migration import read_choices
from tirsched.schedules.core.rule import choose
from tirsched.schedules.core.stock import Stock

CHOICES = "tirsched.choices"
# Unlowered, the function would build silently as CPU loops. This makes LLVM stop on the message.
_GUARD = ("pragma_import_llvm", "this function needs the pass tirsched.schedules.lower(target)")
_MOST_TILINGS = 8  # each is a family of schedules
_SCHEDULED = "tirx.is_scheduled"


def with_choices(mod: tvm.IRModule | tirx.PrimFunc, choices: Mapping[str, str]) -> s_tir.Schedule:
    """A schedule whose trace records encoded problems and their encoded configurations."""
    sch = s_tir.Schedule(mod)
    root = sch.get_sblock("root")
    sch.annotate(root, CHOICES, write_choices(choices))
    sch.annotate(root, *_GUARD)
    return sch


def lowered(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """`func` with the choices of its annotation applied; unchanged if it has none."""
    root = getattr(func.body, "block", None)
    if root is None or CHOICES not in root.annotations:
        return func
    choices = read_choices(str(root.annotations[CHOICES]))
    sch = s_tir.Schedule(func.with_attr(_SCHEDULED, False))
    for key in (CHOICES, _GUARD[0]):
        sch.unannotate(sch.get_sblock("root"), key)
    with target:
        return dlight.ApplyDefaultSchedule(*all_rules(pinned(choices)), Stock())(sch.mod)["main"]


def lower(target: Target | str) -> tvm.transform.Pass:
    """The pass that finishes functions replayed from records of `space` or `tirsched.tune`."""

    def apply(func: tirx.PrimFunc, mod: tvm.IRModule, ctx: object) -> tirx.PrimFunc:
        return lowered(func, Target(target))

    return tirx.transform.prim_func_pass(apply, opt_level=0, name="tirsched.lower")


def space(target: Target | str, *, candidates: int = 32, tf32: bool = False) -> ms.SpaceGenerator:
    """The best `candidates` configurations of each function, for `tune_tir` or `tune_relax`.

    A contraction that needs no preparation gets real traces, whose choices a search can vary. Any
    other function that the template rules decline has one candidate: the pipeline's schedule.
    """
    if not isinstance(candidates, int) or candidates < 1:
        raise ValueError(f"candidates must be an integer of at least 1, got {candidates!r}")
    resolved, first = Target(target), tf32_rules(tf32)

    def by_primitives(func: tirx.PrimFunc, rules: list[Contraction]) -> list[s_tir.Schedule]:
        for rule in rules:
            with suppress(Declined):
                if prepared(func).same_as(func):
                    return list(
                        itertools.islice(
                            rule.schedules(func, resolved), min(candidates, _MOST_TILINGS)
                        )
                    )
        return []

    def by_templates(sch: s_tir.Schedule) -> list[s_tir.Schedule]:
        cases = [c.branch.case for c in choose(rules_with(), sch.mod["main"], resolved)]
        return [
            with_choices(sch.mod, {encode(case.problem): encode(config)})
            for case in cases
            for config in case.candidates()[:candidates]
        ]

    def generate(sch: s_tir.Schedule) -> list[s_tir.Schedule]:
        _require_fixed_sizes(func := sch.mod["main"])
        found = (
            by_primitives(func, first) or by_templates(sch) or by_primitives(func, [Contraction()])
        )
        return found or [with_choices(sch.mod, {})]

    return ms.space_generator.ScheduleFn(
        generate, sch_rules=[], postprocs=[_Lower(resolved)], mutator_probs={_Resample(): 1.0}
    )


def _require_fixed_sizes(func: tirx.PrimFunc) -> None:
    """MetaSchedule would fail later, on a cast that names nothing."""
    for tensor in func.params:
        for size in getattr(tensor, "shape", ()):
            if not isinstance(size, tirx.IntImm):
                remedy = (
                    "tune schedules.with_fixed_workspace(func)"
                    if tensor.name == "workspace"
                    else "make it a number"
                )
                raise ValueError(
                    f"MetaSchedule needs fixed sizes, and {tensor.name} has the symbolic size"
                    f" {size}: {remedy}, or use tirsched.tune, which takes symbolic sizes"
                )


@derived_object
class _Resample(ms.mutator.PyMutator):
    """Draws one choice afresh. TVM's own mutators know only the choices of its own rules."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.draws = random.Random(int(context.rand_state))

    def apply(self, trace: s_tir.schedule.Trace, _: object = None) -> s_tir.schedule.Trace | None:
        others = [
            (instruction, decision)
            for instruction, taken in trace.decisions.items()
            for decision in range(len(instruction.attrs[0]))
            if decision != int(taken)
        ]
        return (
            trace.with_decision(*self.draws.choice(others), remove_postproc=True)
            if others
            else None
        )

    def clone(self) -> "_Resample":
        return _Resample()


@derived_object
class _Lower(ms.postproc.PyPostproc):
    """Lowers a candidate before it is built, so that stock builders need nothing of ours."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, sch: s_tir.Schedule) -> bool:
        func = sch.mod["main"]
        if CHOICES in func.body.block.annotations:
            sch.state.replace(
                sch.state.get_sref(func.body.block), lowered(func, self.target).body.block
            )
        return True

    def clone(self) -> "_Lower":
        return _Lower(self.target)
