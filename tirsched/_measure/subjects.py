"""Each kernel's `Subject`."""

from tirsched._measure.attention import Attention
from tirsched._measure.gemm import Gemm, GroupedGemm
from tirsched._measure.gemv import Gemv, MoeGemv
from tirsched._measure.low_precision import GemmFp8, GemmInt4
from tirsched._measure.ssd import ChunkScan, Ssd, SsdStep
from tirsched._measure.subject import Subject
from tirsched._workload import Workload

_SUBJECTS: dict[str, type[Subject]] = {
    "attention": Attention,
    "paged_attention": Attention,
    "ssd": Ssd,
    "chunk_scan": ChunkScan,
    "ssd_step": SsdStep,
    "gemm": Gemm,
    "gemm_fp8": GemmFp8,
    "grouped_gemm_fp8": GemmFp8,
    "gemm_int4": GemmInt4,
    "grouped_gemm": GroupedGemm,
    "gemv": Gemv,
    "gemv_q4": Gemv,
    "moe_gemv": MoeGemv,
    "moe_gemv_q4": MoeGemv,
}


def subject_for(workload: Workload, device: str = "cuda") -> Subject:
    workload.require_sizes()
    return _SUBJECTS[workload.kernel](workload.arguments, device, workload.form == "a100")
