"""Times seeded, untuned shapes through `torch_ops`, beside cuBLAS and cuDNN."""

import argparse
import math
import operator
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from rivals import Rivals
from rows import print_rows
from sweep_shapes import Attention, Product, attentions, products
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tirsched import torch_ops
from tirsched._logs.reader import untuned
from tirsched._measure.timing import Replay, compare

COLD_BYTES, MOST_COPIES, GRAPH_SECONDS = 400e6, 100, 5e-4
PEER_DIFFERENCE = 2**-6  # of two bfloat16 results, by their norm
SETTINGS = "alone", "behind"  # a copy of itself, and a kernel with which no launch overlaps
Shape = Product | Attention
Call = Callable[..., Tensor]
SWEEPS: dict[str, tuple[Callable[[int], Iterator[Shape]], str]] = {
    "products": (products, "cublas"),
    "attention": (attentions, "cudnn"),
}
RIVALS = {"products": 5, "attention": 3}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def contenders(shape: Shape) -> tuple[list[Tensor], Call, Call]:
    """Inputs, our call and the peer's. Both allocate their output."""
    if isinstance(shape, Product):
        m, n, k, *batch = shape if shape.batch > 1 else shape[:3]
        return [normal(*batch, m, k), normal(*batch, n, k)], torch_ops.gemm, lambda x, w: x @ w.mT
    batch_size, q_len, kv_len, heads, kv_heads, dim, causal, padded = shape
    tensors = [normal(batch_size, q_len, heads, dim)]
    tensors += [normal(batch_size, kv_len, kv_heads, dim) for _ in "kv"]
    lengths = torch.randint(kv_len // 2, kv_len + 1, (batch_size, 1, 1, 1), device="cuda")
    mask = torch.arange(kv_len, device="cuda") < lengths if padded else None
    # cuDNN takes an additive mask, with rows that start on 16 bytes.
    bias = None if mask is None else normal(batch_size, 1, 1, -(-kv_len // 8) * 8)[..., :kv_len]
    if mask is not None and bias is not None:
        bias.zero_().masked_fill_(~mask, -torch.inf)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch_ops.attention(q, k, v, mask=mask, causal=causal)

    def peer(*given: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in given)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(
                q, k, v, bias, is_causal=causal, enable_gqa=heads > kv_heads
            )
        return out.transpose(1, 2)

    return tensors, ours, peer


def measure(shape: Shape, rivals: int = 0) -> dict[str, Any]:
    """`us` and `peer_us` are of the setting in which ours does worse."""
    torch.manual_seed(0)
    tensors, ours, peer = contenders(shape)
    with (
        mock.patch("tirsched._torch.library.lookup_in", lambda _: untuned()),
        mock.patch("tirsched._torch.eager.compiled", kernels := Rivals(rivals)),
    ):
        ours(*tensors)
    calls, wanted = kernels.calls(ours), peer(*tensors).float()
    errors = [float((call(*tensors).float() - wanted).norm() / wanted.norm()) for call in calls]
    if not all(error < PEER_DIFFERENCE for error in errors):
        raise RuntimeError(f"{shape}: the results differ from the peer's by {errors}")
    theirs, own, *others = times_us([peer, *calls], tensors)
    us, peer_us = min(zip(own, theirs, strict=True), key=lambda pair: pair[1] / pair[0])
    # As in the tuner, a rival wins only by what it gains in both settings.
    regret = max(min(map(operator.truediv, own, other)) for other in (own, *others))
    speedups = dict(zip(SETTINGS, map(operator.truediv, theirs, own), strict=True))
    times = {"us": us, "peer_us": peer_us, "regret": regret}
    return {"shape": str(shape), "error": errors[0]} | times | speedups


def times_us(calls: list[Call], tensors: list[Tensor]) -> list[tuple[float, float]]:
    """Of each call, in each of the `SETTINGS`."""
    copies = min(max(int(COLD_BYTES / sum(t.nbytes for t in tensors)), 2), MOST_COPIES)
    sets, counter = [[t.clone() for t in tensors] for _ in range(copies)], normal(1).zero_()
    # The host would set the time of a shorter graph.
    sets *= math.ceil(GRAPH_SECONDS / copies / Replay(calls[0], sets).seconds(3))

    def behind_another(call: Callable[..., object]) -> Replay:
        return Replay(lambda *given: (counter.add_(1), call(*given)), sets)

    replays = [one for call in calls for one in (Replay(call, sets), behind_another(call))]
    another = Replay(lambda: counter.add_(1), [()] * 500)
    *us, other = (one * 1e6 for one in compare([*replays, another], rounds=3, pause=0.01))
    return [(alone, behind - other) for alone, behind in zip(us[::2], us[1::2], strict=True)]


def summary(name: str, seed: int, results: list[dict[str, Any]]) -> dict[str, Any]:
    worst, peer = min(results, key=lambda one: one["peer_us"] / one["us"]), SWEEPS[name][1]
    means = {
        f"mean_{setting}": round(statistics.geometric_mean(one[setting] for one in results), 3)
        for setting in (*SETTINGS, "regret")
    }
    return {
        "workload": f"sweep:{name},worst",
        "us": round(worst["us"], 2),
        "peer": peer,
        "peer_us": round(worst["peer_us"], 2),
        "peers": {peer: round(worst["peer_us"], 2)},
        "error": float(f"{max(one['error'] for one in results):.3g}"),
        "gpu": torch.cuda.get_device_name(),
        "shape": worst["shape"],
        "seed": seed,
        **means,
    }


def rows(given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name in [given.only] if given.only else SWEEPS:
        results, rivals = [], RIVALS[name] if given.rivals is None else given.rivals
        for shape in dict.fromkeys(SWEEPS[name][0](given.seed)):
            results.append(one := measure(shape, rivals))
            print(
                f"{shape}  {one['us']:.1f} us  {one['alone']:.2f}x, {one['behind']:.2f}x",
                flush=True,
            )
        yield summary(name, given.seed, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SWEEPS)
    parser.add_argument("--seed", type=int, default=9, help="the defaults were not fitted on 9")
    parser.add_argument("--rivals", type=int, help="other kernels to time for each shape")
    print_rows(parser, rows)
