"""The kernels as Relax operators, on `relax.frontend.nn` tensors or on Relax expressions."""

from tirsched._operators import attention as _attention
from tirsched._operators import products as _products
from tirsched._operators import scan as _scan
from tirsched._relax.calls import relax_operator as _operator

attention = _operator(_attention.attention)
chunk_scan = _operator(_scan.chunk_scan)
gemm = _operator(_products.gemm)
gemm_fp8 = _operator(_products.gemm_fp8)
gemm_int4 = _operator(_products.gemm_int4)
gemv = _operator(_products.gemv)
gemv_q4 = _operator(_products.gemv_q4)
grouped_gemm = _operator(_products.grouped_gemm)
grouped_gemm_fp8 = _operator(_products.grouped_gemm_fp8)
moe_gemv = _operator(_products.moe_gemv)
moe_gemv_q4 = _operator(_products.moe_gemv_q4)
paged_attention = _operator(_attention.paged_attention)
paged_attention_append = _operator(_attention.paged_attention_append)
ssd = _operator(_scan.ssd)
ssd_step = _operator(_scan.ssd_step)
