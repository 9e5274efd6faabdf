"""Compiled kernels, kept on disk from one process to the next."""

import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import tvm
import tvm_ffi
from tvm.target import Target

import tirsched
from tirsched import schedules, tir_kernels, tuning_logs
from tirsched._logs.folder import RECORDS
from tirsched._logs.reader import lookup_in
from tirsched._operators.request import Arguments, kernel_function
from tirsched._plan import plan
from tirsched._targets import detected
from tirsched._toolchain import cuda_version, require_host_compiler, use_pip_cuda
from tirsched.schedules._hardware import gpu_for

_COMPILER_SETTINGS = ("TVM_CUDA_", "TVM_KERNEL_", "NVCC_", "CUDA_PATH")  # variables' prefixes
_DIGEST_BYTES = 32


@functools.cache
def compiled(kernel: str, arguments: Arguments, device: torch.device) -> Callable[..., None]:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors must be on a CUDA device or the CPU, got {device}")
    on_gpu, logs = device.type == "cuda", os.environ.get("TIRSCHED_LOGS") or None
    target, lookup = detected(device.index) if on_gpu else Target("llvm"), lookup_in(logs)
    facts = [kernel, arguments, str(target), _sources(), tvm.__version__, tvm_ffi.__version__]
    if on_gpu:
        facts += [gpu_for(target), cuda_compiler(), logs and (Path(logs) / RECORDS).read_bytes()]
    path = _folder() / f"{kernel}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.so"
    if stored := _load(path):
        return stored
    func = kernel_function(kernel, arguments)
    with target:
        library = plan(func, target, lookup).build() if on_gpu else tvm.compile(func)
    try:
        _store(library, path)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"kernels are not cached in {path.parent}: {error}", stacklevel=2)
    return library.mod["main"]


def cuda_compiler() -> list[object]:
    """All that decides what the same source compiles to."""
    use_pip_cuda()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_SETTINGS))
    nvcc = shutil.which("nvcc")
    return [cuda_version(), nvcc and os.path.realpath(nvcc), settings]


def _folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TIRSCHED_CACHE") or shared / "tirsched")


@functools.cache
def _sources() -> str:
    """A digest of the code and the shipped logs, from which every kernel follows."""
    roots = [Path(p.__path__[0]) for p in (tirsched, schedules, tir_kernels, tuning_logs)]
    files = {f.resolve() for r in roots for f in r.rglob("*") if f.suffix in (".py", ".json")}
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()


def _load(path: Path) -> Callable[..., None] | None:
    """A file ends with its own digest, since loading a truncated library kills the process."""
    try:
        data = path.read_bytes()
        if hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]:
            return tvm.runtime.load_module(str(path))["main"]
        warnings.warn(f"{path} is damaged, and is built again", stacklevel=2)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, RuntimeError) as error:
        warnings.warn(f"{path} does not load, and is built again: {error}", stacklevel=2)
    return None


def _store(library: tvm.runtime.Executable, path: Path) -> None:
    """Another process sees the whole file, or none."""
    require_host_compiler()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        library.export_library(str(draft))
        with draft.open("ab") as file:
            file.write(hashlib.sha256(draft.read_bytes()).digest())
        draft.replace(path)
