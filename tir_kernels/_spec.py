"""A kernel's spec: its options and their limits, its tensors, and what it does to them.

Operators, workloads, the tuner's stand-ins, stress tests and the manual's tables all read it.
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import tirx
from tvm.tirx import Buffer

from tirsched.tir_kernels._options import Arguments, Length, Option, Size
from tirsched.tir_kernels._tensors import Declared, Parameter

LABEL = "tirsched.kernel"  # a function's attribute: the kernel and the arguments that made it
KERNELS: dict[str, "Spec"] = {}  # every spec of a public function adds itself


@dataclass(frozen=True, eq=False)
class Spec:
    function: Callable[..., tirx.PrimFunc]  # the public one, with an `Option` on each parameter
    parameters: Callable[[Arguments], Iterable[Parameter]]  # in call order
    loops: Callable[[Declared], tirx.PrimFunc]
    check: Callable[[Arguments], None] = lambda arguments: None  # limits that span several options
    mutates: Callable[[Arguments], str | None] = lambda arguments: None  # an input's name
    workspace: Callable[[Arguments], Any] | None = None  # float32 elements that are always enough
    labelled: bool = False  # its loop bounds are data, so no rule can read its meaning from them
    # Left out of the label at their defaults, so that functions stay equal to those in users' logs.
    unlabelled_defaults: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.function.__name__.startswith("_"):
            KERNELS[self.name] = self

    @property
    def name(self) -> str:
        return self.function.__name__.lstrip("_")

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def options(self) -> dict[str, Option]:
        return {n: p.annotation.__metadata__[0] for n, p in self.signature.parameters.items()}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {
            n: p.default for n, p in self.signature.parameters.items() if p.default is not p.empty
        }

    @cached_property
    def lengths(self) -> dict[str, Length]:
        return {name: one for name, one in self.options.items() if isinstance(one, Length)}

    def known(self, arguments: Arguments) -> dict[str, Any]:
        return {name: arguments[name] for name in self.options if name in arguments}

    def checked(self, arguments: Arguments) -> dict[str, Any]:
        """With the defaults. A missing or unknown one is a `TypeError`; a bad one, `ValueError`."""
        given = self.known(self.defaults | self.signature.bind(**arguments).arguments)
        # Sizes come last, since one may be a multiple of a choice.
        for name, option in sorted(self.options.items(), key=lambda o: isinstance(o[1], Size)):
            option.check(name, given)
        self.check(given)
        return given

    def declared(self, arguments: Arguments, own: Sequence[Buffer] = ()) -> Declared:
        return Declared(self.parameters(arguments), arguments, own)

    def make(self, **arguments: Any) -> tirx.PrimFunc:
        given = self.checked(arguments)
        func = self.loops(self.declared(given))
        if not self.labelled:
            return func
        shown = {n: v for n, v in given.items() if v or n not in self.unlabelled_defaults}
        return func.with_attr(LABEL, f"{self.name} {json.dumps(shown, default=lambda v: v.item())}")


@functools.cache
def kernel_function(kernel: str, arguments: tuple[tuple[str, Any], ...]) -> tirx.PrimFunc:
    return KERNELS[kernel].make(**dict(arguments))
