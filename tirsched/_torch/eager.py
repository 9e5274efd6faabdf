"""Calls a kernel on PyTorch tensors. Whatever follows from their shapes is worked out once."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from tvm.error import InternalError

from tirsched._operators.request import CHANGED, Request, Tensor, request_of
from tirsched._torch.library import compiled
from tirsched._torch.workspace import Source

_TENSOR, _ALIGNMENT = torch.Tensor, 16
_REMEMBERED_SHAPES = 4096
_requires_grad = attrgetter("requires_grad")


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Launch(NamedTuple):
    kernel: Callable[..., None]
    names: list[str]
    inputs: Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # picks them from the call's values
    workspace: Callable[[], object] | None
    outputs: list[Callable[[torch.Tensor], torch.Tensor]]  # each takes the first input
    gpu: int  # its index; -1 for the CPU
    only_device: bool

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        kernel, _, _, workspace, outputs, gpu, only_device = self
        results = [allocate(tensors[0]) for allocate in outputs]
        arguments = (*tensors, workspace(), *results) if workspace else (*tensors, *results)
        if only_device or gpu == torch.cuda.current_device():
            kernel(*arguments)
        else:  # TVM would leave the current device changed
            with torch.cuda.device(gpu):
                kernel(*arguments)
        return results


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor | _Layout):
        return Tensor(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    return value


def refuse_gradient(name: str) -> None:
    raise ValueError(f"{name} must not require a gradient: use torch.no_grad() or detach it")


def _is_layout(item: Any) -> bool:
    return isinstance(item, tuple) and any(isinstance(part, torch.dtype) for part in item)


def _allocator(output: Tensor, first: Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Both are quicker than `empty`."""
    if output == first:
        return torch.empty_like
    shape, dtype = output.shape, getattr(torch, output.dtype)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return lambda like: torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def _hashable(option: Any) -> Any:
    return tuple(option) if isinstance(option, list) else option


class Eager:
    def __init__(self, operator: Callable[..., Request], workspaces: Source) -> None:
        self._workspaces = workspaces
        self._operator, self._changed = operator, CHANGED.get(operator.__name__)
        self._signature = inspect.signature(operator)
        self._launch_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)
        self._by_shapes: dict[tuple[Any, ...], _Launch | None] = {}

    def call(self, values: Sequence[Any], keywords: tuple[str, ...]) -> list[torch.Tensor]:
        """The last of `values` go by `keywords`.

        Known shapes go straight to their kernel, which checks its tensors faster than Python can.
        Once it has refused some, those shapes are always checked here, to mend or name the fault.
        """
        shapes = keywords, *[v.shape if isinstance(v, _TENSOR) else _hashable(v) for v in values]
        if launch := self._by_shapes.get(shapes):
            try:
                tensors = launch.inputs(values)
                placed = launch.only_device or tensors[0].get_device() == launch.gpu
                if placed and not (torch.is_grad_enabled() and any(map(_requires_grad, tensors))):
                    return launch.run(tensors)
            except InternalError:  # from a launch, which must not be repeated
                raise
            except Exception:
                self._by_shapes[shapes] = None
        key = [
            (v.shape, v.dtype, v.device) if isinstance(v, _TENSOR) else _hashable(v) for v in values
        ]
        launch = self._launch_for(keywords, *key)
        if len(self._by_shapes) >= _REMEMBERED_SHAPES:
            self._by_shapes.clear()
        if launch.gpu >= 0:  # a plain kernel does not check alignment
            self._by_shapes.setdefault(shapes, launch)
        return launch.run([*map(self._made_fit, launch.names, launch.inputs(values))])

    def _made_fit(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            refuse_gradient(name)
        if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
            return tensor.detach() if tensor.requires_grad else tensor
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
        size, index = request.workspace, device.index if device.type == "cuda" else -1
        return _Launch(
            compiled(request.kernel, arguments, device),
            list(request.given),
            itemgetter(*map(names.index, request.given)),
            functools.partial(self._workspaces, size, device, index) if size else None,
            [_allocator(output, request.given[first]) for output in request.outputs],
            index,
            device.type == "cpu" or torch.cuda.device_count() == 1,
        )
