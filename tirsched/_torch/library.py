"""The operators' compiled kernels, kept on disk from one process to the next."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import tvm
from tvm.target import Target

from tirsched._build import cache
from tirsched._build.functions import with_ours_built
from tirsched._logs.folder import RECORDS
from tirsched._logs.reader import lookup_in
from tirsched._plan import plan
from tirsched._targets import detected
from tirsched._toolchain import cuda_compiler, require_host_compiler
from tirsched.schedules._families import rules_with
from tirsched.schedules.core.choice import Lookup
from tirsched.schedules.core.targets import gpu_for
from tirsched.tir_kernels._operator import Fixed
from tirsched.tir_kernels._spec import kernel_function


@functools.cache
def compiled(kernel: str, arguments: Fixed, device: torch.device) -> Callable[..., None]:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors must be on a CUDA device or the CPU, got {device}")
    on_gpu, logs = device.type == "cuda", os.environ.get("TIRSCHED_LOGS") or None
    target, lookup = detected(device.index) if on_gpu else Target("llvm"), lookup_in(logs)
    facts: list[object] = [arguments, str(target)]
    if on_gpu:
        facts += [gpu_for(target), cuda_compiler(), logs and (Path(logs) / RECORDS).read_bytes()]
    path = cache.path_for(f"{kernel}.so", *facts)
    try:
        if cache.load(path):
            return tvm.runtime.load_module(str(path))["main"]
    except RuntimeError as error:
        warnings.warn(f"{path} does not load, and is built again: {error}", stacklevel=2)
    func = kernel_function(kernel, arguments)
    with target:
        library = for_gpu(func, target, lookup) if on_gpu else tvm.compile(func).mod

    def export(draft: Path) -> None:
        require_host_compiler()
        library.export_library(str(draft))

    cache.store(path, export)
    return library["main"]


def for_gpu(func: tvm.tirx.PrimFunc, target: Target, lookup: Lookup) -> tvm.runtime.Module:
    def schedule(mod: tvm.IRModule) -> tvm.IRModule:
        return tvm.IRModule({"main": plan(func, target, lookup).scheduled})

    mod = with_ours_built(tvm.IRModule({"main": func}), target, rules_with(lookup), schedule)
    kernels = (mod.attrs or {}).get("external_mods", [])
    library = tvm.compile(mod if kernels else schedule(mod), target).mod
    for module in kernels:
        library.import_module(module)
    return library
