"""Recognises a kernel whose loop bounds are data by the label that it carries, and verifies it."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx

from tirsched.schedules.core.declined import require
from tirsched.tir_kernels._spec import LABEL, Spec


class Label(NamedTuple):
    kernel: str
    arguments: dict[str, Any]


def label_of(func: tirx.PrimFunc) -> str:
    """The kernel that `func` claims to be, or ""."""
    return str(func.attrs.get(LABEL, "")).partition(" ")[0]


def claimed_label(func: tirx.PrimFunc, *specs: Spec) -> Label | None:
    """`None` if `func` claims to be none of `specs`."""
    name = label_of(func)
    if name not in (spec.name for spec in specs):
        return None
    try:
        return Label(name, json.loads(str(func.attrs[LABEL]).removeprefix(name)))
    except ValueError:
        return Label(name, {})


def verified_label(func: tirx.PrimFunc, *specs: Spec) -> Label | None:
    """A pass may have edited the function and kept the label, so the claim is checked."""
    if (label := claimed_label(func, *specs)) is None:
        return None
    spec = next(spec for spec in specs if spec.name == label.kernel)
    made = is_made_by(func, spec, label.arguments)
    require(made, f"it is no longer the {spec.name} that tir_kernels made")
    return Label(spec.name, spec.checked(label.arguments))


def is_made_by(
    func: tirx.PrimFunc,
    spec: Spec,
    arguments: Mapping[str, Any],
    compared: Callable[[tirx.PrimFunc], tirx.Stmt] = lambda func: func.body,
) -> bool:
    try:
        made = spec.make(**arguments)
    except (ValueError, TypeError):
        return False
    if (at := workspace_index(made)) is not None and len(func.params) == len(made.params):
        shape = getattr(func.params[at], "shape", [])
        if len(shape) == 1 and isinstance(shape[0], tirx.IntImm):
            made = with_workspace_of(made, int(shape[0]))
    pair = (tirx.PrimFunc(one.params, compared(one)) for one in (func, made))
    return bool(tvm_ffi.structural_equal(*pair))


def workspace_index(func: tirx.PrimFunc) -> int | None:
    return next((at for at, one in enumerate(func.params) if one.name == "workspace"), None)


def with_workspace_of(func: tirx.PrimFunc, elements: int) -> tirx.PrimFunc:
    fixed = tirx.decl_buffer((tirx.IntImm("int64", elements),), "float32", name="workspace")
    return func.specialize({func.params[workspace_index(func)]: fixed})
