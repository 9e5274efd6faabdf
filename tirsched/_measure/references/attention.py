"""Inputs and references for the attention kernels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject

_MASK_TILE, _MASK_DENSITY = 128, 0.225
_SCORES_AT_ONCE = 2**27


class Attention(Subject):
    @property
    def kv_heads(self) -> int:
        return int(self.arguments["kv_heads"] or self.arguments["heads"])

    @property
    def group(self) -> int:
        return int(self.arguments["heads"] // self.kv_heads)

    @property
    def v_dim(self) -> int:
        return int(self.arguments["v_dim"] or self.arguments["dim"])

    @property
    def scale(self) -> float:
        return float(self.arguments["scale"] or 1 / math.sqrt(self.arguments["dim"]))

    def shift(self, queries: int, keys: int) -> int:
        """A query's position less its index."""
        shifts = {"top_left": 0, "absolute": abs(keys - queries)}
        return shifts.get(self.arguments["causal"], keys - queries)

    def letters(self, name: str) -> str:
        """Of the mask's or the bias's axes."""
        value = self.arguments[name]
        return "11qk" if value == 1 else str(value or "")

    def _shapes(self) -> dict[str, list[int]]:
        """Of the inputs, in their order."""
        given, cached = self.arguments, "page" in self.arguments
        batch, q_len, kv_len, heads, dim = (
            given[n] for n in ("batch", "q_len", "kv_len", "heads", "dim")
        )
        queries = [batch * q_len] if given["packed"] else [batch, q_len]
        shapes, dims = {"q": [*queries, heads, dim]}, {"k": dim, "v": self.v_dim}
        if page := given.get("page"):
            pages = math.ceil(kv_len / page)
            shapes |= {
                "pages": [batch * pages, 2, self.kv_heads, page, dim],
                "table": [batch, pages],
            }
        else:
            keys = [batch * kv_len] if given["packed"] and not cached else [batch, kv_len]
            shapes |= {name: [*keys, self.kv_heads, dims[name]] for name in "kv"}
        sizes = {"1": 1, "b": batch, "h": heads, "g": self.kv_heads, "q": q_len, "k": kv_len}
        optional = {
            "lengths": cached and [batch],
            **{f"{n}_scale": given.get("cache_dtype") and [self.kv_heads] for n in "kv"},
            "q_offsets": given["packed"] and [batch + 1],
            "kv_offsets": given["packed"] and not cached and [batch + 1],
            **{
                f"new_{n}": given.get("append") and [*queries, self.kv_heads, dims[n]] for n in "kv"
            },
            **{n: [sizes[letter] for letter in self.letters(n)] for n in ("mask", "bias")},
            "sinks": given["sinks"] and [heads],
            "workspace": [self.workspace],
        }
        return shapes | {name: shape for name, shape in optional.items() if shape}

    def named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self._shapes(), tensors, strict=False))

    def inputs(self) -> list[Tensor]:
        """Every sequence is as long as it may be, and the pages are shuffled."""
        return [self._input(name, shape) for name, shape in self._shapes().items()]

    def _input(self, name: str, shape: list[int]) -> Tensor:
        whole: dict[str, Any] = {"dtype": torch.int32, "device": self.device}
        if name == "workspace":
            return torch.full(shape, torch.nan, device=self.device)
        if name == "table":
            return torch.randperm(math.prod(shape), generator=self.generator, **whole).view(shape)
        if name == "sinks":
            dtype = (
                self.arguments["sinks"] if isinstance(self.arguments["sinks"], str) else "float32"
            )
            return (self.normal(*shape) + 2).to(getattr(torch, dtype))
        if name.endswith("_scale"):
            return (torch.rand(shape, generator=self.generator, device=self.device) + 1) / 24
        if name == "pages" and self.arguments.get("cache_dtype"):
            return self.normal(*shape, scale=16).to(torch.float8_e4m3fn)
        if name == "lengths":
            return torch.full(shape, self.arguments["kv_len"], **whole)
        if name.endswith("_offsets"):
            return torch.arange(shape[0], **whole) * self.arguments[name.replace("offsets", "len")]
        if name == "mask":
            return (self._tiled_mask if self.arguments[name] == 1 else self._padding_mask)(shape)
        return self.normal(*shape)

    def _padding_mask(self, shape: list[int]) -> Tensor:
        """It hides up to half of the keys. Ragged ends favour no size of tile."""
        *leading, _, keys = shape
        draws: dict[str, Any] = {"generator": self.generator, "device": self.device}
        lengths = torch.randint(-(-keys // 2), keys + 1, [*leading, 1, 1], **draws)
        return (torch.arange(keys, device=self.device) < lengths).expand(shape).contiguous()

    def _tiled_mask(self, shape: list[int]) -> Tensor:
        *leading, rows, columns = shape
        tiles = [*leading, -(-rows // _MASK_TILE), -(-columns // _MASK_TILE)]
        kept = torch.rand(tiles, generator=self.generator, device=self.device) < _MASK_DENSITY
        kept.diagonal(tiles[-1] - tiles[-2], -2, -1).fill_(True)
        whole = kept.repeat_interleave(_MASK_TILE, -2).repeat_interleave(_MASK_TILE, -1)
        return whole[..., :rows, :columns].contiguous()

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        tensors, group = self.named(inputs), self.group
        out = tensors["q"].new_zeros(*tensors["q"].shape[:-1], self.v_dim, dtype=dtype)
        lse = torch.zeros_like(out[..., 0], dtype=torch.promote_types(dtype, torch.float32))
        for b, place, k, v in self.sequences(tensors):
            q = tensors["q"][place]
            step = max(_SCORES_AT_ONCE // max(len(k) * self.arguments["heads"], 1), 1)
            keys, values = (t.to(dtype).transpose(0, 1) for t in (k, v))
            for first in range(0, len(q), step):
                rows = slice(first, first + step)
                scaled = (q[rows].to(dtype) * self.scale).transpose(0, 1)
                scores = scaled.reshape(len(keys), -1, q.shape[-1]) @ keys.mT
                scores = scores.view(*scaled.shape[:2], len(k))
                scores = self._adjusted(scores, tensors, b, rows, len(q))
                if "sinks" in tensors:
                    sinks = tensors["sinks"].to(dtype)[:, None, None].expand(*scaled.shape[:2], 1)
                    scores = torch.cat([scores, sinks], -1)
                weights = scores.softmax(-1).nan_to_num_(0)[..., : len(k)]
                weights = weights.reshape(len(keys), group * scaled.shape[1], len(k))
                means = (weights @ values).view(*scaled.shape[:2], self.v_dim)
                out[place][rows] = means.transpose(0, 1)
                if self.arguments["lse"]:
                    lse[place][rows] = scores.to(lse.dtype).logsumexp(-1).T
        return [out, lse] if self.arguments["lse"] else [out]

    def sequences(self, tensors: dict[str, Tensor]) -> Iterator[tuple[int, Any, Tensor, Tensor]]:
        """`(b, where its queries are, its keys, its values)`."""

        def place(offsets: str, b: int) -> Any:
            return slice(*tensors[offsets][b : b + 2].tolist()) if offsets in tensors else b

        for b in range(self.arguments["batch"]):
            if "pages" in tensors:
                ids = tensors["table"][b].clamp(0, len(tensors["pages"]) - 1)
                cache = self._from_pages(tensors["pages"], ids)
            else:
                cache = [tensors[name][place("kv_offsets", b)] for name in "kv"]
            length = max(int(tensors["lengths"][b]), 0) if "lengths" in tensors else None
            k, v = (part[:length] for part in cache)
            if "new_k" in tensors:
                new = [tensors[f"new_{name}"][place("q_offsets", b)] for name in "kv"]
                if "k_scale" in tensors:
                    new = [
                        _rounded(x, tensors[f"{n}_scale"]) for n, x in zip("kv", new, strict=True)
                    ]
                kept, skipped = max(len(k) - len(new[0]), 0), max(len(new[0]) - len(k), 0)
                k, v = (
                    torch.cat([old[:kept], fresh[skipped:]])
                    for old, fresh in zip((k, v), new, strict=True)
                )
            if "k_scale" in tensors:
                k, v = (
                    x * tensors[f"{n}_scale"].double()[:, None] for n, x in (("k", k), ("v", v))
                )
            yield b, place("q_offsets", b), k, v

    def _from_pages(self, pages: Tensor, ids: Tensor) -> list[Tensor]:
        """Keys and values, as [token, head, column]."""
        own = (
            pages[ids]
            if pages.itemsize > 1
            else pages.view(torch.uint8)[ids].view(pages.dtype).half()
        )
        return [*own.permute(1, 0, 3, 2, 4).flatten(1, 2)]

    def _adjusted(
        self, scores: Tensor, tensors: dict[str, Tensor], b: int, rows: slice, queries: int
    ) -> Tensor:
        keys = scores.shape[-1]

        def broadcast(name: str) -> Tensor:
            values = tensors[name][b % len(tensors[name])]
            values = values.expand(-1, queries, -1)[:, rows, :keys]
            return (
                values.repeat_interleave(self.group, 0) if 1 < len(values) < len(scores) else values
            )

        if self.arguments["softcap"]:
            scores = self.arguments["softcap"] * torch.tanh(scores / self.arguments["softcap"])
        if "bias" in tensors:
            scores = scores + broadcast("bias").to(scores.dtype)
        position = torch.arange(queries, device=self.device)[rows, None]
        ahead = torch.arange(keys, device=self.device) - position
        ahead -= self.shift(queries, keys)
        hidden = (ahead > 0) & bool(self.arguments["causal"])
        if self.arguments["window"]:
            hidden |= ahead.abs() >= self.arguments["window"]
        if "mask" in tensors:
            hidden = hidden | ~broadcast("mask")
        return scores.masked_fill_(hidden, -torch.inf)

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        given = self.arguments
        seen = min((given["window"] or math.inf) + given["q_len"] - 1, given["kv_len"])
        return int(super().bytes_read(inputs[:-1]) * seen / given["kv_len"])


def _rounded(new: Tensor, scales: Tensor) -> Tensor:
    """As an e4m3 cache holds it."""
    return (new.float() / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).half()


class LatentAttention(Attention):
    """Attention with one key head, whose first columns are its value."""

    def __init__(self, arguments: dict[str, Any], device: str, workspace: int = 0) -> None:
        sizes = {"dim": arguments["dim"] + arguments["rope_dim"], "v_dim": arguments["dim"]}
        absent = dict.fromkeys(("mask", "bias", "sinks", "window", "softcap"))
        super().__init__(arguments | sizes | absent | {"kv_heads": 1}, device, workspace)

    def _shapes(self) -> dict[str, list[int]]:
        count, _, _, *page = (shapes := super()._shapes())["pages"]
        return shapes | {"pages": [count, *page]}

    def _from_pages(self, pages: Tensor, ids: Tensor) -> list[Tensor]:
        keys = pages[ids].flatten(0, 1)[:, None]
        return [keys, keys[..., : self.v_dim]]
