"""The compilers: finding them, and reading what CUDA's says about a kernel."""

import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from tvm.support import cc, nvcc

_COMPILER_SETTINGS = ("TVM_CUDA_", "TVM_KERNEL_", "NVCC_", "CUDA_PATH")  # variables' prefixes
# NVRTC has no standard headers, and TVM's kernels expect these from them.
_PREAMBLE = """
#include <cuda/std/cstdint>
using cuda::std::uint8_t, cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t;
using cuda::std::int8_t, cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t;
struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; };
typedef struct CUtensorMap_st CUtensorMap;
#define INFINITY __int_as_float(0x7f800000)
#define __asm__ asm
#define __volatile__ volatile
"""


def use_pip_cuda() -> None:
    """Points TVM at the NVRTC that `tirsched[cuda]` installs, unless it finds a CUDA toolkit."""
    with contextlib.suppress(RuntimeError):
        if (Path(nvcc.find_cuda_path()) / "include" / "cuda_runtime.h").exists():
            return
    for package in importlib.metadata.distributions(name="nvidia-cuda-cccl"):
        root = Path(str(package.locate_file("nvidia/cu13")))
        options = os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")
        include = shlex.quote(f"-I{root / 'include' / 'cccl'}")
        os.environ |= {"CUDA_PATH": str(root), "TVM_CUDA_NVRTC_EXTRA_OPTS": f"{options} {include}"}


def require_host_compiler() -> None:
    compiler = cc.get_cc()
    if compiler is None or shutil.which(compiler) is None:
        found = f"{compiler} was not found" if compiler else "none was found on PATH"
        raise RuntimeError(f"writing a library needs a C++ compiler such as g++, and {found}")


def cuda_version() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str

    @property
    def registers(self) -> list[int]:
        return [int(count) for count in re.findall(r"Used (\d+) registers", self.log)]

    @property
    def fault(self) -> str | None:
        """Why the code is slower than its schedule intends, if it is."""
        if re.search(r"[1-9]\d* bytes spill", self.log):
            return "it spills registers"
        if "wgmma.mma_async instructions are serialized" in self.log:
            return "ptxas serialised its wgmma instructions"
        return None


def compile_source(source: str, arch: int) -> Compiled:
    """Compiles with TVM's own options. TVM's wrapper drops the log, which is what we are after."""
    from cuda.bindings import nvrtc

    use_pip_cuda()
    include = Path(nvcc.find_cuda_path()) / "include"
    options = [
        f"--gpu-architecture=sm_{arch}{'a' if arch == 90 else ''}",
        "-default-device",
        "--use_fast_math",
        "--no-cache",  # a cached build has no log
        f"-I{include}",
        f"-I{include / 'cccl'}",
        "--ptxas-options=-v",
        "--ptxas-options=--register-usage-level=10",
    ]
    text = _PREAMBLE + source.replace("#include <cuda.h>", "")
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [os.fsencode(o) for o in options]
        )
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed:\n{log.decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Compiled(bytes(cubin), log.decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cuda_compiler() -> list[object]:
    """All that decides what the same source compiles to."""
    use_pip_cuda()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_SETTINGS))
    nvcc = shutil.which("nvcc")
    return [cuda_version(), nvcc and os.path.realpath(nvcc), settings]
