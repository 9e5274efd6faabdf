"""`KERNEL:key=value,...`, a function of `tir_kernels`, or `FILE.json`, a saved module.

Either may end in `@a100`.
"""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tirsched import tir_kernels

KERNELS = [name for name in tir_kernels.__all__ if not name.startswith(("quantize", "ssd_stages"))]
_WORDS = {"None": None, "True": True, "False": False}


@dataclass(frozen=True)
class Workload:
    text: str
    kernel: str
    arguments: dict[str, Any]  # with the kernel's defaults filled in
    form: str | None  # "a100" asks for the Ampere form on whatever GPU is present

    def func(self, symbolic: bool = False) -> tirx.PrimFunc:
        """The kernel. `symbolic` leaves its lengths open, as a model does."""
        lengths = dict.fromkeys(self._lengths) if symbolic else {}
        return getattr(tir_kernels, self.kernel)(**self.arguments | lengths)

    def require_sizes(self) -> None:
        for name in (*self._lengths, "batch"):
            if self.arguments.get(name, 1) is None:
                raise ValueError(f"{self.text}: {name} needs a value here, to make inputs with")

    @property
    def _lengths(self) -> list[str]:
        parameters = inspect.signature(getattr(tir_kernels, self.kernel)).parameters
        return [name for name in ("m", "q_len", "kv_len", "seq") if name in parameters]


@dataclass(frozen=True)
class Model:
    module: tvm.IRModule
    form: str | None


def is_model(text: str) -> bool:
    return text.removesuffix("@a100").endswith(".json")


def parse_model(text: str) -> Model:
    path = Path(text.removesuffix("@a100"))
    try:
        module = tvm.ir.load_json(path.read_text("utf-8-sig"))
    except (ValueError, RuntimeError, TypeError, KeyError) as error:
        module = str(error).strip().splitlines()[0][:200]
    if not isinstance(module, tvm.IRModule):
        cause = module if isinstance(module, str) else f"it holds a {type(module).__name__}"
        raise ValueError(f"{path} must be an IRModule that tvm.ir.save_json wrote: {cause}")
    return Model(module, "a100" if text.endswith("@a100") else None)


def parse_workload(text: str) -> Workload:
    """Raises `ValueError` unless `text` names a kernel and arguments that it accepts."""
    try:
        workload = _parse(text)
        workload.func()
    except ValueError as error:
        raise ValueError(f"workload {text!r}: {error}") from None
    return workload


def _parse(text: str) -> Workload:
    spec, at, form = text.strip().partition("@")
    if at and form != "a100":
        raise ValueError(f"the only suffix is @a100, got @{form}")
    kernel, _, pairs = spec.partition(":")
    if kernel not in KERNELS:
        raise ValueError(f"the kernel must be one of {', '.join(KERNELS)}, got {kernel!r}")
    given: dict[str, Any] = {}
    for pair in filter(None, pairs.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or key in given:
            raise ValueError(f"expected key=value with each key once, got {pair!r}")
        given[key] = _value(value)
    signature = inspect.signature(getattr(tir_kernels, kernel))
    try:
        bound = signature.bind(**given)
    except TypeError as error:
        raise ValueError(f"{error}; {kernel} takes {', '.join(signature.parameters)}") from None
    bound.apply_defaults()
    return Workload(text.strip(), kernel, dict(bound.arguments), form or None)


def _value(text: str) -> Any:
    if re.fullmatch(r"-?[0-9]+", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", text):
        return float(text)
    return _WORDS.get(text, text)
