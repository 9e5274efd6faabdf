"""Schedules and lowers each function alone, so that threads share the work and the cache keeps it.

What remains of a function in its module is the host code. Its kernels join the module's
`external_mods`, where `tvm.compile` finds them.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir.transform import PassContext
from tvm.target import Target

from tirsched._build import cache
from tirsched._build.codegen import Codegen, codegen, signatures_of
from tirsched._build.progress import building
from tirsched._targets import present_arch, present_gpu
from tirsched.schedules.core.code import with_host_branches
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.core.rule import TemplateRule, stored_choices
from tirsched.schedules.core.targets import gpu_for

Schedule = Callable[[tvm.IRModule], tvm.IRModule]
# The first gives the host code its calling convention, and the others must follow it.
_OF_THE_FINAL_BUILD = ("tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize")
# These look for what no rule emits, or do what the CUDA compiler does again.
NEEDLESS_PASSES = (
    "s_tir.AnnotateIrregularLoop",
    "s_tir.HoistIfThenElse",
    "s_tir.InjectDoubleBuffer",
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectSoftwarePipeline",
    "s_tir.InjectVirtualThread",
    "s_tir.LoopPartition",
    "s_tir.LowerAutoCopy",
    "s_tir.LowerVtcmAlloc",
    "s_tir.RenormalizeSplitPattern",
    "s_tir.StmtSimplify",
    "tirx.CommonSubexprElim",
    "tirx.RemoveNoOp",
)


def with_ours_built(
    mod: tvm.IRModule, target: Target, rules: list[TemplateRule], schedule: Schedule
) -> tvm.IRModule:
    """`schedule` applies `rules`. Functions that none of those matches stay as they are."""
    gpu = gpu_for(target)
    # For another GPU than the present one, only the final build knows which to compile for.
    if gpu is None or (present_gpu() and present_arch() != gpu.arch):
        return mod
    ours = {
        name: (func, choices)
        for name, func in mod.functions_items()
        if isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled")
        if "global_symbol" in func.attrs and (choices := stored_choices(rules, func, gpu))
    }
    if not ours:
        return mod
    cores, mod = len(os.sched_getaffinity(0)), mod.clone()
    with (
        codegen(target) as writer,
        building(len(ours) + 1) as bar,
        ThreadPoolExecutor(cores) as threads,
    ):
        # Each part costs the CUDA compiler a start, so there are no more than cores to run them.
        parts = max(cores // len(ours), 1) if present_gpu() else 1
        job = _Job(target, gpu, schedule, PassContext.current(), writer, parts)
        try:
            modules = []
            lowered = threads.map(lambda name: job.lowered(name, *ours[name]), ours)
            for name, (host, *kernels) in zip(ours, lowered, strict=True):
                mod[name] = host
                modules += [threads.submit(writer.load, *part) for part in kernels]
                bar.update()
            loaded = [module.result() for module in modules]
            bar.update()
        finally:
            threads.shutdown(cancel_futures=True)
    return mod.with_attr("external_mods", [*(mod.attrs or {}).get("external_mods", []), *loaded])


@dataclass(frozen=True)
class _Job:
    target: Target
    gpu: Gpu
    schedule: Schedule
    context: PassContext
    writer: Codegen
    parts: int

    def lowered(self, name: tvm.ir.GlobalVar, func: tirx.PrimFunc, choices: object) -> Any:
        """The host function, and then the signatures and the source of each part of its kernels."""
        settings = {
            "opt_level": self.context.opt_level,
            "disabled_pass": [
                *map(str, self.context.disabled_pass),
                *_OF_THE_FINAL_BUILD,
                *NEEDLESS_PASSES,
            ],
            "config": dict(self.context.config),
        }
        facts = tvm.ir.save_json(func), choices, str(self.target), self.gpu, settings, self.parts

        path = cache.path_for("lowered.json", *facts)
        if (kept := cache.load(path)) is not None:
            return tvm.ir.load_json(kept.decode())
        with self.target, PassContext(**settings):
            made = self._lower(self.schedule(tvm.IRModule({name: func})))
        cache.store(path, lambda draft: draft.write_text(tvm.ir.save_json(made), "utf-8"))
        return made

    def _lower(self, scheduled: tvm.IRModule) -> list[Any]:
        """The steps of `tvm.tirx.build`, less those that the host code takes in the final build."""
        target = self.target.with_host(self.target.host or Target("llvm"))
        passes, _, last_passes = tirx.get_tir_pipeline("default")
        (name,) = scheduled.functions
        lowered = passes(tirx.transform.BindTarget(target)(scheduled))
        host, device = lowered[name], tirx.transform.Filter(_is_kernel)(lowered)
        device = tirx.transform.BF16StorageLegalize()(tirx.transform.FP8StorageLegalize()(device))
        kernels = last_passes()(device).functions_items()
        count = max(min(self.parts, len(kernels)), 1)
        parts = [tvm.IRModule(dict(kernels[first::count])) for first in range(count)]
        host = host.with_body(with_host_branches(host.body))
        return [
            host.without_attr("target").without_attr("tirx.is_entry_func"),
            *([signatures_of(part), self.writer.write(part)] for part in parts),
        ]


def _is_kernel(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs["target"].host is None)
