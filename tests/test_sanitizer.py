import shutil

import pytest
from support import run_python

SCRIPT = """
from support import A100, H100, check_on_gpu
for target in (H100, A100):
    for text in {texts}:
        check_on_gpu(text, target)
"""
FAMILIES = {
    "gemv": [
        "gemv:n=33,k=1027",
        "gemv_q4:n=33,k=1056",
        "gemv_q4:n=33,k=288,m=3",
        "moe_gemv:experts=3,top_k=2,n=9,k=72",
    ],
    "gemm": ["gemm:m=1100,n=2120,k=200", "gemm:m=20,n=264,k=4104,layout=kn"],
    "grouped": ["grouped_gemm:groups=3,m=70,n=136,k=72", "gemm:m=33,n=35,k=37"],
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_memcheck(family):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not on PATH")
    # PyTorch's allocator would hide an overrun inside its own larger blocks.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode=9",
    ]
    only_ours = ["--kernel-name", "kns=main_kernel", "--report-api-errors", "no"]
    output = run_python("-c", SCRIPT.format(texts=FAMILIES[family]), under=[*sanitizer, *only_ours])
    assert "ERROR SUMMARY: 0 errors" in output
