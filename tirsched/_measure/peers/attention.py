"""Peers of attention. PyTorch's read a contiguous cache, where ours may read shuffled pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

from tirsched._measure.checker import Call
from tirsched._measure.peers import paged
from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.attention import Attention


def peers(subject: Attention, ampere_form: bool) -> dict[str, Peer]:
    given = subject.arguments
    q_len, kv_len, causal = given["q_len"], given["kv_len"], given["causal"]
    shift, hopper = subject.shift(q_len, kv_len), torch.cuda.get_device_capability() >= (9, 0)
    hides = bool(causal) and (q_len > 1 or shift < kv_len - 1)
    by_tensor = given["mask"] or given["bias"]
    calls: dict[str, Call] = {}
    if given["sinks"]:  # PyTorch has no kernel with them; they cost nothing next to the keys
        without = Attention(given | {"sinks": False}, subject.device, subject.workspace)
        return {n: Peer(p.call, same_result=False) for n, p in peers(without, ampere_form).items()}
    if given.get("cache_dtype"):
        return paged.of_fp8(subject, hopper and not ampere_form)
    if by_tensor or given["window"] or given["softcap"] or (hides and shift):
        calls["flex"] = _flex(subject)
    else:
        if subject.v_dim == given["dim"]:
            calls["flash"] = partial(_sdpa, subject, SDPBackend.FLASH_ATTENTION, hides)
        if not (calls and ampere_form and hopper):
            calls["cudnn"] = partial(_sdpa, subject, SDPBackend.CUDNN_ATTENTION, hides)
    found = {n: Peer(prepared(partial(_by_head, subject), call)) for n, call in calls.items()}
    if hopper and not ampere_form and not by_tensor and shift == kv_len - q_len:
        in_pages = given.get("page") and not given["append"]
        found["fa3"] = (paged.flash_attention_3 if in_pages else _flash_attention_3)(subject)
    return found


def _by_head(subject: Attention, *arguments: Tensor) -> Sequence[Tensor | None]:
    """q, k and v as [B,H,S,D], and then the mask and the bias."""
    tensors, batch = subject.named(arguments), subject.arguments["batch"]
    k, v = tensors.get("k"), tensors.get("v")
    if k is None or v is None or "new_k" in tensors:
        _, _, *gathered = zip(*subject.sequences(tensors), strict=True)
        k, v = (
            torch.stack([one.transpose(0, 1) for one in part]).transpose(1, 2) for part in gathered
        )
    views = (t.view(batch, -1, *t.shape[-2:]).transpose(1, 2) for t in (tensors["q"], k, v))
    return *views, tensors.get("mask"), tensors.get("bias")


def _sdpa(
    subject: Attention, backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor, *_: None
) -> Tensor:
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=subject.scale, enable_gqa=subject.group > 1
        )
    return out.transpose(1, 2)


def _flash_attention_3(subject: Attention) -> Peer:
    given = subject.arguments
    starts = paged.offsets(subject, given["kv_len"])

    def packed(*tensors: Tensor) -> Sequence[Tensor]:
        by_head: Any = _by_head(subject, *tensors)[:3]
        return [tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in by_head]

    return Peer(prepared(packed, partial(paged.fa3_forward(subject), kv_offsets=starts)))


def _flex(subject: Attention) -> Call:
    """The block mask is built once, outside the timing."""
    given, compiled = subject.arguments, torch.compile(flex.flex_attention, dynamic=False)
    q_len, kv_len, window, softcap = (given[n] for n in ("q_len", "kv_len", "window", "softcap"))
    mask_axes, bias_axes = subject.letters("mask"), subject.letters("bias")
    group, causal, shift = subject.group, bool(given["causal"]), subject.shift(q_len, kv_len)
    block_masks: list[Any] = []

    def element(tensor: Tensor, letters: str, b: Any, h: Any, i: Any, j: Any) -> Tensor:
        at = {"1": 0, "b": b, "h": h, "g": h // group, "q": i, "k": j}
        return tensor[at[letters[0]], at[letters[1]], at[letters[2]], at[letters[3]]]

    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Any:
        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            seen = j >= 0 if mask is None else element(mask, mask_axes, b, h, i, j)
            seen = seen & (j - i <= shift) if causal else seen
            return seen & ((j - i - shift).abs() < window) if window else seen

        def adjust(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            score = softcap * torch.tanh(score / softcap) if softcap else score
            return score if bias is None else score + element(bias, bias_axes, b, h, i, j)

        if not block_masks:
            by_batch, by_head = (axis != "1" for axis in (mask_axes or "11")[:2])
            sizes = given["batch"] if by_batch else None, given["heads"] if by_head else None
            block_masks.append(flex.create_block_mask(visible, *sizes, q_len, kv_len, q.device))
        out: Any = compiled(q, k, v, adjust, block_masks[0], subject.scale, group > 1)
        return out.transpose(1, 2)

    return call
