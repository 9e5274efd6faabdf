"""Times attention that is written naively in te, with its scores as a tensor, beside its peers."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from rows import print_rows
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from tvm import te, tirx

from tirsched._logs.reader import lookup_in
from tirsched._measure.bench import measure_kernel
from tirsched._measure.peers.attention import peers
from tirsched._measure.peers.peer import Peer
from tirsched._measure.references.attention import Attention
from tirsched._plan import plan
from tirsched._targets import target_for
from tirsched._workload import parse_workload

BATCH, LENGTH, HEADS, KV_HEADS, DIM = 4, 4096, 32, 8, 128
DOCUMENT, CAP, WINDOW = 700, 50.0, 1024
NAMES = ("causal", "alibi", "documents", "softcap-window")


def naive(name: str) -> tirx.PrimFunc:
    q = te.placeholder((BATCH, LENGTH, HEADS, DIM), "float16", "q")
    k, v = (te.placeholder((BATCH, LENGTH, KV_HEADS, DIM), "float16", one) for one in "kv")
    slopes = te.placeholder((HEADS,), "float32", "slopes")
    ids = te.placeholder((BATCH, LENGTH), "int32", "ids")
    rows, group = (BATCH, HEADS, LENGTH), HEADS // KV_HEADS

    def summed(term: Callable[[Any], Any], length: int, combine: Any = te.sum) -> Any:
        axis = te.reduce_axis((0, length))
        return combine(term(axis), axis)

    def product(b: Any, h: Any, i: Any, j: Any) -> Any:
        return summed(lambda d: wide(q[b, i, h, d]) * wide(k[b, j, h // group, d]), DIM)

    def score(b: Any, h: Any, i: Any, j: Any) -> Any:
        value, seen = products[b, h, i, j] / math.sqrt(DIM), j <= i
        if name == "alibi":
            value += slopes[h] * wide(j - i)
        if name == "documents":
            seen = tirx.all(seen, ids[b, i] == ids[b, j])
        if name == "softcap-window":
            value, seen = CAP * te.tanh(value / CAP), tirx.all(seen, i - j < WINDOW)
        return tirx.if_then_else(seen, value, -math.inf)

    def mean(b: Any, i: Any, h: Any, d: Any) -> Any:
        return summed(
            lambda j: exps[b, h, i, j] / totals[b, h, i] * wide(v[b, j, h // group, d]), LENGTH
        )

    products = te.compute((*rows, LENGTH), product)
    scores = te.compute(products.shape, score)
    largest = te.compute(rows, lambda *row: summed(lambda j: scores(*row, j), LENGTH, te.max))
    exps = te.compute(scores.shape, lambda *at: te.exp(scores[at] - largest[at[:-1]]))
    totals = te.compute(rows, lambda *row: summed(lambda j: exps(*row, j), LENGTH))
    means = te.compute(q.shape, mean)
    out = te.compute(q.shape, lambda *at: means[at].astype("float16"))
    return te.create_prim_func([q, k, v, slopes, ids, out])


def wide(value: Any) -> Any:
    return value.astype("float32")


class Own(Attention):
    def __init__(self, name: str) -> None:
        sizes = f"batch={BATCH},q_len={LENGTH},kv_len={LENGTH},heads={HEADS},kv_heads={KV_HEADS}"
        capped = f",softcap={CAP},window={WINDOW}" * (name == "softcap-window")
        super().__init__(
            parse_workload(f"attention:{sizes},dim={DIM},causal=1{capped}").arguments, "cuda"
        )
        self.name, self.places = name, torch.arange(LENGTH, device="cuda")
        self.slopes = 2 ** (-8 / HEADS * torch.arange(1, HEADS + 1, device="cuda"))
        self.ids = (self.places // DOCUMENT).int().repeat(BATCH, 1)

    def inputs(self) -> list[Tensor]:
        return [*super().inputs()[:3], self.slopes, self.ids]

    def _adjusted(self, scores: Tensor, tensors: Any, b: int, rows: slice, queries: int) -> Tensor:
        if self.name == "alibi":
            scores += self.slopes[:, None, None] * (self.places - self.places[rows, None])
        if self.name == "documents":
            scores.masked_fill_(self.ids[b, rows, None] != self.ids[b], -torch.inf)
        return super()._adjusted(scores, tensors, b, rows, queries)

    def peers(self) -> dict[str, Peer]:
        """FlexAttention's block mask is built outside the timing."""
        if self.name not in ("alibi", "documents"):
            return peers(self, ampere_form=False)
        compiled, slopes, ids = torch.compile(flex_attention, dynamic=False), self.slopes, self.ids

        def seen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (j <= i) & (ids[b, i] == ids[b, j]) if self.name == "documents" else j <= i

        def alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + slopes[h] * (j - i)

        blocks = create_block_mask(seen, BATCH, None, LENGTH, LENGTH, "cuda")

        def call(*tensors: Tensor) -> Any:
            q, k, v = (tensor.transpose(1, 2) for tensor in tensors[:3])
            out: Any = compiled(
                q, k, v, alibi if self.name == "alibi" else None, blocks, None, True
            )
            return out.transpose(1, 2)

        return {"flex": Peer(call)}


def measure(name: str, logs: str | None = None) -> dict[str, Any]:
    kernel = plan(naive(name), target_for(None), lookup_in(logs)).build().mod["main"]
    row = measure_kernel(f"own:{name}", kernel, subject := Own(name), subject.peers())
    # A variant is held to the peer that also takes expressions. `peers` has any quicker one's time.
    return (
        row | {"peer": "flex", "peer_us": row["peers"]["flex"]} if "flex" in row["peers"] else row
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMES)
    parser.add_argument("--logs", metavar="DIR", help="logs to prefer to the shipped ones")
    print_rows(
        parser,
        lambda given: (measure(name, given.logs) for name in NAMES if given.only in (None, name)),
    )
