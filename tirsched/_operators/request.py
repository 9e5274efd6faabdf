"""What an operator asks for: a kernel, and the tensors to call it with."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from tirsched import tir_kernels


class Tensor(NamedTuple):
    """An extent is an int, or TVM's or PyTorch's symbolic one."""

    shape: tuple[Any, ...]
    dtype: str


Arguments = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Request:
    kernel: str
    arguments: Mapping[str, Any]
    lengths: Mapping[str, Any]  # the arguments that may stay symbolic, with their values here
    inputs: Mapping[str, Tensor | None]  # in the kernel's order, by the operator's names
    outputs: list[Tensor]
    workspace: Any = None  # float32 elements, which precede the outputs

    @property
    def given(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.inputs.items() if tensor is not None}

    @property
    def allocated(self) -> list[Tensor]:
        scratch = [] if self.workspace is None else [Tensor((self.workspace,), "float32")]
        return [*scratch, *self.outputs]

    def checked(self, fixes: Callable[[int], bool]) -> Arguments:
        """The kernel's arguments, with the lengths that `fixes` accepts built in.

        Raises `ValueError` for a tensor that the kernel would not take.
        """
        lengths = {
            n: v if isinstance(v, int) and fixes(v) else None for n, v in self.lengths.items()
        }
        arguments = tuple({**self.arguments, **lengths}.items())
        sizes: dict[str, tuple[int, str]] = {}
        for (name, tensor), wanted in zip(
            self.given.items(), _signature(self.kernel, arguments), strict=False
        ):
            _check(name, tensor, wanted, sizes)
        return arguments


def is_tensor(annotation: Any) -> bool:
    return annotation in (Tensor, Tensor | None)


def request_of(operator: Callable[..., Request], given: Mapping[str, Any]) -> Request:
    for name, value in given.items():
        kind = operator.__annotations__[name]
        if is_tensor(kind) and not isinstance(value, kind):
            raise ValueError(f"{name} must be a tensor, got {type(value).__name__}")
    return operator(**given)


@functools.cache
def kernel_function(kernel: str, arguments: Arguments) -> tirx.PrimFunc:
    return getattr(tir_kernels, kernel)(**dict(arguments))


@functools.cache
def _signature(kernel: str, arguments: Arguments) -> list[Tensor]:
    """With a text for each symbolic extent."""

    def extent(value: tirx.Expr) -> int | str:
        return int(value) if isinstance(value, tirx.IntImm) else getattr(value, "name", "...")

    tensors = kernel_function(kernel, arguments).params
    return [Tensor(tuple(map(extent, t.shape)), str(t.dtype)) for t in tensors]


def _check(name: str, tensor: Tensor, wanted: Tensor, sizes: dict[str, tuple[int, str]]) -> None:
    if tensor.dtype != wanted.dtype:
        raise ValueError(f"{name} must be {wanted.dtype}, got {tensor.dtype}")
    known = [(a, b) for a, b in zip(tensor.shape, wanted.shape, strict=False) if isinstance(a, int)]
    if len(tensor.shape) != len(wanted.shape) or any(
        isinstance(b, int) and a != b for a, b in known
    ):
        shape = ", ".join(map(str, wanted.shape))
        raise ValueError(f"{name} must have the shape [{shape}], got {list(tensor.shape)}")
    for size, label in known:
        if isinstance(label, str) and label != "...":
            first, owner = sizes.setdefault(label, (size, name))
            if size != first:
                raise ValueError(f"{name} must have {label} = {first} as {owner} has, got {size}")


def shape_of(name: str, tensor: Tensor, *ranks: int) -> tuple[Any, ...]:
    if len(tensor.shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have {wanted} dimensions, got {list(tensor.shape)}")
    return tensor.shape


def is_one(extent: Any) -> bool:
    return isinstance(extent, int) and extent == 1


# The operators that write into an input, and its name.
CHANGED = {"paged_attention_append": "pages", "ssd_step": "state"}
# For those with many inputs, the ones from whose shapes the others' follow in one model.
SIZED_BY = {
    "attention": ("q", "k", "mask", "bias"),
    **dict.fromkeys(
        ("paged_attention", "paged_attention_append"), ("q", "pages", "table", "mask", "bias")
    ),
    **dict.fromkeys(("ssd", "ssd_step", "chunk_scan"), ("x",)),
}
