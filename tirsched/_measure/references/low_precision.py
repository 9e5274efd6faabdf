"""Inputs and references for the fp8 and int4 products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirsched._measure.references.gemm import by_group
from tirsched._measure.references.subject import Subject

_FP8 = torch.float8_e4m3fn
_FP8_SPREAD = 100  # a normal value's scale once its block's largest is at e4m3's limit
_BLOCK = 128


class _LowPrecision(Subject):
    def _fp8(self, *shape: int) -> Tensor:
        return self.normal(*shape, scale=_FP8_SPREAD).clamp_(-448, 448).to(_FP8)

    def _scales(self, *shape: int, mean: float) -> Tensor:
        values = torch.empty(shape, device=self.device)
        return values.uniform_(mean / 2, mean * 3 / 2, generator=self.generator)


class GemmFp8(_LowPrecision):
    def inputs(self) -> list[Tensor]:
        groups, (m, n, k) = self.arguments.get("groups"), (self.arguments[name] for name in "mnk")
        leading, rows = [groups] if groups else [], m * (groups or 1)
        across, along = -(-n // _BLOCK), -(-k // _BLOCK)
        shapes = (
            ([rows, along], [across, along])
            if self.arguments["scales"] == "block"
            else ([rows], [n])
        )
        return [
            self._fp8(rows, k),
            self._scales(*shapes[0], mean=1 / _FP8_SPREAD),
            self._fp8(*leading, n, k),
            self._scales(*leading, *shapes[1], mean=k**-0.5 / _FP8_SPREAD),
            *(torch.full([count], m, dtype=torch.int32, device=self.device) for count in leading),
        ]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, x_scales, w, w_scales, *counts = inputs
        if self.arguments["scales"] == "block":
            x_scales, w_scales = (
                t.repeat_interleave(_BLOCK, -1)[..., : x.shape[1]] for t in (x_scales, w_scales)
            )
            w_scales = w_scales.repeat_interleave(_BLOCK, -2)[..., : w.shape[-2], :]
        else:
            x_scales, w_scales = x_scales[..., None], w_scales[..., None]
        wide = torch.promote_types(dtype, torch.float32)
        left, right = ((t.to(wide) * s).to(dtype) for t, s in ((x, x_scales), (w, w_scales)))
        return [by_group(left, right.mT, counts[0]) if counts else left @ right.T]


class GemmInt4(_LowPrecision):
    def inputs(self) -> list[Tensor]:
        m, n, k, batch = (self.arguments[name] for name in ("m", "n", "k", "batch"))
        leading, groups = [batch] * (batch != 1), k // self.arguments["group"]
        x = [self.normal(*leading, m, k)]
        if self.arguments["dtype"] not in ("float16", "bfloat16"):
            x = [self._fp8(*leading, m, k), self._scales(*leading, m, mean=1 / _FP8_SPREAD)]
        w = torch.empty((*leading, n, k // 2), dtype=torch.int8, device=self.device)
        stored = getattr(torch, self.arguments["scale_dtype"] or "", self.dtype)
        scale = self._scales(*leading, groups, n, mean=k**-0.5 / 4)
        zero = scale * (0.5 + self.normal(*scale.shape))  # a nibble's mean is -0.5
        return [
            *x,
            w.random_(-128, 128, generator=self.generator),
            scale.to(stored),
            zero.to(stored),
        ]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        x, *x_scales, w, scale, zero = inputs
        wide = torch.promote_types(dtype, torch.float32)
        levels = torch.stack([w << 4 >> 4, w >> 4], -1).view(*scale.mT.shape, -1).to(wide)
        weights = (levels * scale.mT[..., None] + zero.mT[..., None]).flatten(-2).to(dtype)
        x = x.to(wide) * x_scales[0][..., None] if x_scales else x
        return [x.to(dtype) @ weights.mT]
