"""The kernels as PyTorch operators, for inference."""

from tirsched._torch.operator import torch_operator as _operator
from tirsched.tir_kernels._attention import operators as _attention
from tirsched.tir_kernels._moe import experts as _experts
from tirsched.tir_kernels._moe import routing as _routing
from tirsched.tir_kernels._products import gemm as _gemm
from tirsched.tir_kernels._products import gemv as _gemv
from tirsched.tir_kernels._products import low_precision as _low
from tirsched.tir_kernels._scan import delta as _delta
from tirsched.tir_kernels._scan import operators as _scan

# Each is named here, and not made in a loop, so that an editor knows its signature.
attention = _operator(_attention.attention_operator)
chunk_scan = _operator(_scan.chunk_scan_operator)
gated_delta = _operator(_delta.gated_delta_operator)
gated_delta_step = _operator(_delta.gated_delta_step_operator)
gemm = _operator(_gemm.gemm_operator)
gemm_fp8 = _operator(_low.gemm_fp8_operator)
gemm_int4 = _operator(_low.gemm_int4_operator)
gemv = _operator(_gemv.gemv_operator)
gemv_q4 = _operator(_gemv.gemv_q4_operator)
grouped_gemm = _operator(_gemm.grouped_gemm_operator)
grouped_gemm_fp8 = _operator(_low.grouped_gemm_fp8_operator)
latent_attention = _operator(_attention.latent_attention_operator)
moe = _operator(_experts.moe_operator)
moe_gemv = _operator(_gemv.moe_gemv_operator)
moe_gemv_q4 = _operator(_gemv.moe_gemv_q4_operator)
moe_route = _operator(_routing.moe_route_operator)
paged_attention = _operator(_attention.paged_attention_operator)
paged_attention_append = _operator(_attention.paged_attention_append_operator)
ssd = _operator(_scan.ssd_operator)
ssd_step = _operator(_scan.ssd_step_operator)

__all__ = [name for name in dir() if not name.startswith("_")]
