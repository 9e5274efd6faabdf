"""Peers that read a paged cache: FlashAttention-3 and FlashMLA as vLLM builds them, and FlashInfer.

Each gets the cache in its own layout, and FlashInfer and FlashMLA plan outside the timing.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.attention import Attention

_FLASHINFER_WORKSPACE = 256 << 20


def offsets(subject: Attention, step: int) -> Tensor:
    count = subject.arguments["batch"] + 1
    return torch.arange(count, dtype=torch.int32, device=subject.device) * step


def fa3_forward(subject: Attention) -> Callable[..., Tensor]:
    """Its operator takes packed queries, and every argument by position."""
    given = subject.arguments
    q_len, kv_len, causal = given["q_len"], given["kv_len"], bool(given["causal"])
    reach = (given["window"] or 0) - 1  # -1 is no limit
    window = reach, 0 if causal and reach >= 0 else reach
    scores = subject.scale, causal, *window, float(given["softcap"] or 0)
    splits, q_offsets = int(q_len > 1), offsets(subject, q_len)  # with 0 splits, it chooses

    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor | None = None,
        lengths: Tensor | None = None,
        scales: Sequence[Tensor | None] = (None,) * 3,
        kv_offsets: Tensor | None = None,
    ) -> Any:
        importlib.import_module("vllm.vllm_flash_attn._vllm_fa3_C")
        sizes = q_offsets, kv_offsets, None, None, lengths, q_len, kv_len, table
        rest = True, None, splits, None, 0, None, 1, 0, None
        operator = torch.ops._vllm_fa3_C.fwd
        return operator(q, k, v, *[None] * 4, *sizes, *[None] * 5, *scales, *scores, *rest)[0]

    return forward


def _queries(tensors: dict[str, Tensor]) -> Tensor:
    return tensors["q"].flatten(0, -3)


def _by_token(pages: Tensor) -> list[Tensor]:
    """Keys and values as [page id, slot, head, column]."""
    return [pages[:, side].transpose(1, 2).contiguous() for side in (0, 1)]


def flash_attention_3(subject: Attention) -> Peer:
    """With an fp8 cache, it wants the queries in fp8 too."""

    def converted(*arguments: Tensor) -> Sequence[Any]:
        tensors = subject.named(arguments)
        q, pages = _queries(tensors), tensors["pages"]
        common = [q.to(pages.dtype), *_by_token(pages), tensors["table"], tensors["lengths"]]
        if "k_scale" not in tensors:
            return common
        own = torch.ones_like(tensors["k_scale"]), tensors["k_scale"], tensors["v_scale"]
        return [*common, [one.repeat(len(tensors["lengths"]), 1) for one in own]]

    return Peer(prepared(converted, fa3_forward(subject)))


def _workspace(subject: Attention) -> Tensor:
    return torch.zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8, device=subject.device)


def _lists(tensors: dict[str, Tensor], page: int) -> tuple[Tensor, Tensor]:
    """The used pages' ids in one list, and before it where each sequence's begin."""
    counts, table = (tensors["lengths"] + page - 1) // page, tensors["table"]
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), table[used]


def flashinfer_decode(subject: Attention) -> Peer:
    """It has one scale for all heads, so an fp8 cache is rounded to the largest."""
    given, wrappers = subject.arguments, list[Any]()

    def converted(*arguments: Tensor) -> Sequence[Any]:
        tensors, page = subject.named(arguments), given["page"]
        cached, scales = _by_token(tensors["pages"]), {}
        for side, name in enumerate(("k_scale", "v_scale")) if "k_scale" in tensors else ():
            scales[name] = float(tensors[name].max())
            rescaled = cached[side].half() * (tensors[name] / scales[name]).half()[:, None]
            cached[side] = rescaled.to(cached[side].dtype)
        if not wrappers:
            make = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
            wrappers.append(make(_workspace(subject), "NHD", use_tensor_cores=True, backend="fa2"))
            last = (tensors["lengths"] - 1) % page + 1
            sizes = given["heads"], subject.kv_heads, given["dim"], page
            types = {"q_data_type": subject.dtype, "kv_data_type": cached[0].dtype}
            wrappers[0].plan(*_lists(tensors, page), last, *sizes, sm_scale=subject.scale, **types)
        return _queries(tensors), tuple(cached), scales

    return Peer(prepared(converted, lambda q, kv, scales: wrappers[0].run(q, kv, **scales)))


def of_fp8(subject: Attention, hopper: bool) -> dict[str, Peer]:
    given = subject.arguments
    plain = not any(given[name] for name in ("mask", "bias", "append"))
    decodes = given["q_len"] == 1 and not given["window"] and not given["softcap"]
    found = {"flashinfer": flashinfer_decode(subject)} if plain and decodes else {}
    return found | ({"fa3": flash_attention_3(subject)} if plain and hopper else {})


def of_latent(subject: Attention, ampere_form: bool) -> dict[str, Peer]:
    hopper = torch.cuda.get_device_capability() >= (9, 0) and not ampere_form
    found = {"flashinfer": _flashinfer_mla(subject, "fa3" if hopper else "fa2")}
    fits = (subject.arguments["dim"], subject.v_dim, subject.arguments["page"]) == (576, 512, 64)
    return found | ({"flashmla": _flash_mla(subject)} if hopper and fits else {})


def _flashinfer_mla(subject: Attention, backend: str) -> Peer:
    given, dim, wrappers = subject.arguments, subject.v_dim, list[Any]()

    def converted(*arguments: Tensor) -> Sequence[Tensor]:
        tensors, page = subject.named(arguments), given["page"]
        if not wrappers:
            make = importlib.import_module("flashinfer").BatchMLAPagedAttentionWrapper
            wrappers.append(make(_workspace(subject), backend=backend))
            lists = offsets(subject, given["q_len"]), *_lists(tensors, page), tensors["lengths"]
            sizes = given["heads"], dim, given["dim"] - dim, page
            rest = bool(given["causal"]) and given["q_len"] > 1, subject.scale, *[subject.dtype] * 2
            wrappers[0].plan(*lists, *sizes, *rest)
        both = _queries(tensors), tensors["pages"]
        return [part for one in both for part in (one[..., :dim], one[..., dim:])]

    return Peer(prepared(converted, lambda *parts: wrappers[0].run(*parts)))


def _flash_mla(subject: Attention) -> Peer:
    given, plan = subject.arguments, [None, None]  # which the first call makes

    def call(q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, *_: Tensor) -> Any:
        importlib.import_module("vllm._flashmla_C")
        queries = q.view(given["batch"], -1, *q.shape[-2:])
        cached = pages[:, :, None], subject.v_dim, lengths, table
        forward = torch.ops._flashmla_C.dense_decode_fwd
        out, _, *plan[:] = forward(
            queries, *cached, subject.scale, bool(given["causal"]), *plan, None
        )
        return out

    return Peer(call)
