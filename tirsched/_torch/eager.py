"""Calls a kernel on PyTorch tensors. Whatever follows from their shapes is worked out once."""

import functools
import inspect
import itertools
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
_requires_grad, _grad_enabled = attrgetter("requires_grad"), torch.is_grad_enabled
_SHAPE = itertools.repeat("shape")


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


Results = torch.Tensor | tuple[torch.Tensor, ...]
Allocator = Callable[[torch.Tensor], torch.Tensor]  # takes the first input


class _Launch(NamedTuple):
    run: Callable[..., Results]  # takes the inputs
    inputs: Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # picks them from the call's values
    names: list[str]
    gpu: int  # its index; -1 for the CPU
    only_device: bool


def _runner(
    kernel: Callable[..., None], outputs: list[Allocator], workspace: Callable[[], object] | None
) -> Callable[..., Results]:
    allocate, *others = outputs

    def run(*inputs: torch.Tensor) -> Results:
        first, scratch = inputs[0], (workspace(),) if workspace else ()
        if others:
            results = allocate(first), *[other(first) for other in others]
            kernel(*inputs, *scratch, *results)
            return results
        kernel(*inputs, *scratch, result := allocate(first))
        return result

    return run


def _on_gpu(index: int, kernel: Callable[..., None], *tensors: object) -> None:
    if index == torch.cuda.current_device():
        return kernel(*tensors)
    with torch.cuda.device(index):  # TVM would leave the current device changed
        return kernel(*tensors)


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor | _Layout):
        return Tensor(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    return value


def refuse_gradient(name: str) -> None:
    raise ValueError(f"{name} must not require a gradient: use torch.no_grad() or detach it")


def _is_layout(item: Any) -> bool:
    return isinstance(item, tuple) and any(isinstance(part, torch.dtype) for part in item)


def _allocator(output: Tensor, first: Tensor, device: torch.device) -> Allocator:
    """Both are quicker than `empty`."""
    if output == first:
        return torch.empty_like
    shape, dtype = output.shape, getattr(torch, output.dtype)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _hashable(option: Any) -> Any:
    return tuple(option) if isinstance(option, list) else option


class Eager:
    def __init__(self, operator: Callable[..., Request], workspaces: Source) -> None:
        self._workspaces = workspaces
        self._operator, self._changed = operator, CHANGED.get(operator.__name__)
        self._signature = inspect.signature(operator)
        self._launch_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)
        self._by_shapes: dict[tuple[Any, ...], _Launch | None] = {}

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Results:
        """Known shapes go straight to their kernel, which checks tensors faster than Python can.

        Once it has refused some, those shapes are always checked here, to mend or name the fault.
        """
        values = (*arguments, *map(_hashable, options.values())) if options else arguments
        shapes = *options, *map(getattr, values, _SHAPE, values)
        try:
            launch = self._by_shapes.get(shapes)
        except TypeError:  # a value without a hash
            launch = None
        if launch:
            run, inputs, _, gpu, only_device = launch
            try:
                tensors = inputs(values)
                placed = only_device or tensors[0].get_device() == gpu
                if placed and not (_grad_enabled() and any(map(_requires_grad, tensors))):
                    return run(*tensors)
            except InternalError:  # from a launch, which must not be repeated
                raise
            except Exception:
                self._by_shapes[shapes] = None
        key = [(v.shape, v.dtype, v.device) if isinstance(v, _TENSOR) else v for v in values]
        try:
            launch = self._launch_for(tuple(options), *key)
        except TypeError:  # without the cache, a value that has no hash is named
            launch = self._prepare(tuple(options), *key)
        if len(self._by_shapes) >= _REMEMBERED_SHAPES:
            self._by_shapes.clear()
        if launch.gpu >= 0:  # a plain kernel does not check alignment
            self._by_shapes.setdefault(shapes, launch)
        return launch.run(*map(self._made_fit, launch.names, launch.inputs(values)))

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
        kernel = compiled(request.kernel, arguments, device)
        only_device = device.type == "cpu" or torch.cuda.device_count() == 1
        run = _runner(
            kernel if only_device else functools.partial(_on_gpu, index, kernel),
            [_allocator(output, request.given[first], device) for output in request.outputs],
            functools.partial(self._workspaces, size, device, index) if size else None,
        )
        inputs = itemgetter(*map(names.index, request.given))
        return _Launch(run, inputs, list(request.given), index, only_device)
