import os
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import nvrtc

import tirsched
from tirsched._targets import present_gpu

HEADERS = "cuda/std/cstdint", "cuda/std/type_traits", "cuda_fp16.h", "cuda_bf16.h"

tirsched.use_pip_cuda()


def pytest_collection_modifyitems(config, items):
    reasons = {} if present_gpu() else {"gpu": "needs a CUDA GPU, and none was found"}
    if reasons and "slow" not in config.option.markexpr:
        reasons["slow"] = "too slow for CI; `pytest -m slow` runs it"
    for item in items:
        for marker, reason in reasons.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    os.environ["TIRSCHED_CACHE"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True, scope="session")
def precompiled_headers():
    """Parsing them takes NVRTC longer than most kernels do. The machine code is the same."""
    compile_program = nvrtc.nvrtcCompileProgram
    with tempfile.TemporaryDirectory() as folder:
        header = Path(folder, "headers.h")
        header.write_text("".join(f"#include <{name}>\n" for name in HEADERS))
        more = ["--pch", "--pch-messages=false", f"--pch-dir={folder}", f"--pre-include={header}"]

        def with_headers(program, _, options):
            if threading.current_thread() is threading.main_thread():  # one writer for the folder
                options = [*options, *map(os.fsencode, more)]
            return compile_program(program, len(options), options)

        with mock.patch.object(nvrtc, "nvrtcCompileProgram", with_headers):
            yield


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Parallel workers share one GPU, and some tests take gigabytes."""
    yield
    torch.cuda.empty_cache()
