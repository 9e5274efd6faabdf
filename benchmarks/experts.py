"""Times a whole mixture-of-experts layer, from the router's logits to the summed output."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from expert_peers import LAYERS
from rows import print_rows
from torch import Tensor

from tirsched._logs.reader import lookup_in
from tirsched._measure.bench import measure_kernel
from tirsched._measure.checker import Call
from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.moe import Moe
from tirsched._measure.subjects import subject_for
from tirsched._plan import plan
from tirsched._targets import target_for
from tirsched._workload import Workload, parse_workload

WORKLOADS = Path(__file__).with_name("mixtures.txt").read_text().split()


class Routed(Moe):
    """One token reads few experts. So that none is cached, a call then has several turns, each
    with its own experts and its own output."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.arguments, "cuda", subject_for(workload).workspace)
        self.tokens, self.experts, self.top_k = (
            self.arguments[name] for name in ("tokens", "experts", "top_k")
        )
        self.turns = self.experts // self.top_k if self.tokens == 1 else 1

    def inputs(self) -> list[Tensor]:
        x, ids, gates, *rest = super().inputs()
        logits = torch.randn(
            self.turns, self.tokens, self.experts, device="cuda", generator=self.generator
        )
        for turn, own in enumerate(logits):
            own[:, turn :: self.turns] += 16 * (self.turns > 1)
        return [x, logits, ids, gates, *rest]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, logits, _, _, *rest = inputs
        chosen = (own.topk(self.top_k) for own in logits)
        return [Moe.compute(self, [x, i, g.softmax(-1), *rest], dtype)[0] for g, i in chosen]

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        return super().bytes_read(inputs) * self.turns


def built(workload: Workload) -> Call:
    return plan(workload.func(), target_for(workload.form), lookup_in(None)).build().mod["main"]


def ours(subject: Routed, route: Call, layer: Call) -> Call:
    def call(x: Tensor, logits: Tensor, ids: Tensor, gates: Tensor, *rest: Tensor) -> None:
        for own, out in zip(logits, rest[-subject.turns :], strict=True):
            route(own, ids, gates)
            layer(x, ids, gates, *rest[: -subject.turns], out)

    return call


def peer(subject: Routed, name: str) -> Peer:
    def converted(x: Tensor, logits: Tensor, *rest: Tensor) -> Sequence[Any]:
        own = subject.named([x, *rest[: -subject.turns]]) | {"logits": logits}
        return LAYERS[name](subject, own), x, logits

    def call(layer: Call, x: Tensor, logits: Tensor) -> object:
        return tuple(layer(x, own) for own in logits)

    return Peer(prepared(converted, call), same_result=name == "torch-grouped")


def measure(text: str) -> dict[str, Any]:
    workload = parse_workload(text)
    subject, weights = Routed(workload), workload.arguments["weights"]
    sizes = f"tokens={subject.tokens},experts={subject.experts},top_k={subject.top_k}"
    kernel = ours(subject, built(parse_workload(f"moe_route:{sizes}")), built(workload))
    names = {"q4": ["marlin"], "mxfp4": ["triton-moe"], "fp8": ["deepgemm"]}
    peers = {n: peer(subject, n) for n in names.get(weights, ["torch-grouped", "triton-moe"])}
    row = measure_kernel(text, kernel, subject, peers)
    for times, keys in ((row, ("us", "peer_us")), (row["peers"], [*row["peers"]])):
        times |= {key: round(times[key] / subject.turns, 2) for key in keys}
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="the workloads that contain it")
    print_rows(parser, lambda given: (measure(text) for text in WORKLOADS if given.only in text))
