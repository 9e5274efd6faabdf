"""Recognises a kernel whose loop bounds are data by the label that it carries, and verifies it."""

import json
from collections.abc import Mapping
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


def verified_label(func: tirx.PrimFunc, *specs: Spec) -> Label | None:
    """`None` if `func` claims to be none of `specs`.

    A pass may have edited the function and kept the label, so the claim is checked.
    """
    name = label_of(func)
    spec = next((spec for spec in specs if spec.name == name), None)
    if spec is None:
        return None
    try:
        arguments = json.loads(str(func.attrs[LABEL]).removeprefix(name))
    except ValueError:
        arguments = {}
    require(is_made_by(func, spec, arguments), f"it is no longer the {name} that tir_kernels made")
    return Label(name, spec.checked(arguments))


def is_made_by(func: tirx.PrimFunc, spec: Spec, arguments: Mapping[str, Any]) -> bool:
    try:
        made = spec.make(**arguments)
    except (ValueError, TypeError):
        return False
    return bool(tvm_ffi.structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (func, made))))
