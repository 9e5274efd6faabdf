"""The Relax pipeline, and its part for a user's own."""

import tvm
from tvm import relax, tirx
from tvm.relax.analysis import has_reshape_pattern
from tvm.relax.backend.cpu_generic import pipeline as cpu
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched._build.functions import with_ours_built
from tirsched._graph.fusion import fuse, fuse_decoding
from tirsched._logs.folder import PathLike
from tirsched._logs.reader import lookup_in
from tirsched._relax.attention import legalize_attention
from tirsched._relax.cache import replace_cache_attention
from tirsched._relax.extremes import legalize_extremes
from tirsched._relax.mixture.replace import replace_mixture_kernels
from tirsched._relax.passes import rewrite_kernels
from tirsched._relax.pauses import mark_pauses
from tirsched._relax.precision import legalize_in_float32, widen_running_sums
from tirsched._relax.scans import reopen_scans
from tirsched._relax.stock_attention import buildable
from tirsched._relax.triton import replace_triton_products
from tirsched._toolchain import use_pip_cuda
from tirsched.schedules._families import rules_with, tf32_rules
from tirsched.schedules._space import lower
from tirsched.schedules.contraction.rule import Contraction
from tirsched.schedules.core.accuracy import accurate_kernels, accurate_on_cpu, kernels_in
from tirsched.schedules.core.expr import find
from tirsched.schedules.core.fp8 import NATIVE_ARCH, with_exact_fp8
from tirsched.schedules.core.labels import label_of
from tirsched.schedules.core.rule import CHOSEN, TemplateRule
from tirsched.schedules.core.stock import Stock
from tirsched.schedules.core.sums import with_float32_sums
from tirsched.schedules.core.targets import arch_number, gpu_for

# The backend has kernels of its own for these. Those come after fusion, which sees through some.
_DISPATCHED = [
    f"relax.{name}"
    for name in (
        "argsort",
        "bucketize",
        "cumprod",
        "cumsum",
        "multinomial_from_uniform",
        "sort",
        "topk",
    )
]
_BACKENDS = {"cuda": cuda, "llvm": cpu}


def pipeline(
    target: Target | str, *, logs: PathLike | None = None, tf32: bool = False
) -> tvm.transform.Pass:
    """The `relax_pipeline` for `tvm.compile`.

    Each function gets a configuration from `logs`, the shipped logs or a rule's default, in that
    order; what the rules decline goes to stock Dlight. On `llvm` the kernels stay unscheduled.
    `tf32` lets float32 products use tensor cores.
    """
    return pipeline_with([], Target(target), logs, tf32)


def pipeline_with(
    allocation: list[tvm.transform.Pass], resolved: Target, logs: PathLike | None, tf32: bool
) -> tvm.transform.Pass:
    """The passes of `allocation` see each tensor's `alloc_tensor`, before memory is planned."""
    rules, first = rules_with(lookup_in(logs)), tf32_rules(tf32)
    passes, backend = [into_kernels(resolved)], _BACKENDS[resolved.kind.name]
    if backend is cpu:
        passes.append(rewrite_kernels(accurate_on_cpu, "tirsched.accurate"))
        passes.append(rewrite_kernels(with_exact_fp8, "tirsched.exact_fp8"))
    passes += [
        *backend.dataflow_lower_passes(resolved),
        *allocation,
        *backend.finalize_passes(resolved),
    ]
    if backend is cuda:  # last, when each function has its final symbol
        passes += [
            rewrite_kernels(_accurate_unless_ours, "tirsched.accurate"),
            *_before_rules(resolved, first),
            _schedule_and_build(resolved, rules),
        ]
        if arch_number(str(resolved.attrs.get("arch", "sm_0"))) < NATIVE_ARCH:
            passes.append(rewrite_kernels(_exact_fp8_unless_ours, "tirsched.exact_fp8"))
    return _under(resolved, passes, "tirsched.pipeline")


