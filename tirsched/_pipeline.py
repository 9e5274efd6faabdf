"""The Relax pipeline."""

import tvm
from tvm import relax
from tvm.relax.backend.cuda import pipeline as cuda
from tvm.s_tir import dlight
from tvm.target import Target

from tirsched._logs.folder import PathLike
from tirsched._logs.reader import lookup_in
from tirsched._toolchain import use_pip_cuda
from tirsched.schedules._families import rules_with
from tirsched.schedules._space import lower
from tirsched.schedules._stock import stock_rules


def pipeline(target: Target | str, *, logs: PathLike | None = None) -> tvm.transform.Pass:
    """The `relax_pipeline` for `tvm.compile`.

    Each function gets a configuration from `logs`, the shipped logs or a rule's default, in that
    order; what the rules decline goes to stock Dlight. On `llvm` the kernels stay unscheduled.
    """
    resolved, lookup = Target(target), lookup_in(logs)
    # Without this a linear layer's weights are transposed on every call.
    passes = [relax.transform.FuseTransposeMatmul()]
    if resolved.kind.name == "cuda":
        use_pip_cuda()
        passes += [
            *cuda.library_dispatch_passes(resolved),
            relax.transform.LegalizeOps(),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FoldConstant(),
            relax.transform.FuseOps(),
            relax.transform.FuseTIR(),
            lower(resolved),
            dlight.ApplyDefaultSchedule(*rules_with(lookup), *stock_rules()),
            *cuda.dataflow_lower_passes(resolved),
            *cuda.finalize_passes(resolved),
        ]
    elif resolved.kind.name == "llvm":
        passes.append(relax.get_default_pipeline(resolved))
    else:
        raise ValueError(f"target must be cuda or llvm, got {resolved.kind.name}")

    def run(mod: tvm.IRModule, ctx: tvm.transform.PassContext) -> tvm.IRModule:
        with resolved:
            return tvm.transform.Sequential(passes)(mod)

    return tvm.transform.module_pass(run, opt_level=0, name="tirsched.pipeline")
