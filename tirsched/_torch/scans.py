"""transformers writes its scans in chunks, which no graph shows as a recurrence any more.

So its functions are swapped for ones with the same signatures, which call our operators.
"""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tirsched import torch_ops
from tirsched.tir_kernels._scan.spec import SIZES

_HALVES = torch.float16, torch.bfloat16


def swap(model: torch.nn.Module) -> ExitStack:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    undo, files = ExitStack(), {inspect.getmodule(type(part)) for part in model.modules()}
    found = [(file, name) for file in files for name in _OURS if hasattr(file, name)]
    if not any(name in _SCANS for _, name in found):
        raise ValueError(f"model must come from a file that has one of {', '.join(_SCANS)}")
    for file, name in found:
        theirs = getattr(file, name)
        setattr(file, name, functools.partial(_either, _OURS[name], theirs))
        undo.callback(setattr, file, name, theirs)
    return undo


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *given: Any, **named: Any) -> Any:
    tensors = [one for one in (*given, *named.values()) if isinstance(one, Tensor)]
    trains = torch.is_grad_enabled() and any(one.requires_grad for one in tensors)
    packed = any(named.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
    if packed or (trains and not torch.compiler.is_exporting()):
        return theirs(*given, **named)
    result = ours(*given, **named)
    return theirs(*given, **named) if result is None else result


def _suits(values: Tensor, *keys: Tensor) -> bool:
    alike = all(key.dtype == values.dtype and key.shape[-1] in SIZES for key in keys)
    width = values.shape[-1]
    return alike and values.dtype in _HALVES and width <= max(SIZES) and width % 8 == 0


def _wide(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _mamba(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Any:
    if not _suits(x, B, C) or dt.dtype != x.dtype or dt_limit[0] < 0 or others.get("z") is not None:
        return None
    added: dict[str, Any] = {
        "D": _wide(D),
        "dt_bias": _wide(dt_bias),
        "initial_states": _wide(initial_states),
    }
    options: dict[str, Any] = {
        "softplus": dt_softplus,
        "dt_limit": dt_limit,
        "final_states": return_final_states,
    }
    return torch_ops.ssd(x, dt, A.float(), B, C, **added, **options)


def _delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None] | None:
    if not _suits(v, q, k) or beta.dtype not in (v.dtype, torch.float32):
        return None
    options: dict[str, Any] = {"l2norm": use_qk_l2norm_in_kernel, "scale": others.get("scale")}
    if initial_state is not None and isinstance(q.shape[1], int) and q.shape[1] == 1:
        state = initial_state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        q, k, v, g, beta = (one[:, 0] for one in (q, k, v, g, beta))
        out = torch_ops.gated_delta_step(state, q, k, v, g.float(), beta, **options)
        return out[:, None], state if output_final_state else None
    states: dict[str, Any] = {
        "initial_states": _wide(initial_state),
        "final_states": output_final_state,
    }
    results = torch_ops.gated_delta(q, k, v, g.float(), beta, **states, **options)
    return results if output_final_state else (results, None)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor | None:
    """`x[B,C,L]` is a view of rows of channels. Tap by tap on those, it compiles to one pass."""
    usual = activation in ("silu", "swish") and others.get("dilation", 1) == 1
    if not usual or not torch.compiler.is_compiling():
        return None
    taps, length = weight.T.float(), x.shape[-1]
    rows = functional.pad(x.mT.to(weight.dtype), (0, 0, len(taps) - 1, 0))
    first, *terms = (rows.narrow(1, at, length).float() * tap for at, tap in enumerate(taps))
    return functional.silu(sum(terms, first if bias is None else first + bias)).to(x.dtype).mT


_SCANS: dict[str, Callable[..., Any]] = {
    "mamba2_chunk_scan": _mamba,
    "torch_chunk_gated_delta_rule": _delta,
    "torch_recurrent_gated_delta_rule": _delta,
}
_OURS = _SCANS | {"causal_conv1d_fn": _convolution}
