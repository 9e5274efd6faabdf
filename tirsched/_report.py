"""What the pipeline does with each function of a model, and why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tirsched._logs.reader import PathLike, lookup_in
from tirsched._pipeline import into_kernels
from tirsched._profile import call_times
from tirsched._relax.calls import LEFT
from tirsched.schedules._families import all_rules
from tirsched.schedules.attention.rule import Flash
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import kernels_in
from tirsched.schedules.core.choice import kernels_for
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.log_format import encode
from tirsched.schedules.core.rule import TemplateRule, choose
from tirsched.schedules.core.stock import stock_schedule
from tirsched.schedules.rowwise.rule import RowWise

_LARGE = 4096


class Fate(NamedTuple):
    verdict: str
    details: list[str]
    launches: int  # where a size is symbolic, for a large one


def report(
    mod: tvm.IRModule,
    target: Target | str,
    *,
    logs: PathLike | None = None,
    tf32: bool = False,
    inputs: Sequence[Any] | None = None,
) -> str:
    """Each function that `pipeline` would build, with its rule and log, and then the launches.

    With `inputs` for `main`, it runs on the GPU, and each call gets its share of the time.
    """
    resolved, rules = Target(target), all_rules(lookup_in(logs), tf32)
    if resolved.kind.name != "cuda":
        raise ValueError(f"target must be cuda, got {resolved.kind.name}")
    times = {} if inputs is None else call_times(mod, resolved, logs, tf32, inputs)
    fused = into_kernels(resolved)(mod)
    calls, kernels = calls_in(fused), kernels_in_module(fused)
    order = dict.fromkeys([*(name for names in calls.values() for name in names), *kernels])
    fates = {name: fate(kernels[name], resolved, rules) for name in order}
    lines = []
    for name, (verdict, details, _) in fates.items():
        lines += [f"{name}: {verdict}", *(f"  {detail}" for detail in details)]
    for entry, names in calls.items():
        lines += ["", *_launches(entry, names, fates, times if entry == "main" else {})]
    return "\n".join(lines)


def _launches(
    entry: str, names: list[str], fates: dict[str, Fate], times: dict[str, float]
) -> list[str]:
    total, width, started = sum(times.get(name, 0) for name in names), max(map(len, names)), 0
    lines = []
    for name in names:
        first, started = started + 1, started + fates[name].launches
        numbers = f"{first}-{started}" if started > first else str(started)
        share = f"{times[name]:9.1f} us {times[name] / total:6.1%}" if name in times else ""
        lines.append(f"  {numbers:>7}  {name:<{width}}  {fates[name].verdict:<22}{share}".rstrip())
    return [f"{entry} makes {started} launches" + f" in {total:.0f} us" * bool(times), *lines]


def kernels_of(mod: tvm.IRModule, target: Target) -> dict[str, tirx.PrimFunc]:
    return kernels_in_module(into_kernels(target)(mod))


def kernels_in_module(fused: tvm.IRModule) -> dict[str, tirx.PrimFunc]:
    functions = fused.functions.items()
    return dict(sorted((g.name_hint, f) for g, f in functions if isinstance(f, tirx.PrimFunc)))


def calls_in(fused: tvm.IRModule) -> dict[str, list[str]]:
    """For each Relax function, the TensorIR functions that it calls, in order."""
    calls: dict[str, list[str]] = {}
    for symbol, func in sorted(fused.functions_items(), key=lambda item: item[0].name_hint):

        def note(node: relax.Expr, entry: str = symbol.name_hint) -> None:
            if isinstance(node, relax.Call) and getattr(node.op, "name", "").startswith(
                "relax.call_tir"
            ):
                calls.setdefault(entry, []).append(node.args[0].name_hint)

        if isinstance(func, relax.Function):
            relax.analysis.post_order_visit(func, note)
    return calls


def fate(func: tirx.PrimFunc, target: Target, rules: list[TemplateRule | Contraction]) -> Fate:
    if func.attrs.get("tirx.is_scheduled"):
        why = str(func.attrs.get(LEFT, "it came with a schedule"))
        return Fate("kept as it is", [why], len(kernels_in(func)))
    reasons: dict[type, list[str]] = {}
    for rule in rules:
        own = reasons[type(rule)] = []
        if isinstance(rule, Contraction):
            try:
                sch = next(rule.schedules(func, target))
                return Fate("tirsched Contraction", [], len(kernels_in(sch.mod["main"])))
            except Declined as reason:
                own.append(str(reason))
        elif choices := kernels_for(choose([rule], func, target, own)):
            sources = [f"{encode(c.branch.case.problem)} from {c.source}" for c in choices]
            usual = next((c for c in choices if _holds_when_large(c.branch.condition)), choices[-1])
            case = usual.branch.case
            return Fate(f"tirsched {case.family}", sources, case.launches(usual.config))
    name, stock = stock_schedule(func, target)
    launches = len(kernels_in(stock.mod["main"] if stock else func))
    return Fate(f"stock Dlight {name}", [_reason(func, reasons)], launches)


def _holds_when_large(condition: tirx.Expr) -> bool:
    sizes = {size: ex.cast(ex.dtype_of(size), _LARGE) for size in ex.scalars(condition)}
    return bool(ex.static(ex.simplify(ex.substitute(condition, sizes))))


def _reason(func: tirx.PrimFunc, reasons: dict[type, list[str]]) -> str:
    """Of the rules that are meant for such a function. The others only say it is not theirs."""
    sums = [block.body for block in ex.find(func.body, s_tir.SBlock) if block.init is not None]
    factors = ([{*ex.buffers_of(side)} for side in (m.a, m.b)] for m in ex.find(sums, tirx.Mul))
    multiplies = any(a and b and a != b for a, b in factors)
    others = [reason for rule, own in reasons.items() if rule is not RowWise for reason in own]
    meant = [*filter(None, reasons[Flash])] or (others if multiplies else reasons[RowWise])
    return "; ".join(dict.fromkeys(filter(None, meant)))
