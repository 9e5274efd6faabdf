"""Peers of a mixture of experts, and of its routing: PyTorch's own operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.moe import Moe, MoeRoute


def of_moe(subject: Moe, ampere_form: bool) -> dict[str, Peer]:
    """It has 16-bit weights, whatever ours are."""
    experts = subject.arguments["experts"]

    def widened(*inputs: Tensor) -> Sequence[object]:
        own = subject.named(inputs[:-1])
        for name in ("up", "down"):
            matrices = [subject.matrix(own, name, e, torch.bfloat16) for e in range(experts)]
            own[name] = torch.stack(matrices).mT
        return own, own["x"].bfloat16(), own["ids"], own["gates"]

    return {"torch-grouped": Peer(prepared(widened, lambda *given: grouped(subject, *given)))}


def grouped(subject: Moe, own: dict[str, Tensor], x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """`own` has the matrices "up" and "down" as `[expert, k, n]`, and any biases."""
    experts, order = ids.flatten().int().sort()
    every = torch.arange(subject.arguments["experts"], dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def linear(name: str, rows: Tensor) -> Tensor:
        out = grouped_mm(rows, own[name], offs=ends)
        return (
            out + own[f"{name}_bias"][experts].to(out.dtype) if subject.arguments["bias"] else out
        )

    results = linear("down", subject.activated(linear("up", x[order // ids.shape[1]])))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return torch.bmm(gates.to(x.dtype)[:, None], results[places].view(*ids.shape, -1))[:, 0]


def of_routing(subject: MoeRoute, ampere_form: bool) -> dict[str, Peer]:
    return {"pytorch": Peer(lambda *tensors: subject.compute(tensors, torch.float32)[0])}
