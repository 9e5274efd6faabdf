"""Plain TensorIR kernels: what to compute, with no threads. Each also runs on a CPU."""

from tirsched.tir_kernels._attention import attention, paged_attention
from tirsched.tir_kernels._gemm import gemm, grouped_gemm
from tirsched.tir_kernels._gemv import gemv, gemv_q4, moe_gemv, moe_gemv_q4
from tirsched.tir_kernels._quantize import quantize_q4
from tirsched.tir_kernels._ssd import chunk_scan, ssd, ssd_stages, ssd_step

__all__ = [
    "attention",
    "chunk_scan",
    "gemm",
    "gemv",
    "gemv_q4",
    "grouped_gemm",
    "moe_gemv",
    "moe_gemv_q4",
    "paged_attention",
    "quantize_q4",
    "ssd",
    "ssd_stages",
    "ssd_step",
]
