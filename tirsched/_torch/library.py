"""The operators' compiled kernels, kept on disk from one process to the next."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import tvm
from tvm.ir.transform import PassContext
from tvm.target import Target

from tirsched._build import cache
from tirsched._build.functions import NEEDLESS_PASSES
from tirsched._logs.reader import lookup_in
from tirsched._plan import Plan, plan
from tirsched._targets import detected
from tirsched._toolchain import cuda_compiler, require_host_compiler
from tirsched.schedules.core.targets import gpu_for
from tirsched.tir_kernels._operator import Fixed
from tirsched.tir_kernels._spec import kernel_function


def compiled(
    kernel: str, arguments: Fixed, device: torch.device, shapes: Sequence[Sequence[int]]
) -> Callable[..., None]:
    """Of a GPU's kernels for symbolic lengths, only that for these inputs' shapes is built."""
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors must be on a CUDA device or the CPU, got {device}")
    on_gpu = device.type == "cuda"
    chosen = _plan(kernel, arguments, device).kernel_for(shapes) if on_gpu else (0, None)
    return _library(kernel, arguments, device, *chosen)


@functools.cache
def _plan(kernel: str, arguments: Fixed, device: torch.device) -> Plan:
    lookup = lookup_in(os.environ.get("TIRSCHED_LOGS") or None)
    return plan(kernel_function(kernel, arguments), detected(device.index), lookup)


@functools.cache
def _library(
    kernel: str, arguments: Fixed, device: torch.device, branch: int, config: Hashable
) -> Callable[..., None]:
    part = _plan(kernel, arguments, device).only(branch, config) if device.type == "cuda" else None
    target = part.target if part else Target("llvm")
    facts: list[object] = [arguments, str(target)]
    if part:
        facts += [gpu_for(target), cuda_compiler(), part.explain(), branch]
    path = cache.path_for(f"{kernel}.so", *facts)
    try:
        if cache.load(path):
            return tvm.runtime.load_module(str(path))["main"]
    except RuntimeError as error:
        warnings.warn(f"{path} does not load, and is built again: {error}", stacklevel=2)
    with target, PassContext(disabled_pass=NEEDLESS_PASSES if part else ()):
        library = (part.build() if part else tvm.compile(kernel_function(kernel, arguments))).mod

    def export(draft: Path) -> None:
        require_host_compiler()
        library.export_library(str(draft))

    cache.store(path, export)
    return library["main"]
