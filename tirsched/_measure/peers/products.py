"""Peers of GEMV and of the 16-bit GEMMs."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from tirsched._measure.peers.dlight import expert_bound_gemv, half_sum_gemv, stock_build
from tirsched._measure.peers.low_precision import marlin
from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.gemm import Gemm, GroupedGemm
from tirsched._measure.references.gemv import Gemv, MoeGemv
from tirsched._measure.references.weights import dequantize


def of_gemv(subject: Gemv, ampere_form: bool) -> dict[str, Peer]:
    stock = {"dlight": Peer(stock_build(half_sum_gemv(subject.arguments)))}
    if "group" in subject.arguments:
        return stock | marlin(subject)
    cublas = Peer(lambda x, w, out: torch.mm(x, subject.matrix([w], w.dtype), out=out))
    return stock | {"cublas": cublas}


def of_moe_gemv(subject: MoeGemv, ampere_form: bool) -> dict[str, Peer]:
    return {"dlight": Peer(stock_build(expert_bound_gemv(subject.arguments)))}


def of_gemm(subject: Gemm, ampere_form: bool) -> dict[str, Peer]:
    def widened(x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        return x, subject.right(dequantize(rest[:-1], x.dtype)), rest[-1]

    return {"cublas": Peer(prepared(widened, lambda x, w, out: torch.matmul(x, w, out=out)))}


def of_grouped_gemm(subject: GroupedGemm, ampere_form: bool) -> dict[str, Peer]:
    groups, m = subject.arguments["groups"], subject.arguments["m"]
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device=subject.device) * m

    def batched(x: Tensor, w: Tensor, counts: Tensor, out: Tensor) -> Tensor:
        return torch.bmm(x.view(groups, m, -1), subject.right(w), out=out.view(groups, m, -1))

    def grouped(x: Tensor, w: Tensor, counts: Tensor, out: Tensor) -> Tensor:
        return grouped_mm(x, subject.right(w), offs=ends)

    # PyTorch's grouped product has no other type.
    return (
        {"torch-grouped": Peer(grouped)}
        if subject.dtype == torch.bfloat16
        else {"cublas": Peer(batched)}
    )
