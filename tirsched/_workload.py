"""`KERNEL:key=value,...`, a function of `tir_kernels`, or `FILE.json`, a saved module.

Either may end in `@a100`.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tirsched.tir_kernels._spec import KERNELS

_WORDS: dict[str, Any] = {"none": None, "true": True, "false": False}
_DTYPES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("fp8", "e4m3"), "float8_e4m3fn"),
}
# A comma outside brackets, or the space before the next `key=`.
_BETWEEN_PAIRS = re.compile(r",(?![^(\[]*[)\]])|\s+(?=\w+\s*=)")
_A100 = re.compile(r"\s*@\s*a100\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Workload:
    text: str
    kernel: str
    arguments: dict[str, Any]  # with the kernel's defaults filled in
    form: str | None  # "a100" asks for the Ampere form on whatever GPU is present

    def func(self, symbolic: bool = False) -> tirx.PrimFunc:
        """The kernel. `symbolic` leaves its lengths open, as a model does, but not its batch."""
        spec = KERNELS[self.kernel]
        lengths = {name: None for name in spec.lengths if symbolic and name != "batch"}
        return spec.make(**self.arguments | lengths)

    def require_sizes(self) -> None:
        for name in KERNELS[self.kernel].lengths:
            if self.arguments[name] is None:
                raise ValueError(f"{self.text}: {name} needs a value here, to make inputs with")


@dataclass(frozen=True)
class Model:
    module: tvm.IRModule
    form: str | None


def is_model(text: str) -> bool:
    return _A100.sub("", text).lower().endswith(".json")


def parse_model(text: str) -> Model:
    path = Path(_A100.sub("", text))
    try:
        module = tvm.ir.load_json(path.read_text("utf-8-sig"))
    except (ValueError, RuntimeError, TypeError, LookupError, AttributeError) as error:
        module = str(error).strip().splitlines()[0][:200]
    if not isinstance(module, tvm.IRModule):
        cause = module if isinstance(module, str) else f"it holds a {type(module).__name__}"
        raise ValueError(f"{path} must be an IRModule that tvm.ir.save_json wrote: {cause}")
    return Model(module, "a100" if _A100.search(text) else None)


def parse_workload(text: str) -> Workload:
    """Raises `ValueError` unless `text` names a kernel and arguments that it accepts."""
    try:
        workload = _parse(text)
        workload.func()
    except ValueError as error:
        raise ValueError(f"workload {text!r}: {error}") from None
    return workload


def _parse(text: str) -> Workload:
    spec, at, form = (part.strip() for part in text.lower().partition("@"))
    if at and form != "a100":
        raise ValueError(f"the only suffix is @a100, got @{form}")
    kernel, _, pairs = (part.strip() for part in spec.partition(":"))
    if kernel not in KERNELS:
        raise ValueError(f"the kernel must be one of {', '.join(sorted(KERNELS))}, got {kernel!r}")
    given: dict[str, Any] = {}
    for pair in filter(str.strip, _BETWEEN_PAIRS.split(pairs)):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or key in given:
            raise ValueError(f"expected key=value with each key once, got {pair!r}")
        given[key] = _value(value, _WORDS if key == "weights" else _WORDS | _DTYPES)
    try:
        arguments = KERNELS[kernel].checked(given)
    except TypeError as error:
        raise ValueError(f"{error}; {kernel} takes {', '.join(KERNELS[kernel].options)}") from None
    return Workload(text.strip(), kernel, arguments, form or None)


def workload_of(kernel: str, arguments: dict[str, Any]) -> Workload:
    """Arguments that the kernel lacks are dropped, and open lengths get their typical values."""
    if kernel not in KERNELS:
        raise ValueError("tir_kernels has no kernel like it")
    spec = KERNELS[kernel]
    given = spec.defaults | spec.known(arguments)
    given |= {name: given.get(name) or length.typical for name, length in spec.lengths.items()}
    pairs = [
        f"{name}={value}".replace(" ", "").replace("'", "")
        for name, value in spec.known(given).items()
        if (name, value) not in spec.defaults.items()
    ]
    return parse_workload(f"{kernel}:{','.join(pairs)}")


def _value(text: str, words: dict[str, Any]) -> Any:
    if re.fullmatch(r"\(.*\)|\[.*\]", text):
        return tuple(_value(item.strip(), words) for item in text[1:-1].split(","))
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return words.get(text, text)
