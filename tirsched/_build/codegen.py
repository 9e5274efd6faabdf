"""Takes apart what TVM does in one step: writing CUDA source, and compiling it into a module.

TVM cannot make a CUDA module from saved bytes where there is no GPU. It can always make one from
the kernels' signatures, and it has hooks for replacing the source and the compiler.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tirsched._build import cache
from tirsched._toolchain import cuda_compiler
from tirsched.schedules.core.sm90a import COMPILER_HOOK, compile_wgmma_for_sm90a

_SOURCE_HOOK = "tvm_callback_cuda_postproc"
_one_at_a_time = threading.Lock()


class Codegen(threading.local):
    """For any thread, within `codegen`. Others' builds pass through its hooks unchanged."""

    only_writing = False
    source: str | None = None

    def __init__(self, target: Target, edit: Any, compile_cuda: Any) -> None:
        self._target, self._edit, self._compile = target, edit, compile_cuda

    def write(self, kernels: tvm.IRModule) -> str:
        """The source of lowered device functions."""
        self.only_writing = True
        try:
            return str(self._module(kernels).inspect_source("cuda"))
        finally:
            self.only_writing = False

    def load(self, signatures: tvm.IRModule, source: str) -> tvm.runtime.Module:
        """Where there is a GPU, this compiles `source`, unless the cache has the result."""
        self.source = source
        try:
            return self._module(signatures)
        finally:
            self.source = None

    def _module(self, kernels: tvm.IRModule) -> tvm.runtime.Module:
        with self._target:
            return tvm_ffi.get_global_func("target.build.cuda")(kernels, self._target)

    def on_source(self, source: str, target: Target) -> str:
        source = self.source or source
        return str(self._edit(source, target) if self._edit and not self.only_writing else source)

    def on_compile(self, source: str) -> Any:
        if self.only_writing:
            return b"not compiled"
        if self.source is None:
            return self._compile(source)
        facts = str(source), str(self._target.attrs["arch"]), cuda_compiler()
        path = cache.path_for("kernels.bin", *facts)
        return cache.remembered(path, lambda: bytes(self._compile(source)))


@contextmanager
def codegen(target: Target) -> Iterator[Codegen]:
    compile_wgmma_for_sm90a()  # it stays, so it must lie under the hooks that go again
    with _one_at_a_time:
        names = _SOURCE_HOOK, COMPILER_HOOK
        before = [tvm_ffi.get_global_func(name, allow_missing=True) for name in names]
        hooks = Codegen(target, *before)
        for name, hook in zip(names, (hooks.on_source, hooks.on_compile), strict=True):
            tvm_ffi.register_global_func(name, hook, override=True)
        try:
            yield hooks
        finally:
            for name, hook in zip(names, before, strict=True):
                tvm_ffi.remove_global_func(name)
                if hook is not None:
                    tvm_ffi.register_global_func(name, hook)


def signatures_of(kernels: tvm.IRModule) -> tvm.IRModule:
    return tvm.IRModule({n: f.with_body(tirx.Evaluate(0)) for n, f in kernels.functions_items()})
