"""Peers of the gated delta rule: FLA's Triton kernels, and FlashInfer's for Hopper."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.delta import GatedDelta

_FLA, _ORDER = "fla.ops.gated_delta_rule", ("q", "k", "v", "g", "beta")


def of_whole(subject: GatedDelta, ampere_form: bool) -> dict[str, Peer]:
    given = subject.arguments

    def fla(*tensors: Tensor) -> Any:
        own = subject.named(tensors)
        series = (own[name][None] if given["packed"] else own[name] for name in _ORDER)
        return importlib.import_module(_FLA).chunk_gated_delta_rule(
            *series,
            scale=given["scale"],
            initial_state=own.get("initial_states"),
            output_final_state=given["final_states"],
            use_qk_l2norm_in_kernel=given["l2norm"],
            cu_seqlens=own.get("offsets"),
        )

    def packed(*tensors: Tensor) -> Sequence[Tensor]:
        """It takes the decay itself, and the gates in float32."""
        q, k, v, g, beta = (one.flatten(0, 1) for one in tensors[:5])
        offsets = torch.arange(given["batch"] + 1, device=q.device) * given["seq"]
        return q, k, v, g.float().exp(), beta.float(), offsets

    def flashinfer(*tensors: Tensor) -> Any:
        call = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
        return call(*tensors[:5], cu_seqlens=tensors[5])

    options = "packed", "scale", "l2norm", "initial_states", "v_dim"
    usual = given["dim"] == 128 and not ampere_form and not any(given[name] for name in options)
    return {"fla": Peer(fla)} | (
        {"flashinfer": Peer(prepared(packed, flashinfer))} if usual else {}
    )


def of_step(subject: GatedDelta, ampere_form: bool) -> dict[str, Peer]:
    kept: list[Any] = []  # so that each call of a graph writes a state that L2 does not hold

    def fla(*tensors: Tensor) -> Any:
        own = subject.named(tensors)
        q, k, v, g, beta = (own[name][:, None] for name in _ORDER)
        step = importlib.import_module(_FLA).fused_recurrent_gated_delta_rule
        options = {"scale": subject.arguments["scale"], "output_final_state": True}
        options["use_qk_l2norm_in_kernel"] = subject.arguments["l2norm"]
        kept.append(step(q, k, v, g=g, beta=beta, initial_state=own["state"], **options))
        return kept[-1]

    return {"fla": Peer(fla, same_result=not subject.arguments["slots"])}
