"""Calls a kernel on PyTorch tensors. Whatever follows from their shapes is worked out once."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tirsched._operators.request import CHANGED, Request, Tensor, request_of
from tirsched._torch.library import compiled

_ALIGNMENT = 16
_REMEMBERED_SHAPES = 4096


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Launch(NamedTuple):
    kernel: Callable[..., None]
    inputs: list[tuple[int, str]]  # each one's place among the call's values, and its name
    allocated: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # with their strides
    first_output: int
    device: torch.device


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor | _Layout):
        return Tensor(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    return value


def refuse_gradient(name: str) -> None:
    raise ValueError(f"{name} must not require a gradient: use torch.no_grad() or detach it")


def _is_layout(item: Any) -> bool:
    return isinstance(item, tuple) and any(isinstance(part, torch.dtype) for part in item)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _hashable(option: Any) -> Any:
    return tuple(option) if isinstance(option, list) else option


class Eager:
    def __init__(self, operator: Callable[..., Request]) -> None:
        self._operator, self._changed = operator, CHANGED.get(operator.__name__)
        self._signature = inspect.signature(operator)
        self._launch_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)

    def __call__(self, values: Sequence[Any], keywords: tuple[str, ...]) -> list[torch.Tensor]:
        """The last of `values` go by `keywords`."""
        key = [
            (v.shape, v.dtype, v.device) if isinstance(v, torch.Tensor) else _hashable(v)
            for v in values
        ]
        kernel, inputs, allocated, first_output, device = self._launch_for(keywords, *key)
        tensors = []
        for place, name in inputs:
            tensor = values[place]
            if tensor.requires_grad or not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
                tensor = self._made_fit(name, tensor)
            tensors.append(tensor)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)  # quicker than `empty`
            for shape, strides, dtype in allocated
        ]
        if tensors[0].is_cpu or device.index == torch.cuda.current_device():
            kernel(*tensors, *results)
        else:  # TVM would leave the current device changed
            with torch.cuda.device(device):
                kernel(*tensors, *results)
        return results[first_output:]

    def _made_fit(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            refuse_gradient(name)
        if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
            return tensor.detach()
        if name == self._changed:
            raise ValueError(
                f"{name} is written to, so it must be contiguous and aligned to {_ALIGNMENT} bytes"
            )
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def _prepare(self, keywords: tuple[str, ...], *key: Any) -> _Launch:
        values = [_Layout(*item) if _is_layout(item) else item for item in key]
        count = len(values) - len(keywords)
        given = self._signature.bind(
            *values[:count], **dict(zip(keywords, values[count:], strict=True))
        ).arguments
        names = [*list(self._signature.parameters)[:count], *keywords]
        request = request_of(self._operator, {n: described(value) for n, value in given.items()})
        # As in torch.compile, a length of 1 gets its own kernel, and all others share one.
        arguments = request.checked(lambda length: length == 1)
        first, *others = request.given
        device = given[first].device
        for name in others:
            if given[name].device != device:
                raise ValueError(
                    f"{name} must be on {device} as {first} is, got {given[name].device}"
                )
        return _Launch(
            compiled(request.kernel, arguments, device),
            [(names.index(name), name) for name in request.given],
            [(shape, _strides(shape), getattr(torch, dtype)) for shape, dtype in request.allocated],
            int(request.workspace is not None),
            device,
        )
