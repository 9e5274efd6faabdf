"""Quantises a linear layer to int4 and to fp8, and multiplies with each."""

import numpy as np
import torch
from common import DEVICE, build, normal

from tirsched import tir_kernels

M, N, K = 20, 256, 512
x, w = normal(M, K), normal(N, K) / K**0.5
exact = x.double() @ w.double().T


def tensors(arrays: tuple[np.ndarray, ...]) -> list[torch.Tensor]:
    """By their bytes, since PyTorch does not know NumPy's 8-bit floats."""
    raw = (torch.from_numpy(array.view(np.uint8)).to(DEVICE) for array in arrays)
    return [data.view(getattr(torch, str(a.dtype))) for data, a in zip(raw, arrays, strict=True)]


def report(name: str, out: torch.Tensor) -> None:
    error = float((out - exact).norm() / exact.norm())
    assert error < 0.15
    print(f"{name} on {DEVICE}: {error:.1%} from the unquantised product")


out = torch.empty(M, N, dtype=torch.half, device=DEVICE)
build(tir_kernels.gemm_int4(m=M, n=N, k=K))(x, *tensors(tir_kernels.quantize_int4(w.cpu())), out)
report("int4", out)

if DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0):
    left = tensors(tir_kernels.quantize_fp8(x.cpu(), block="1x128"))
    right = tensors(tir_kernels.quantize_fp8(w.cpu(), block="128x128"))
    out = out.bfloat16()
    build(tir_kernels.gemm_fp8(m=M, n=N, k=K))(*left, *right, out)
    report("fp8", out)
