"""Llama-3-8B's up projection at one token: what is chosen for it, and how fast that is."""

import subprocess
import sys
import tempfile

import numpy as np
import tvm

from tirsched import tir_kernels

N, K = 14336, 4096
WORKLOAD = f"gemv:n={N},k={K},dtype=float16"


def tirsched_command(*arguments: str) -> None:
    print(f"\n$ tirsched {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tirsched", *arguments], check=True)


def check_on_cpu() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((1, K), np.float32).astype(np.float16)
    w = (random.standard_normal((N, K), np.float32) / K**0.5).astype(np.float16)
    out = tvm.runtime.tensor(np.full((1, N), np.nan, np.float16))
    kernel = tvm.compile(tir_kernels.gemv(n=N, k=K), "llvm")
    kernel(tvm.runtime.tensor(x), tvm.runtime.tensor(w), out)
    exact = x.astype(np.float64) @ w.astype(np.float64).T
    np.testing.assert_allclose(out.numpy(), exact, rtol=2**-11, atol=1e-4)
    print("The plain kernel matches float64 on the CPU.")


if tvm.cuda().exist:
    if tvm.cuda().compute_version == "9.0":
        tirsched_command("show", WORKLOAD, "--target", "h100")
    else:
        tirsched_command("show", WORKLOAD, "--target", "a100")
    tirsched_command("bench", WORKLOAD)
    print("\nThe result was checked against float64 first. `cublas` is PyTorch's own product.")
else:
    check_on_cpu()
    with tempfile.TemporaryDirectory() as folder:
        for target in ("h100", "a100"):
            tirsched_command("compile", WORKLOAD, "--target", target, "-o", f"{folder}/{target}.so")
    print("\nNo GPU was found, so nothing was timed.")
