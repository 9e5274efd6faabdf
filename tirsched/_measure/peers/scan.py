"""Peers of Mamba-2's scan."""

from typing import Any

from torch import Tensor

from tirsched._measure.peers.peer import Peer
from tirsched._measure.references.scan import ChunkScan, Ssd, SsdStep


def of_ssd(subject: Ssd, ampere_form: bool) -> dict[str, Peer]:
    given = subject.arguments

    def call(*tensors: Tensor) -> Any:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        views = subject.apart(subject.named(tensors))
        for name in {"x", "dt", "B", "C", "z"} & views.keys() if given["packed"] else ():
            views[name] = views[name].unflatten(0, (given["batch"], -1))
        return mamba_chunk_scan_combined(
            *(views[name] for name in ("x", "dt", "A", "B", "C")),
            given["chunk"],
            **{name: views.get(name) for name in ("D", "z", "dt_bias", "initial_states")},
            dt_softplus=given["softplus"],
            dt_limit=given["dt_limit"],
            return_final_states=given["final_states"],
        )

    return {"mamba-ssm": Peer(call)}


def of_chunk_scan(subject: ChunkScan, ampere_form: bool) -> dict[str, Peer]:
    def call(*tensors: Tensor) -> Any:
        from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd

        views = subject.apart(subject.named(tensors))
        states = (
            views["states"] if subject.arguments["state_layout"] == "pn" else views["states"].mT
        )
        given = (views[name] for name in ("CB", "x", "steps", "a", "C"))
        return _chunk_scan_fwd(*given, states, D=views.get("D"), z=views.get("z"))[0]

    def read(*tensors: Tensor) -> Tensor:
        return subject.apart(subject.named(tensors))["x"].sum()

    if subject.arguments["packed"]:  # mamba-ssm numbers the chunks of packed sequences otherwise
        return {"read": Peer(read, same_result=False)}
    return {"mamba-ssm": Peer(call)}


def of_step(subject: SsdStep, ampere_form: bool) -> dict[str, Peer]:
    return {"read": Peer(lambda state, *_: state.sum(), same_result=False)}
