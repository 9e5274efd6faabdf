"""Recognises a function of `tir_kernels` by the attribute it carries, and verifies that."""

import json
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

from tirsched.schedules._product.stages import require
from tirsched.tir_kernels._arguments import IDENTITY


def label_of(func: tirx.PrimFunc) -> str:
    """The kernel that `func` claims to be, or ""."""
    return str(func.attrs.get(IDENTITY, "")).partition(" ")[0]


def arguments_of(
    func: tirx.PrimFunc, kernel: Callable[..., tirx.PrimFunc]
) -> dict[str, Any] | None:
    """The arguments with which `kernel` made `func`; `None` if it claims no such thing.

    A pass may have edited the function and kept the attribute, so the claim is checked.
    """
    name = label_of(func)
    if name != kernel.__name__:
        return None
    try:
        arguments = json.loads(str(func.attrs[IDENTITY]).removeprefix(name))
        made = kernel(**arguments)
    except (ValueError, TypeError):
        made = None
    bare = [tirx.PrimFunc(f.params, f.body) for f in (func, made) if f is not None]
    require(
        len(bare) == 2 and tvm_ffi.structural_equal(*bare),
        f"it is no longer the {name} that tir_kernels made",
    )
    return dict(arguments)
