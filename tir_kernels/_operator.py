"""A kernel as a function of tensors. The Relax and the PyTorch operators both wrap these.

An operator says only what its tensors' shapes cannot. Sizes, types, the order of the inputs, the
outputs and the workspace follow from the kernel's spec.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, NamedTuple, ParamSpec

from tvm import tirx

from tirsched.tir_kernels._attention.tracing import traced_mods
from tirsched.tir_kernels._options import MOST_LISTED, Arguments
from tirsched.tir_kernels._spec import Spec, kernel_function
from tirsched.tir_kernels._tensors import extent

P = ParamSpec("P")
Tensor = Annotated[Any, "tensor"]  # users pass PyTorch's or Relax's; operators see a `TensorType`
Function = Annotated[Any, "function"]  # users pass a `score_mod` or `mask_mod`; operators see text
Tensors = Annotated[Any, "tensors"]  # `aux`, the last parameter: the tensors that those read
AUX_NAMES = [f"aux{number}" for number in range(MOST_LISTED)]
Fixed = tuple[tuple[str, Any], ...]  # a kernel's arguments, in a form that has a hash
OPERATORS: dict[str, "Operator[...]"] = {}


class TensorType(NamedTuple):
    """An extent is an int, or TVM's or PyTorch's symbolic one."""

    shape: tuple[Any, ...]
    dtype: str


@dataclass(frozen=True)
class Request:
    """What an operator asks for: a kernel, and the tensors to call it with."""

    kernel: str
    arguments: Arguments
    lengths: Arguments  # the arguments that may stay symbolic, with their values here
    inputs: dict[str, TensorType]  # in the kernel's order, by the operator's names
    outputs: list[TensorType]
    workspace: Any  # float32 elements, which precede the outputs; `None` if there are none

    @property
    def allocated(self) -> list[TensorType]:
        scratch = [] if self.workspace is None else [TensorType((self.workspace,), "float32")]
        return [*scratch, *self.outputs]

    def checked(self, fixes: Callable[[int], bool]) -> Fixed:
        """The kernel's arguments, with the lengths that `fixes` accepts built in.

        Raises `ValueError` for a tensor that the kernel would not take.
        """
        lengths = {
            n: v if isinstance(v, int) and fixes(v) else None for n, v in self.lengths.items()
        }
        arguments = tuple({**self.arguments, **lengths}.items())
        sizes: dict[str, tuple[int, str]] = {}
        wanted = _signature(self.kernel, arguments)
        for (name, tensor), declared in zip(self.inputs.items(), wanted, strict=False):
            _check(name, tensor, declared, sizes)
        return arguments


@dataclass(frozen=True)
class Operator(Generic[P]):
    name: str
    function: Callable[P, Request]
    changed: str | None  # the input that it writes into
    sized_by: Sequence[str]  # in one model, the other inputs' shapes follow from these inputs'

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function).replace(return_annotation=Any)

    @property
    def names(self) -> list[str]:
        """Of the parameters, with one for each tensor that `aux` may hold."""
        *others, last = self.signature.parameters
        return others + (AUX_NAMES if last == "aux" else [last])

    def flattened(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by `names`, with its functions traced."""
        flat = dict(given)
        if "aux" in self.signature.parameters:
            mods = (flat.pop(name, None) for name in ("score_mod", "mask_mod", "aux"))
            flat["score_mod"], flat["mask_mod"], aux = traced_mods(*mods)
            flat |= dict(zip(AUX_NAMES, aux, strict=False))
        return flat

    def request(self, flat: Mapping[str, Any]) -> Request:
        for name, value in flat.items():
            kind = self.function.__annotations__.get(name, Tensor)
            absent = value is None and kind != Tensor
            if is_tensor(kind) and not absent and not isinstance(value, TensorType):
                raise ValueError(f"{name} must be a tensor, got {type(value).__name__}")
        given = dict(flat)
        if aux := [given.pop(name) for name in AUX_NAMES if name in flat]:
            given["aux"] = aux
        function: Callable[..., Request] = self.function
        return function(**given)

    def published(self, call: Callable[..., Any]) -> Callable[P, Any]:
        """`call` with this operator's name, signature and docstring."""
        call.__name__ = call.__qualname__ = self.name
        call.__doc__, call.__dict__["__signature__"] = self.function.__doc__, self.signature
        return call


