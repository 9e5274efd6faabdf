"""The Relax pipeline."""

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as cpu
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._logs.reader import lookup_in
from tirsched._relax.attention import legalize_attention
from tirsched._relax.cache import replace_cache_attention
from tirsched._toolchain import use_pip_cuda
from tirsched.schedules._families import rules_with
from tirsched.schedules._space import lower
from tirsched.schedules._stock import stock_rules

_BACKENDS = {"cuda": cuda, "llvm": cpu}


def pipeline(target: Target | str, *, logs: PathLike | None = None) -> tvm.transform.Pass:
    """The `relax_pipeline` for `tvm.compile`.

    Each function gets a configuration from `logs`, the shipped logs or a rule's default, in that
    order; what the rules decline goes to stock Dlight. On `llvm` the kernels stay unscheduled.
    """
    resolved, lookup = Target(target), lookup_in(logs)
    passes, backend = [into_kernels(resolved)], _BACKENDS[resolved.kind.name]
    if backend is cuda:
        use_pip_cuda()
        passes += [
            lower(resolved),
            dlight.ApplyDefaultSchedule(*rules_with(lookup), *stock_rules()),
        ]
    passes += [*backend.dataflow_lower_passes(resolved), *backend.finalize_passes(resolved)]
    return _under(resolved, passes, "tirsched.pipeline")


def into_kernels(target: Target) -> tvm.transform.Pass:
    """The pipeline's first half, which leaves the fused functions that are to be scheduled."""
    if target.kind.name not in _BACKENDS:
        raise ValueError(f"target must be cuda or llvm, got {target.kind.name}")
    passes = [
        replace_cache_attention(),
        # Without this a linear layer's weights are transposed on every call.
        relax.transform.FuseTransposeMatmul(),
        # One reshape becomes a view, but two that are fused become a copy.
        relax.transform.RemoveRedundantReshape(),
        *_BACKENDS[target.kind.name].library_dispatch_passes(target),
        relax.transform.LegalizeOps(legalize_attention()),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FoldConstant(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        # Once a reshape is scheduled, TVM no longer sees that it can be a view, and copies.
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    return _under(target, passes, "tirsched.into_kernels")


def _under(target: Target, passes: list[tvm.transform.Pass], name: str) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(mod)

    return tvm.transform.module_pass(run, opt_level=0, name=name)
