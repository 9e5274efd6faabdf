"""Lets kernels with wgmma build inside `with target` on a detected H100.

TVM names that GPU `sm_90`, and compiles for exactly the current target's name. Only `sm_90a`, the
same GPU, has wgmma.
"""

import functools
from typing import Any

import tvm_ffi
from tvm.target import Target

COMPILER_HOOK = "tvm_callback_cuda_compile"  # TVM lets anyone replace it


@functools.cache
def compile_wgmma_for_sm90a() -> None:
    """From now on. All other code goes to the present compiler as before."""
    compile_cuda = tvm_ffi.get_global_func(COMPILER_HOOK)

    def compile_for_its_target(code: str) -> Any:
        target = Target.current(allow_none=True)
        if target is None or target.attrs.get("arch") != "sm_90" or "wgmma" not in code:
            return compile_cuda(code)
        with Target({**target.export(), "arch": "sm_90a"}):
            return compile_cuda(code)

    tvm_ffi.register_global_func(COMPILER_HOOK, compile_for_its_target, override=True)