def operator(
    spec: Spec, sized_by: Sequence[str] = (), **arguments: Any
) -> Callable[[Callable[P, Request]], Operator[P]]:
    """For a function named `NAME_operator`, which always gives `spec` these `arguments`."""

    def register(function: Callable[P, Request]) -> Operator[P]:
        name = function.__name__.removesuffix("_operator")
        sizing = sized_by or list(inspect.signature(function).parameters)
        OPERATORS[name] = made = Operator(name, function, spec.mutates(arguments), sizing)
        return made

    return register


def is_tensor(annotation: Any) -> bool:
    return annotation in (Tensor, Tensor | None)


def request(
    spec: Spec, given: Arguments, sizes: Arguments | None = None, /, **settled: Any
) -> Request:
    """`given` holds an operator's own arguments, and `settled` what it has worked out from them.

    A keyword goes to the option of its name, as does whether a tensor of that name is there. A
    length that is settled as `None` stays symbolic, whatever its value. `sizes` has the values of
    lengths that no axis shows.
    """
    arguments = dict.fromkeys(spec.options) | spec.defaults | dict.fromkeys(spec.lengths)
    for name, value in spec.known(given).items():
        if isinstance(arguments.get(name), bool) and isinstance(value, TensorType):
            arguments[name] = True
        elif value is not None and not isinstance(value, TensorType):
            arguments[name] = value
    arguments |= settled
    parameters = list(spec.parameters(arguments))
    names = [parameter.name for parameter in parameters]

    inputs, found = {}, {name: value for name, value in settled.items() if value is not None}
    found |= sizes or {}
    for parameter in parameters[: names.index("workspace" if spec.workspace else "out")]:
        name, words = parameter.alias or parameter.name, parameter.shape.split()
        inputs[name] = given[name]
        for word, length in zip(words, shape_of(name, given[name], len(words)), strict=True):
            _learn(found, word, length)
        found.setdefault(parameter.dtype.partition("|")[0], given[name].dtype)
    arguments |= {n: value for n, value in spec.known(found).items() if n not in settled}
    lengths = {name: arguments.pop(name) for name in spec.lengths if name not in settled}
    outputs = [
        TensorType(
            tuple(extent(word, found) for word in one.shape.split()), one.dtype_in(arguments)
        )
        for one in parameters[names.index("out") :]
    ]
    workspace = spec.workspace(arguments | lengths) if spec.workspace else None
    return Request(spec.name, arguments, lengths, inputs, outputs, workspace)


def _learn(found: dict[str, Any], word: str, length: Any) -> None:
    """What an axis tells of a size that is still unknown. Other axes are only checked, later."""
    whole, _, divisor = word.partition("//")
    if word.isidentifier():
        found.setdefault(word, length)
    elif word.removesuffix("+1").isidentifier():
        found.setdefault(word.removesuffix("+1"), length - 1)
    elif divisor.isidentifier() and whole in found:
        found.setdefault(divisor, found[whole] // length if length else 0)


@functools.cache
def _signature(kernel: str, arguments: Fixed) -> list[TensorType]:
    """With a text for each symbolic extent."""

    def extent(value: tirx.Expr) -> int | str:
        return int(value) if isinstance(value, tirx.IntImm) else getattr(value, "name", "...")

    tensors = kernel_function(kernel, arguments).params
    return [TensorType(tuple(map(extent, t.shape)), str(t.dtype)) for t in tensors]


def _check(
    name: str, tensor: TensorType, wanted: TensorType, sizes: dict[str, tuple[int, str]]
) -> None:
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


def shape_of(name: str, tensor: TensorType, *ranks: int) -> tuple[Any, ...]:
    if len(tensor.shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have {wanted} dimensions, got {list(tensor.shape)}")
    return tensor.shape


def is_one(extent: Any) -> bool:
    return isinstance(extent, int) and extent == 1
