"""The rules' candidates as a MetaSchedule space.

A candidate's trace is one annotation that holds its choices by value, and `lower` applies them.
The rules rebuild a function before they schedule it, which a trace of primitives cannot express.
"""

from collections.abc import Mapping

import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import dlight
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tirsched.schedules._families import rules_with
from tirsched.schedules.core.choice import pinned
from tirsched.schedules.core.log_format import encode, write_choices
from tirsched.schedules.core.log_migration import read_choices
from tirsched.schedules.core.rule import choose
from tirsched.schedules.core.stock import Stock

CHOICES = "tirsched.choices"
# Unlowered, the function would build silently as CPU loops. This makes LLVM stop on the message.
_GUARD = ("pragma_import_llvm", "this function needs the pass tirsched.schedules.lower(target)")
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
        return dlight.ApplyDefaultSchedule(*rules_with(pinned(choices)), Stock())(sch.mod)["main"]


def lower(target: Target | str) -> tvm.transform.Pass:
    """The pass that finishes functions replayed from records of `space` or `tirsched.tune`."""

    def apply(func: tirx.PrimFunc, mod: tvm.IRModule, ctx: object) -> tirx.PrimFunc:
        return lowered(func, Target(target))

    return tirx.transform.prim_func_pass(apply, opt_level=0, name="tirsched.lower")


def space(target: Target | str, *, candidates: int = 32) -> ms.SpaceGenerator:
    """The best `candidates` configurations of each function, for `tune_tir` or `tune_relax`.

    A function that the rules decline has one candidate: stock Dlight's schedule.
    """
    if not isinstance(candidates, int) or candidates < 1:
        raise ValueError(f"candidates must be an integer of at least 1, got {candidates!r}")
    resolved = Target(target)

    def generate(sch: s_tir.Schedule) -> list[s_tir.Schedule]:
        cases = [c.branch.case for c in choose(rules_with(), sch.mod["main"], resolved)]
        return [
            with_choices(sch.mod, {encode(case.problem): encode(config)})
            for case in cases
            for config in case.candidates()[:candidates]
        ] or [with_choices(sch.mod, {})]

    return ms.space_generator.ScheduleFn(
        generate, sch_rules=[], postprocs=[_Lower(resolved)], mutator_probs={}
    )


@derived_object
class _Lower(ms.postproc.PyPostproc):
    """Lowers a candidate before it is built, so that stock builders need nothing of ours."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, sch: s_tir.Schedule) -> bool:
        root = sch.get_sref(sch.get_sblock("root"))
        sch.state.replace(root, lowered(sch.mod["main"], self.target).body.block)
        return True

    def clone(self) -> "_Lower":
        return _Lower(self.target)
