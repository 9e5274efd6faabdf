"""Inputs, references and peers for the attention kernels."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

from tirsched._measure.subject import Call, Subject
from tirsched.schedules import workspace_size
from tirsched.tir_kernels import attention, paged_attention
from tirsched.tir_kernels._attention import describe
from tirsched.tir_kernels._attention_meaning import Attention as Meaning

_MASK_TILE, _MASK_DENSITY = 128, 0.225
_SCORES_AT_ONCE = 2**27


def _shift(meaning: Meaning, queries: int, keys: int) -> int:
    shifts = {"bottom_right": keys - queries, "top_left": 0, "absolute": abs(keys - queries)}
    return shifts[meaning.alignment]


class Attention(Subject):
    @cached_property
    def meaning(self) -> Meaning:
        return describe(self.arguments)

    def named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.meaning.tensors, tensors, strict=False))

    def inputs(self) -> list[Tensor]:
        """Every sequence is as long as it may be, and the pages are shuffled."""
        names = list(self.meaning.tensors)
        return [self._input(name) for name in names[: names.index("out")]]

    def _input(self, name: str) -> Tensor:
        batch, declared = self.arguments["batch"], list(self.meaning[name].shape)
        if name == "workspace":
            kernel = paged_attention if "page" in self.arguments else attention
            size = workspace_size(kernel(**self.arguments))
            return torch.full((size,), torch.nan, device=self.device)
        if name == "pages":
            declared[0] = batch * self.meaning["table"].shape[1]
        shape = [int(extent) for extent in declared]
        whole: dict[str, Any] = {"dtype": torch.int32, "device": self.device}
        if name == "table":
            return torch.randperm(shape[0] * shape[1], generator=self.generator, **whole).view(
                shape
            )
        if name == "lengths":
            return torch.full(shape, self.arguments["kv_len"], **whole)
        if name.endswith("_offsets"):
            return torch.arange(batch + 1, **whole) * self.arguments[name.replace("offsets", "len")]
        return self._tiled_mask(shape) if name == "mask" else self.normal(*shape)

    def _tiled_mask(self, shape: list[int]) -> Tensor:
        *leading, rows, columns = shape
        tiles = [*leading, -(-rows // _MASK_TILE), -(-columns // _MASK_TILE)]
        kept = torch.rand(tiles, generator=self.generator, device=self.device) < _MASK_DENSITY
        kept.diagonal(tiles[-1] - tiles[-2], -2, -1).fill_(True)
        whole = kept.repeat_interleave(_MASK_TILE, -2).repeat_interleave(_MASK_TILE, -1)
        return whole[..., :rows, :columns].contiguous()

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        tensors, group = self.named(inputs), self.meaning.group
        out = torch.zeros_like(tensors["q"], dtype=dtype)
        lse = torch.zeros_like(out[..., 0], dtype=torch.promote_types(dtype, torch.float32))
        for b, place, k, v in self._sequences(tensors):
            q = tensors["q"][place]
            step = max(_SCORES_AT_ONCE // max(len(k) * self.meaning.heads, 1), 1)
            keys, values = (t.to(dtype).transpose(0, 1) for t in (k, v))
            for first in range(0, len(q), step):
                rows = slice(first, first + step)
                scaled = (q[rows].to(dtype) * self.meaning.scale).transpose(0, 1)
                scores = scaled.reshape(len(keys), -1, q.shape[-1]) @ keys.mT
                scores = scores.view(*scaled.shape[:2], len(k))
                scores = self._adjusted(scores, tensors, b, rows, len(q))
                weights = scores.softmax(-1).nan_to_num_(0)
                weights = weights.view(len(keys), group * scaled.shape[1], len(k))
                out[place][rows] = (weights @ values).view(scaled.shape).transpose(0, 1)
                if "lse" in self.meaning:
                    lse[place][rows] = scores.to(lse.dtype).logsumexp(-1).T
        return [out, lse] if "lse" in self.meaning else [out]

    def _sequences(self, tensors: dict[str, Tensor]) -> Iterator[tuple[int, Any, Tensor, Tensor]]:
        """`(b, where its queries are, its keys, its values)`."""

        def place(offsets: str, b: int) -> Any:
            return slice(*tensors[offsets][b : b + 2].tolist()) if offsets in tensors else b

        for b in range(self.arguments["batch"]):
            if self.meaning.page:
                ids = tensors["table"][b].clamp(0, len(tensors["pages"]) - 1)
                cache = tensors["pages"][ids].permute(1, 0, 3, 2, 4).flatten(1, 2)
            else:
                cache = torch.stack([tensors[name][place("kv_offsets", b)] for name in "kv"])
            if "lengths" in tensors:
                cache = cache[:, : max(int(tensors["lengths"][b]), 0)]
            if "new_k" in tensors:
                new = torch.stack([tensors[f"new_{n}"][place("q_offsets", b)] for n in "kv"])
                count = min(new.shape[1], cache.shape[1])
                cache[:, cache.shape[1] - count :] = new[:, new.shape[1] - count :]
            yield b, place("q_offsets", b), cache[0], cache[1]

    def _adjusted(
        self, scores: Tensor, tensors: dict[str, Tensor], b: int, rows: slice, queries: int
    ) -> Tensor:
        meaning, keys = self.meaning, scores.shape[-1]

        def broadcast(name: str) -> Tensor:
            values = tensors[name][b % len(tensors[name])]
            values = values.expand(-1, queries, -1)[:, rows, :keys]
            return (
                values.repeat_interleave(meaning.group, 0)
                if 1 < len(values) < len(scores)
                else values
            )

        if meaning.softcap:
            scores = meaning.softcap * torch.tanh(scores / meaning.softcap)
        if "bias" in tensors:
            scores = scores + broadcast("bias").to(scores.dtype)
        position = torch.arange(queries, device=self.device)[rows, None]
        ahead = torch.arange(keys, device=self.device) - position
        ahead -= _shift(meaning, queries, keys)
        hidden = (ahead > 0) & meaning.causal
        if meaning.window:
            hidden |= ahead.abs() >= meaning.window
        if "mask" in tensors:
            hidden = hidden | ~broadcast("mask")
        return scores.masked_fill_(hidden, -torch.inf)

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        return super().bytes_read(inputs[:-1])

    def peers(self) -> list[tuple[str, Call]]:
        meaning, q_len = self.meaning, self.arguments["q_len"]
        aligned = (
            meaning.alignment == "top_left"
            or q_len in (1, self.arguments["kv_len"])
            or not meaning.causal
        )
        if meaning.axes or meaning.window or meaning.softcap or not aligned:
            return [("flex", self._flex())]
        backends = {"flash": SDPBackend.FLASH_ATTENTION}
        if not self.ampere_form or torch.cuda.get_device_capability() < (9, 0):
            backends["cudnn"] = SDPBackend.CUDNN_ATTENTION
        return [(name, self._sdpa(backend)) for name, backend in backends.items()]

    def _by_head(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """q, k and v as [B,H,S,D]. The pages' bytes stand in for a contiguous cache."""
        tensors, meaning = self.named(arguments), self.meaning
        k, v = tensors["pages"].view(2, -1) if meaning.page else (tensors["k"], tensors["v"])
        batch, kv_len = self.arguments["batch"], self.arguments["kv_len"]
        q = tensors["q"].view(batch, -1, meaning.heads, meaning.dim).transpose(1, 2)
        if meaning.page:
            return [
                q,
                *(t.view(batch, meaning.kv_heads, -1, meaning.dim)[:, :, :kv_len] for t in (k, v)),
            ]
        return [q, *(t.view(batch, kv_len, meaning.kv_heads, -1).transpose(1, 2) for t in (k, v))]

    def _sdpa(self, backend: SDPBackend) -> Call:
        meaning = self.meaning
        causal = meaning.causal and (meaning.alignment == "top_left" or self.arguments["q_len"] > 1)

        def call(*arguments: Tensor) -> None:
            q, k, v = self._by_head(arguments)
            with sdpa_kernel(backend):
                scaled_dot_product_attention(
                    q, k, v, is_causal=causal, scale=meaning.scale, enable_gqa=meaning.group > 1
                )

        return call

    def _flex(self) -> Call:
        """The block mask is built once, outside the timing."""
        meaning, compiled = self.meaning, torch.compile(flex.flex_attention, dynamic=False)
        batch, q_len, kv_len = (self.arguments[name] for name in ("batch", "q_len", "kv_len"))
        # Plain values, since `torch.compile` cannot trace TVM's objects.
        axes, group, causal = meaning.axes, meaning.group, meaning.causal
        window, softcap = meaning.window, meaning.softcap
        shift = _shift(meaning, q_len, kv_len)
        block_masks: list[Any] = []

        def element(tensor: Tensor, letters: str, b: Any, h: Any, i: Any, j: Any) -> Tensor:
            at = {"1": 0, "b": b, "h": h, "g": h // group, "q": i, "k": j}
            return tensor[at[letters[0]], at[letters[1]], at[letters[2]], at[letters[3]]]

        def call(*arguments: Tensor) -> None:
            mask, bias = (self.named(arguments).get(name) for name in ("mask", "bias"))

            def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                seen = j >= 0 if mask is None else element(mask, axes["mask"], b, h, i, j)
                seen = seen & (j - i <= shift) if causal else seen
                return seen & ((j - i - shift).abs() < window) if window else seen

            def adjust(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                score = softcap * torch.tanh(score / softcap) if softcap else score
                return score if bias is None else score + element(bias, axes["bias"], b, h, i, j)

            if not block_masks:
                by_batch, by_head = (axis != "1" for axis in axes.get("mask", "11")[:2])
                sizes = batch if by_batch else None, meaning.heads if by_head else None
                block_masks.append(
                    flex.create_block_mask(visible, *sizes, q_len, kv_len, self.device)
                )
            q, k, v = self._by_head(arguments)
            compiled(q, k, v, adjust, block_masks[0], meaning.scale, group > 1)

        return call
