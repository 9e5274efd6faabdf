"""Operators that are written in terms of others before the import, by PyTorch or here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirsched._torch.aten.call import CONVERTERS

aten = torch.ops.aten
# PyTorch has these, and does not apply them by default.
_FROM_PYTORCH = [
    aten._native_batch_norm_legit.no_stats,
    aten.grid_sampler_2d.default,
    aten.linalg_vector_norm.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
    aten.round.decimals,
    aten.upsample_bilinear2d.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_nearest2d.default,
    aten.upsample_nearest2d.vec,
]


def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    table |= torch._decomp.get_decompositions(_FROM_PYTORCH) | _OURS
    table |= {
        target: _on_floats(rule)
        for target, rule in table.items()
        if target.__name__.startswith(("upsample_bi", "upsample_linear", "upsample_trilinear"))
    }
    return {target: rule for target, rule in table.items() if target.__name__ not in CONVERTERS}


def _on_floats(rule: Callable[..., Any]) -> Callable[..., Any]:
    """On integers, PyTorch's decomposition rounds otherwise than its kernel."""
    return lambda x, *rest: rule(x, *rest) if x.is_floating_point() else NotImplemented


def _batch_norm(x: Tensor, *given: Any) -> tuple[Tensor, ...]:
    *tensors, _, epsilon = given
    wide, shape = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.ndim - 2))
    weight, bias = (t if t is None else t.to(wide).view(shape) for t in tensors[:2])
    mean, variance = (t.to(wide).view(shape) for t in tensors[2:])
    y = (x.to(wide) - mean) * (variance + epsilon).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), x.new_empty(0), x.new_empty(0)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """Each half counts from its own end."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    start, end = (start, end) if dtype.is_floating_point else (int(start), int(end))
    step, i = (end - start) / max(steps - 1, 1), torch.arange(steps, dtype=torch.float64)
    return (start + i * step).where(i < max(steps // 2, 1), end - (steps - 1 - i) * step).to(dtype)


def _var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), dim or list(range(x.ndim))
    mean = wide.mean(dims, keepdim=True)
    count = math.prod(x.shape[d] for d in dims if x.ndim)
    squares = (wide - mean).square().sum(dims, keepdim)
    variance = squares / torch.sym_max(count - (1 if correction is None else correction), 0)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _std(x: Tensor, *dim: Any, **options: Any) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return _var_mean(wide, *dim, **options)[0].sqrt().to(x.dtype)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, ...]:
    ordered = x.sort(stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k) if x.ndim else part for part in ordered)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """NaN sorts last, and any NaN is the result."""
    values, order = x.sort(stable=True, dim=dim)
    if not x.ndim:
        return values, order
    middle, has_nan = (x.shape[dim] - 1) // 2, values.narrow(dim, -1, 1).isnan()
    parts = (t.narrow(dim, -1, 1).where(has_nan, t.narrow(dim, middle, 1)) for t in (values, order))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero()[:, 0])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    turns = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return source.flatten().index_select(0, turns).view(x.shape).where(mask, x)


def _hamming_window(
    size: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    turns = torch.arange(size, dtype=torch.float64) / max(size - (not periodic), 1)
    window = alpha - beta * torch.cos(turns * math.tau) if size > 1 else torch.ones(size)
    return window.to(options.get("dtype") or torch.get_default_dtype())


def _antialiased(x: Tensor, size: list[int], *options: Any) -> Any:
    """Enlarging needs no filter."""
    enlarges = size[0] >= x.shape[-2] and size[1] >= x.shape[-1] and options[0] is False
    return aten.upsample_bilinear2d.default(x, size, *options) if enlarges else NotImplemented


_OURS: dict[Any, Callable[..., Any]] = {
    aten.var.correction: lambda *given, **options: _var_mean(*given, **options)[0],
    aten.var_mean.correction: _var_mean,
    aten.std.correction: _std,
    aten.max.dim: lambda x, dim, keep=False: (x.amax(dim, keep), x.argmax(dim, keep)),
    aten.min.dim: lambda x, dim, keep=False: (x.amin(dim, keep), x.argmin(dim, keep)),
    aten.topk.default: _topk,
    aten.take.default: lambda x, ids: x.flatten()[ids.flatten()].view(ids.shape),
    aten.linspace.default: _linspace,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
    aten._upsample_bilinear2d_aa.default: _antialiased,
    **{getattr(aten.hamming_window, n): _hamming_window for n in aten.hamming_window.overloads()},
}
