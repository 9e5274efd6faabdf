"""Random weights in each stored format, and their values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_BLOCK = 128


def random_weights(subject: Subject, kind: str | None, group: int, *shape: int) -> list[Tensor]:
    """The values, and any scales, for `[..., n, k]`. A product with them keeps its size."""
    (*leading, n, k), spread = shape, shape[-1] ** -0.5
    if kind is None:
        return [subject.normal(*shape, scale=spread)]
    if kind == "fp8":
        scales = subject.normal(*leading, -(-n // _BLOCK), -(-k // _BLOCK), scale=0.2).float() + 1
        values = subject.normal(*shape, scale=100).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return [values, scales * (spread / 100)]
    pairs = torch.empty((*leading, n, k // 2), dtype=torch.uint8, device=subject.device)
    pairs.random_(0, 256, generator=subject.generator)
    if kind == "mxfp4":
        powers = subject.normal(*leading, n, k // 32, scale=0.6).float().exp2() * (spread / 3)
        return [pairs, (powers.log2().round() + 127).to(torch.uint8)]
    scales = (subject.normal(*leading, n, k // group, scale=0.2) + 1) * (spread / 4)
    scales *= subject.normal(*scales.shape).sign()  # so that the weights' mean is zero
    return [pairs.view(torch.uint32), scales]


def dequantize(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    values, *rest = tensors
    if not rest:
        return values.to(dtype)
    (scales,), wide = rest, torch.promote_types(dtype, torch.float32)
    if values.dtype == torch.float8_e4m3fn:
        each = scales.repeat_interleave(_BLOCK, -1).repeat_interleave(_BLOCK, -2)
        return (values.to(wide) * each[..., : values.shape[-2], : values.shape[-1]]).to(dtype)
    pairs = values.view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).reshape(*scales.shape, -1)
    if values.dtype == torch.uint32:
        return ((nibbles.to(dtype) - 7) * scales.to(dtype)[..., None]).flatten(-2)
    table = torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=wide, device=pairs.device)
    return (table[nibbles.int()] * (scales.to(wide) - 127).exp2()[..., None]).flatten(-2).to(dtype)
