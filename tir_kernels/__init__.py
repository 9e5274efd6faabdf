"""Plain TensorIR kernels: what to compute, with no threads. Each also runs on a CPU."""

from tirsched.tir_kernels._attention.latent import latent_attention
from tirsched.tir_kernels._attention.spec import attention, paged_attention
from tirsched.tir_kernels._moe.experts import moe
from tirsched.tir_kernels._moe.routing import moe_route
from tirsched.tir_kernels._products.gemm import gemm, grouped_gemm
from tirsched.tir_kernels._products.gemv import gemv, gemv_q4, moe_gemv, moe_gemv_q4
from tirsched.tir_kernels._products.low_precision import gemm_fp8, gemm_int4, grouped_gemm_fp8
from tirsched.tir_kernels._products.quantize import (
    quantize_fp8,
    quantize_int4,
    quantize_mxfp4,
    quantize_q4,
)
from tirsched.tir_kernels._scan.delta import gated_delta, gated_delta_step
from tirsched.tir_kernels._scan.spec import chunk_scan, ssd, ssd_stages, ssd_step

__all__ = [
    "attention",
    "chunk_scan",
    "gated_delta",
    "gated_delta_step",
    "gemm",
    "gemm_fp8",
    "gemm_int4",
    "gemv",
    "gemv_q4",
    "grouped_gemm",
    "grouped_gemm_fp8",
    "latent_attention",
    "moe",
    "moe_gemv",
    "moe_gemv_q4",
    "moe_route",
    "paged_attention",
    "quantize_fp8",
    "quantize_int4",
    "quantize_mxfp4",
    "quantize_q4",
    "ssd",
    "ssd_stages",
    "ssd_step",
]
