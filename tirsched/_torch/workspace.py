"""Workspaces for eager calls. Allocating one takes about as long as a launch, so they are kept."""

import threading
from collections.abc import Callable

import torch
import tvm_ffi

from tirsched.tir_kernels._integers import power_of_two

Source = Callable[[int, torch.device, int], object]  # from a size, a device and its index


class _Kept(threading.local):
    """Of one thread, since another's launches may come between those of one call."""

    def __init__(self) -> None:
        self.whole: dict[tuple[int, int], torch.Tensor] = {}  # by device and stream
        self.parts: dict[tuple[int, int, int], tvm_ffi.Tensor] = {}  # converted once


_kept = _Kept()


def fresh(size: int, device: torch.device, index: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.float32, device=device)


def kept(size: int, device: torch.device, index: int) -> torch.Tensor | tvm_ffi.Tensor:
    """Of exactly `size`: with more room a kernel may split further, and so round differently."""
    # The public `current_stream` takes as long as allocating. Stream 0 cannot be captured.
    stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0
    if stream and torch.cuda.is_current_stream_capturing():
        return fresh(size, device, index)
    if (part := _kept.parts.get((index, stream, size))) is not None:
        return part
    if len(_kept.whole.get((index, stream), ())) < size:
        _kept.parts.clear()
        _kept.whole[index, stream] = fresh(power_of_two(size), device, index)
    part = tvm_ffi.from_dlpack(_kept.whole[index, stream][:size])
    return _kept.parts.setdefault((index, stream, size), part)
