"""A MetaSchedule builder whose workers import TVM once."""

import queue
import tempfile
from pathlib import Path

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

_BUILD_SECONDS = 180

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
        return [self._build_one(item) for item in build_inputs]

    def _build_one(self, item: BuilderInput) -> BuilderResult:
        worker = self.idle.get()
        try:
            worker.call(_BUILD_SECONDS, _build, item.mod, item.target, self.arch)
            return BuilderResult(_save(worker, self.folder), None)
        except TaskFailed as error:
            return BuilderResult(None, str(error))
        finally:
            self.idle.put(worker)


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


def _build(mod: tvm.IRModule, target: Target, arch: int) -> None:
    global _library

    def compile_checked(source: str) -> bytearray:
        compiled = compile_source(source, arch)
        if compiled.fault:
            raise RuntimeError(f"rejected: {compiled.fault}")
        return bytearray(compiled.cubin)

    # This is TVM's hook for a CUDA compiler, and the process is ours alone.
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_checked, override=True)
    _library = tvm.compile(lower(target)(mod), target)
    if present_gpu() is None:  # TVM then calls no compiler
        compile_checked(cuda_source(_library))
