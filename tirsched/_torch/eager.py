"""Calls a kernel on PyTorch tensors. Whatever follows from their shapes is worked out once."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from tvm.error import InternalError

from tirsched._torch.entry import Handler, Values
from tirsched._torch.library import compiled
from tirsched._torch.workspace import Source
from tirsched.tir_kernels._operator import (
    Operator,
    TensorType,
)

_TENSOR, _ALIGNMENT = torch.Tensor, 16
_REMEMBERED_SHAPES = 4096
_requires_grad, _grad_enabled = attrgetter("requires_grad"), torch.is_grad_enabled


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


Inputs = Sequence[torch.Tensor]
Results = torch.Tensor | tuple[torch.Tensor, ...]
Allocator = Callable[[], torch.Tensor]


class _Launch(NamedTuple):
    run: Callable[[Inputs], Results]
    inputs: Callable[[Values], Inputs]
    names: list[str]
    device: torch.device
    only_device: bool


def _runner(
    kernel: Callable[..., None], outputs: list[Allocator], workspace: Callable[[], object] | None
) -> Callable[[Inputs], Results]:
    """One output is the usual case, and is quicker without the loop."""
    allocate, *others = outputs

    def run_one(inputs: Inputs) -> Results:
        if workspace:
            kernel(*inputs, workspace(), result := allocate())
        else:
            kernel(*inputs, result := allocate())
        return result

    def run_several(inputs: Inputs) -> Results:
        results = [each() for each in outputs]
        kernel(*inputs, *[workspace()] if workspace else (), *results)
        return tuple(results)

    return run_several if others else run_one


def _on_gpu(index: int, run: Callable[[Inputs], Results], inputs: Inputs) -> Results:
    """Outputs are allocated on the current device, and TVM would leave that changed."""
    if index == torch.cuda.current_device():
        return run(inputs)
    with torch.cuda.device(index):
        return run(inputs)


def _marking(place: int, run: Callable[[Inputs], Results], inputs: Inputs) -> Results:
    """Autograd learns from a tensor's version that a value which it saved has changed."""
    results = run(inputs)
    torch.autograd.graph.increment_version(inputs[place])
    return results


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor | _Layout):
        return TensorType(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    return value


def refuse_gradient(name: str) -> None:
    raise ValueError(f"{name} must not require a gradient: use torch.no_grad() or detach it")


def _is_layout(item: Any) -> bool:
    return isinstance(item, tuple) and any(isinstance(part, torch.dtype) for part in item)


def _allocator(output: TensorType, device: torch.device) -> Allocator:
    """The one that torch.compile's code calls. It takes a third of the time of `empty`."""
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    shape = tuple(output.shape)
    return functools.partial(empty, shape, compact_strides(shape), getattr(torch, output.dtype))


def compact_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """As TVM demands them. PyTorch's differ for an empty tensor, where it counts 0 as 1."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Eager:
    """A known call goes straight to its kernel, which checks tensors faster than Python can.

    Once it has refused some, such calls are always checked here, to mend or name the fault.
    """

    def __init__(
        self,
        operator: Operator[...],
        workspaces: Source,
        checking: Sequence[str] = ("cuda",),  # the CPU's plain kernels do not check alignment
    ) -> None:
        self._workspaces, self._checking = workspaces, checking
        self._operator, self._changed = operator, operator.changed
        self._names = operator.names
        self._launch_for = functools.lru_cache(_REMEMBERED_SHAPES, typed=True)(self._prepare)
        self.known: dict[Hashable, Handler | None] = {}

    def checked_call(self, values: Values, key: Hashable) -> Results:
        layouts = [(v.shape, v.dtype, v.device) if isinstance(v, _TENSOR) else v for v in values]
        try:
            launch = self._launch_for(*layouts)
        except TypeError:  # without the cache, a value that has no hash is named
            launch = self._prepare(*layouts)
        if len(self.known) >= _REMEMBERED_SHAPES:
            self.known.clear()
        if key and key not in self.known and launch.device.type in self._checking:
            self.known[key] = self._straight(launch, key)
        return launch.run([*map(self._made_fit, launch.names, launch.inputs(values))])

    def _straight(self, launch: _Launch, key: Hashable) -> Handler:
        run, inputs, _, device, only_device = launch

        def call(values: Values) -> Results:
            tensors = inputs(values)
            try:
                placed = only_device or tensors[0].device == device
                if placed and not (_grad_enabled() and any(map(_requires_grad, tensors))):
                    return run(tensors)
            except InternalError:  # from a launch, which must not be repeated
                raise
            except Exception:
                self.known[key] = None
            return self.checked_call(values, key)

        return call

    def _made_fit(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            refuse_gradient(name)
        if not tensor.numel():
            return tensor.new_empty_strided(tensor.shape, compact_strides(tensor.shape))
        if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
            return tensor.detach() if tensor.requires_grad else tensor
        if name == self._changed:
            raise ValueError(
                f"{name} is written to, so it must be contiguous and aligned to {_ALIGNMENT} bytes"
            )
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def _prepare(self, *layouts: Any) -> _Launch:
        values = [_Layout(*item) if _is_layout(item) else item for item in layouts]
        given = dict(zip(self._names, values, strict=False))
        request = self._operator.request({n: described(value) for n, value in given.items()})
        # As in torch.compile, a length of 1 gets its own kernel, and all others share one.
        arguments = request.checked(lambda length: length == 1)
        first, *others = request.inputs
        device = given[first].device
        for name in others:
            if given[name].device != device:
                raise ValueError(
                    f"{name} must be on {device} as {first} is, got {given[name].device}"
                )
        size, index = request.workspace, device.index if device.type == "cuda" else -1
        kernel = compiled(
            request.kernel, arguments, device, [t.shape for t in request.inputs.values()]
        )
        only_device = device.type == "cpu" or torch.cuda.device_count() == 1
        run = _runner(
            kernel,
            [_allocator(output, device) for output in request.outputs],
            functools.partial(self._workspaces, size, device, index) if size else None,
        )
        if self._changed:
            run = functools.partial(_marking, list(request.inputs).index(self._changed), run)
        if not only_device:
            run = functools.partial(_on_gpu, index, run)
        at, *places = map(self._names.index, request.inputs)
        inputs = itemgetter(at, *places) if places else itemgetter(slice(at, at + 1))
        return _Launch(run, inputs, list(request.inputs), device, only_device)
