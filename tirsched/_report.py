"""What the pipeline does with each function of a model, and why."""

from collections.abc import Iterator

import tvm
from tvm import tirx
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._logs.reader import lookup_in
from tirsched._pipeline import into_kernels
from tirsched._relax.cache import LEFT
from tirsched.schedules._families import all_rules
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.choice import without_spare_kernels
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import TemplateRule, choose
from tirsched.schedules.core.stock import stock_schedule


def report(
    mod: tvm.IRModule, target: Target | str, *, logs: PathLike | None = None, tf32: bool = False
) -> str:
    """For each function that `pipeline(target, logs=logs)` would build: its rule and its log."""
    resolved, rules = Target(target), all_rules(lookup_in(logs), tf32)
    if resolved.kind.name != "cuda":
        raise ValueError(f"target must be cuda, got {resolved.kind.name}")
    lines = []
    for name, func in kernels_of(mod, resolved).items():
        verdict, *details = _fate(func, resolved, rules)
        lines += [f"{name}: {verdict}", *(f"  {detail}" for detail in details)]
    return "\n".join(lines)


def kernels_of(mod: tvm.IRModule, target: Target) -> dict[str, tirx.PrimFunc]:
    functions = into_kernels(target)(mod).functions.items()
    return dict(sorted((g.name_hint, f) for g, f in functions if isinstance(f, tirx.PrimFunc)))


def _fate(
    func: tirx.PrimFunc, target: Target, rules: list[TemplateRule | Contraction]
) -> Iterator[str]:
    if func.attrs.get("tirx.is_scheduled"):
        yield "kept as it is"
        yield str(func.attrs.get(LEFT, "it came with a schedule"))
        return
    reasons: list[str] = []
    for rule in rules:
        if isinstance(rule, Contraction):
            try:
                next(rule.schedules(func, target))
            except Declined as reason:
                reasons.append(str(reason))
                continue
            yield "tirsched Contraction"
            return
        if choices := without_spare_kernels(choose([rule], func, target, reasons)):
            yield f"tirsched {choices[-1].branch.case.family}"
            yield from (f"{encode(c.branch.case.problem)} from {c.source}" for c in choices)
            return
    yield f"stock Dlight {stock_schedule(func, target)[0]}"
    yield "; ".join(dict.fromkeys(filter(None, reasons)))
