"""Makes a PyTorch operator. Only tracing goes through `torch.library`, which costs host time."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tirsched._torch import workspace
from tirsched._torch.eager import Eager, described, refuse_gradient
from tirsched._torch.entry import Values, entry_point
from tirsched.tir_kernels._operator import (
    AUX_NAMES,
    Function,
    Operator,
    P,
    Tensor,
    Tensors,
)

NAMESPACE = "tirsched"
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    Sequence[float] | None: "float[]?",
    Function: "str?",
    Tensors: "Tensor[]?",
}


def _is_tracing() -> bool:
    """Whatever records operators, such as `make_fx`, sees only those that pass the dispatcher."""
    return bool(
        is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def _has_no_data(value: Any) -> bool:
    """Meta tensors, and those that wrap others or stand for them, as fake tensors do."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_meta or torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)


def torch_operator(operator: Operator[P]) -> Callable[P, Any]:
    eager, names = Eager(operator, workspace.kept), tuple(operator.names)
    listed = names.index(AUX_NAMES[0]) if AUX_NAMES[0] in names else len(names)
    # torch.compile's CUDA graphs allow no memory to outlive a call.
    registered = _register(operator, Eager(operator, workspace.fresh))

    def traced(values: Values) -> Any:
        # An exported program holds no gradients, whatever its parameters ask for.
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            for name, value in zip(names, values, strict=False):
                if isinstance(value, torch.Tensor) and value.requires_grad:
                    refuse_gradient(name)
        aux = list(values[listed:])
        first, second = registered(*values[:listed], *([aux] if aux else []))
        return (first, second) if second.dim() > 1 else first

    def checked(values: Values, key: Hashable) -> Any:
        return traced(values) if _has_no_data(values[0]) else eager.checked_call(values, key)

    return operator.published(entry_point(operator, eager.known.get, checked, _is_tracing, traced))


def _register(operator: Operator[...], eager: Eager) -> Any:
    """It always returns two tensors: PyTorch cannot trace a list from an operator that mutates."""
    name, changed, names = operator.name, operator.changed, tuple(operator.signature.parameters)
    call = entry_point(operator, eager.known.get, eager.checked_call)

    def two(results: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return results[0], results[1] if len(results) > 1 else results[0].new_empty(0)

    def run(*values: Any) -> tuple[torch.Tensor, torch.Tensor]:
        results = call(**dict(zip(names, values, strict=False)))
        return two(results if isinstance(results, tuple) else [results])

    def trace(*values: Any) -> tuple[torch.Tensor, torch.Tensor]:
        flat = operator.flattened(dict(zip(names, values, strict=False)))
        request = operator.request({name: described(value) for name, value in flat.items()})
        if all(type(size) is int for tensor in request.inputs.values() for size in tensor.shape):
            request.checked(lambda length: False)
        return two([values[0].new_empty(s, dtype=getattr(torch, t)) for s, t in request.outputs])

    def declared(parameter: inspect.Parameter) -> str:
        kind = "Tensor(a!)" if parameter.name == changed else _SCHEMA_TYPES[parameter.annotation]
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        return f"{kind} {parameter.name}{default}"

    parameters = ", ".join(map(declared, operator.signature.parameters.values()))
    torch.library.custom_op(
        f"{NAMESPACE}::{name}",
        run,
        mutates_args=[changed] if changed else [],
        schema=f"({parameters}) -> (Tensor, Tensor)",
    ).register_fake(trace)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