def apply_rules(
    target: Target | str, *, logs: PathLike | None = None, tf32: bool = False
) -> tvm.transform.Pass:
    """One pass for your own pipeline, after `FuseTIR` and before your Dlight rules.

    It swaps the attention of TVM's paged cache, and MLC-LLM's grouped products and top-k, for ours.
    It fuses gated activations and a single row's norms into their products, and schedules what
    the rules take, as `pipeline` does. Every other function stays as it is.
    """
    resolved, rules, first = Target(target), rules_with(lookup_in(logs)), tf32_rules(tf32)
    _require_backend(resolved)
    passes = [
        replace_cache_attention(),
        replace_mixture_kernels(),
        replace_triton_products(resolved),
        reopen_scans(resolved),
    ]
    if gpu_for(resolved) is not None:
        passes += [fuse_decoding(), mark_pauses(resolved)]
    if resolved.kind.name == "cuda":
        passes += [*_before_rules(resolved, first), _sparing_reshapes(_scheduling(rules))]
    return _under(resolved, passes, "tirsched.apply_rules")


def _sparing_reshapes(schedule: tvm.transform.Pass) -> tvm.transform.Pass:
    """TVM can still turn those into views, but not once they have our schedule."""

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        scheduled = schedule(mod.clone())
        for name, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc) and not label_of(func) and has_reshape_pattern(func):
                scheduled[name] = func
        return scheduled

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.sparing_reshapes")


def _before_rules(target: Target, first: list[Contraction]) -> list[tvm.transform.Pass]:
    use_pip_cuda()
    return [lower(target), *map(dlight.ApplyDefaultSchedule, first)]


def _scheduling(rules: list[TemplateRule], *others: dlight.ScheduleRule) -> tvm.transform.Pass:
    return dlight.ApplyDefaultSchedule(*rules, Contraction(), *others)


def _schedule_and_build(target: Target, rules: list[TemplateRule]) -> tvm.transform.Pass:
    def schedule(mod: tvm.IRModule) -> tvm.IRModule:
        _require_kernels(mod := _scheduling(rules, Stock())(mod))
        return mod

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        return schedule(with_ours_built(mod, target, rules, schedule))

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.schedule_and_build")


def _require_backend(target: Target) -> None:
    if target.kind.name not in _BACKENDS:
        raise ValueError(f"target must be cuda or llvm, got {target.kind.name}")


def into_kernels(target: Target) -> tvm.transform.Pass:
    """The pipeline's first half, which leaves the fused functions that are to be scheduled."""
    _require_backend(target)
    ours = legalize_attention() | legalize_in_float32() | legalize_extremes()
    passes = [
        replace_cache_attention(),
        replace_mixture_kernels(),
        reopen_scans(target),
        widen_running_sums(),
        relax.transform.LegalizeOps(ours, skip_ops=_DISPATCHED),
        relax.transform.FuseTIR(),  # of the operators that a user's pass has grouped
        rewrite_kernels(_widened_unless_scheduled, "tirsched.float32_sums"),
        fuse(for_our_rules=gpu_for(target) is not None),
        *_BACKENDS[target.kind.name].library_dispatch_passes(target),
        relax.transform.LegalizeOps(ours, skip_ops=["relax.reshape"]),  # it is a view
        relax.transform.FoldConstant(),
        # Once a reshape is scheduled, TVM no longer sees that it can be a view, and copies.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
        mark_pauses(target),
    ]
    return _under(target, passes, "tirsched.into_kernels")


def _widened_unless_scheduled(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func if func.attrs.get("tirx.is_scheduled") else with_float32_sums(func)


def _accurate_unless_ours(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For functions that come with their threads, such as those of TVM's cache."""
    return func if CHOSEN in func.attrs else accurate_kernels(buildable(func))


def _exact_fp8_unless_ours(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func if CHOSEN in func.attrs else with_exact_fp8(func)


def _require_kernels(mod: tvm.IRModule) -> None:
    """TVM would build a function without threads as host code, over the GPU's memory."""
    for name, func in mod.functions_items():
        if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_host_func"):
            continue
        written = {store.buffer for store in find(func.body, tirx.BufferStore)}
        on_host = "target" in func.attrs and func.attrs["target"].kind.name != "cuda"
        if not (kernels_in(func) or on_host or written.isdisjoint(func.params)):
            raise ValueError(
                f"{name.name_hint} gets no GPU kernel: neither tirsched's rules nor stock Dlight"
                " can schedule it; tirsched.report says why"
            )


def _under(target: Target, passes: list[tvm.transform.Pass], name: str) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(mod)

    return tvm.transform.module_pass(run, opt_level=0, name=name)
