"""Calls a kernel on PyTorch tensors. Whatever follows from their shapes is worked out once."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from tvm.error import InternalError

from tirsched._operators.request import CHANGED, SIZED_BY_X, Request, Tensor, is_tensor, request_of
from tirsched._torch.library import compiled
from tirsched._torch.workspace import Source

_TENSOR, _ALIGNMENT = torch.Tensor, 16
_REMEMBERED_SHAPES = 4096
_requires_grad, _grad_enabled = attrgetter("requires_grad"), torch.is_grad_enabled


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


Inputs = Sequence[torch.Tensor]
Results = torch.Tensor | tuple[torch.Tensor, ...]
Allocator = Callable[[torch.Tensor], torch.Tensor]  # takes the first input


class _Launch(NamedTuple):
    run: Callable[[Inputs], Results]
    inputs: Callable[[Sequence[Any]], Inputs]  # picks them from the call's values
    names: list[str]
    gpu: int  # its index; -1 for the CPU
    only_device: bool


def _runner(
    kernel: Callable[..., None], outputs: list[Allocator], workspace: Callable[[], object] | None
) -> Callable[[Inputs], Results]:
    allocate, *others = outputs

    def run_one(inputs: Inputs) -> Results:
        kernel(*inputs, result := allocate(inputs[0]))
        return result

    def run(inputs: Inputs) -> Results:
        first, scratch = inputs[0], (workspace(),) if workspace else ()
        if others:
            results = allocate(first), *[other(first) for other in others]
            kernel(*inputs, *scratch, *results)
            return results
        kernel(*inputs, *scratch, result := allocate(first))
        return result

    return run if others or workspace else run_one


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


class Eager:
    def __init__(self, operator: Callable[..., Request], workspaces: Source) -> None:
        self._workspaces = workspaces
        self._operator, self._changed = operator, CHANGED.get(operator.__name__)
        self._signature = inspect.signature(operator)
        self._launch_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)
        self._known: dict[tuple[Any, ...], _Launch | None] = {}
        self._know_by(every_shape=operator.__name__ not in SIZED_BY_X)

    def _know_by(self, every_shape: bool) -> None:
        """Sets the attribute that stands for each tensor in a key. A setting stands for itself."""

        def mark(parameter: inspect.Parameter) -> str:
            if not is_tensor(parameter.annotation):
                return ""  # a NumPy scalar has a shape too
            return "shape" if every_shape or parameter.name == "x" else "dtype"  # quicker to read

        marks = {name: mark(parameter) for name, parameter in self._signature.parameters.items()}
        self._marks = *marks.values(), ""  # one more, so that a surplus argument shows
        self._mark_of = marks.__getitem__

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Results:
        """A known call goes straight to its kernel, which checks tensors faster than Python can.

        Once it has refused some, such calls are always checked here, to mend or name the fault.
        """
        values, marks = (*arguments, *options.values()) if options else arguments, self._marks
        try:
            if options:
                marks = *marks[: len(arguments)], *map(self._mark_of, options)
            key = *options, *map(getattr, values, marks, values)
            launch = self._known.get(key)
        except (KeyError, TypeError):  # an unknown keyword, or a value without a hash
            if lists := {name: tuple(v) for name, v in options.items() if isinstance(v, list)}:
                return self.call(arguments, options | lists)
            return self._checked_call(values, tuple(options), None)
        if launch:
            run, inputs, _, gpu, only_device = launch
            try:
                tensors = inputs(values)
                placed = only_device or tensors[0].get_device() == gpu
                if placed and not (_grad_enabled() and any(map(_requires_grad, tensors))):
                    return run(tensors)
            except InternalError:  # from a launch, which must not be repeated
                raise
            except Exception:
                self._known[key] = None
                self._know_by(every_shape=True)
        return self._checked_call(values, tuple(options), key)

    def _checked_call(
        self, values: tuple[Any, ...], keywords: tuple[str, ...], key: tuple[Any, ...] | None
    ) -> Results:
        layouts = [(v.shape, v.dtype, v.device) if isinstance(v, _TENSOR) else v for v in values]
        try:
            launch = self._launch_for(keywords, *layouts)
        except TypeError:  # without the cache, a value that has no hash is named
            launch = self._prepare(keywords, *layouts)
        if len(self._known) >= _REMEMBERED_SHAPES:
            self._known.clear()
        if key and launch.gpu >= 0:  # a plain kernel does not check alignment
            self._known.setdefault(key, launch)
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

    def _prepare(self, keywords: tuple[str, ...], *layouts: Any) -> _Launch:
        values = [_Layout(*item) if _is_layout(item) else item for item in layouts]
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
