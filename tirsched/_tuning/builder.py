"""A MetaSchedule builder whose workers import TVM once."""

import os
import queue
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.builder import BuilderInput, BuilderResult, PyBuilder
from tvm.target import Target

from tirsched._plan import cuda_source
from tirsched._targets import present_gpu
from tirsched._toolchain import compile_source
from tirsched._tuning.worker import TaskFailed, Worker
from tirsched.schedules._space import lower

_BUILD_SECONDS, _MOST_WORKERS = 180, 16
Make = Callable[[Any, Target], tvm.runtime.Executable]

_library: tvm.runtime.Executable  # the last that this worker process built


@derived_object
class Builder(PyBuilder):
    """Builds for `arch`, the measuring GPU's, which the target need not name."""

    def __init__(self, workers: list[Worker], folder: Path, arch: int) -> None:
        self.folder, self.arch = folder, arch
        self.idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            self.idle.put(worker)

    def build(self, build_inputs: list[BuilderInput]) -> list[BuilderResult]:
        """As many threads as there are workers may call this at once."""
        return [self.built(_lowered, item.mod, item.target) for item in build_inputs]

    def built(self, make: Make, source: Any, target: Target) -> BuilderResult:
        """A library of `make(source, target)`, which is called in a worker."""
        worker = self.idle.get()
        try:
            worker.call(_BUILD_SECONDS, _build, make, source, target, self.arch)
            return BuilderResult(_save(worker, self.folder), None)
        except TaskFailed as error:
            return BuilderResult(None, str(error))
        finally:
            self.idle.put(worker)


def worker_count(builds: int) -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS, builds)


@contextmanager
def builders(count: int, arch: int) -> Iterator[tuple[Builder, Executor]]:
    """A builder with `count` workers, and a thread to wait for each."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tirsched-")))
        workers = [stack.enter_context(closing(Worker())) for _ in range(count)]
        for worker in workers:
            worker.wait_ready()
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        yield Builder(workers, folder, arch), threads


def _save(worker: Worker, folder: Path) -> str:
    """A call of its own: on a full disk LLVM ends the process, through no fault of the kernel."""
    path = str(Path(tempfile.mkdtemp(dir=folder)) / "kernel.so")
    try:
        worker.call(_BUILD_SECONDS, _export, path)
    except TaskFailed as error:
        raise RuntimeError(f"cannot write a library in {folder} (full disk?): {error}") from None
    return path


def _export(path: str) -> None:
    _library.export_library(path)


def _lowered(mod: tvm.IRModule, target: Target) -> tvm.runtime.Executable:
    return tvm.compile(lower(target)(mod), target)


def _build(make: Make, source: Any, target: Target, arch: int) -> None:
    global _library

    def compile_checked(code: str) -> bytearray:
        compiled = compile_source(code, arch)
        if compiled.fault:
            raise RuntimeError(f"rejected: {compiled.fault}")
        return bytearray(compiled.cubin)

    # This is TVM's hook for a CUDA compiler, and the process is ours alone.
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_checked, override=True)
    _library = make(source, target)
    if present_gpu() is None:  # TVM then calls no compiler
        compile_checked(cuda_source(_library))
