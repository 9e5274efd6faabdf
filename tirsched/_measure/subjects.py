"""Each kernel's reference, and its peers."""

from collections.abc import Callable
from typing import Any

from tirsched._measure.peers import attention, delta, low_precision, moe, paged, products, scan
from tirsched._measure.peers.peer import Peer
from tirsched._measure.references.attention import Attention, LatentAttention
from tirsched._measure.references.delta import GatedDelta
from tirsched._measure.references.gemm import Gemm, GroupedGemm
from tirsched._measure.references.gemv import Gemv, MoeGemv
from tirsched._measure.references.low_precision import GemmFp8, GemmInt4
from tirsched._measure.references.moe import Moe, MoeRoute
from tirsched._measure.references.scan import ChunkScan, Ssd, SsdStep
from tirsched._measure.references.subject import Subject
from tirsched._workload import Workload
from tirsched.tir_kernels._spec import KERNELS

Peers = Callable[[Any, bool], dict[str, Peer]]  # of a subject, and whether it is the Ampere form
SUBJECTS: dict[str, tuple[type[Subject], Peers]] = {
    "attention": (Attention, attention.peers),
    "paged_attention": (Attention, attention.peers),
    "latent_attention": (LatentAttention, paged.of_latent),
    "ssd": (Ssd, scan.of_ssd),
    "chunk_scan": (ChunkScan, scan.of_chunk_scan),
    "ssd_step": (SsdStep, scan.of_step),
    "gated_delta": (GatedDelta, delta.of_whole),
    "gated_delta_step": (GatedDelta, delta.of_step),
    "gemm": (Gemm, products.of_gemm),
    "gemm_fp8": (GemmFp8, low_precision.of_fp8),
    "grouped_gemm_fp8": (GemmFp8, low_precision.of_fp8),
    "gemm_int4": (GemmInt4, low_precision.of_int4),
    "grouped_gemm": (GroupedGemm, products.of_grouped_gemm),
    "gemv": (Gemv, products.of_gemv),
    "gemv_q4": (Gemv, products.of_gemv),
    "moe": (Moe, moe.of_moe),
    "moe_route": (MoeRoute, moe.of_routing),
    "moe_gemv": (MoeGemv, products.of_moe_gemv),
    "moe_gemv_q4": (MoeGemv, products.of_moe_gemv),
}


def subject_for(workload: Workload, device: str = "cuda") -> Subject:
    workload.require_sizes()
    workspace, arguments = KERNELS[workload.kernel].workspace, workload.arguments
    return SUBJECTS[workload.kernel][0](arguments, device, workspace(arguments) if workspace else 0)


def peers_for(workload: Workload, subject: Subject) -> dict[str, Peer]:
    return SUBJECTS[workload.kernel][1](subject, workload.form == "a100")
