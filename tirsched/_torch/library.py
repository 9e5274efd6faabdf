"""Compiled kernels, kept on disk from one process to the next."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import tvm
import tvm_ffi
from tvm.target import Target

import tirsched
from tirsched._logs.folder import RECORDS
from tirsched._logs.reader import lookup_in
from tirsched._operators.request import Arguments, kernel_function
from tirsched._plan import plan
from tirsched._targets import detected
from tirsched._toolchain import cuda_version, use_pip_cuda
from tirsched.schedules._hardware import gpu_for


@functools.cache
def compiled(kernel: str, arguments: Arguments, device: torch.device) -> Callable[..., None]:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors must be on a CUDA device or the CPU, got {device}")
    on_gpu, logs = device.type == "cuda", os.environ.get("TIRSCHED_LOGS") or None
    target, lookup = detected(device.index) if on_gpu else Target("llvm"), lookup_in(logs)
    facts = [kernel, arguments, str(target), _sources(), tvm.__version__, tvm_ffi.__version__]
    if on_gpu:
        use_pip_cuda()
        facts += [gpu_for(target), cuda_version(), logs and (Path(logs) / RECORDS).read_bytes()]
    path = _folder() / f"{kernel}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        func = kernel_function(kernel, arguments)
        with target:
            _store(plan(func, target, lookup).build() if on_gpu else tvm.compile(func), path)
    try:
        return tvm.runtime.load_module(str(path))["main"]
    except RuntimeError as error:
        raise RuntimeError(f"{path} does not load; delete it to rebuild it: {error}") from None


def _folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TIRSCHED_CACHE") or shared / "tirsched")


@functools.cache
def _sources() -> str:
    """A digest of the code and the shipped logs, from which every kernel follows."""
    root, digest = Path(tirsched.__file__).parent, hashlib.sha256()
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for name in sorted(n for n in names if n.endswith((".py", ".json"))):
            digest.update((Path(folder) / name).read_bytes())
    return digest.hexdigest()


def _store(library: tvm.runtime.Executable, path: Path) -> None:
    """Another process sees the whole file, or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        library.export_library(str(draft))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
