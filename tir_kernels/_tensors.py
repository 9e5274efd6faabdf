"""A kernel's tensors: as its spec writes them down, and as buffers for some arguments."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from tvm import te, tirx
from tvm.tirx import Buffer

from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._options import Arguments, size

MAX_ELEMENTS = 2**40  # beyond any GPU's memory, and far from where int64 overflows


class Parameter(NamedTuple):
    """One tensor of a kernel. Those from "workspace" or "out" on are allocated by its caller."""

    name: str
    # A word for each axis: arithmetic on arguments. Any other name in it is a symbolic size.
    shape: str
    # A type, or the argument that holds it. In `a|b`, `b` counts where the argument `a` is `None`.
    dtype: str = "dtype"
    alias: str = ""  # the operator's name for it, if that differs

    def dtype_in(self, arguments: Arguments) -> str:
        return str(next(filter(None, (arguments.get(w, w) for w in self.dtype.split("|")))))


def token_axes(arguments: Arguments, length: str, packed: object) -> str:
    """The leading axes of a tensor with an entry for each token. Packed sequences share one."""
    if not packed:
        return f"batch {length}"
    symbolic = None in (arguments["batch"], arguments[length])
    return f"total_{length}" if symbolic else f"batch*{length}"


def extent(word: str, sizes: Arguments) -> Any:
    """One word of a spec's shape, in whatever kind of integer `sizes` has."""
    return eval(word, {"__builtins__": {}, "ceil_div": ceil_div}, sizes)


class _Sizes(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return ceil_div if name == "ceil_div" else self.setdefault(name, tirx.Var(name, "int64"))


class Declared:
    """A kernel's tensors for some arguments: fresh ones, or the `own` ones of a function."""

    def __init__(
        self, parameters: Iterable[Parameter], arguments: Arguments, own: Sequence[Buffer] = ()
    ) -> None:
        self.arguments, self.tensors = arguments, dict[str, Buffer]()
        self._sizes = _Sizes({n: int(v) for n, v in arguments.items() if isinstance(v, Integral)})
        for at, parameter in enumerate(parameters):
            self.tensors[parameter.name] = tensor = own[at] if own else self.declare(parameter)
            for word, length in zip(parameter.shape.split(), tensor.shape, strict=True):
                if isinstance(length, tirx.Var):
                    self._sizes[word] = length

    def extent(self, word: str) -> tirx.Expr:
        """It is int64 because TVM's int32 offsets overflow silently."""
        value = extent(word, self._sizes)
        if isinstance(value, int) and "*" in word:  # its factors are within the limit, each alone
            size(word.replace("*", " * "), value)
        return tirx.IntImm("int64", value) if isinstance(value, int) else value

    def declare(self, parameter: Parameter) -> Buffer:
        name, shape = parameter.name, [self.extent(word) for word in parameter.shape.split()]
        if math.prod(int(e) for e in shape if isinstance(e, tirx.IntImm)) > MAX_ELEMENTS:
            extents = ", ".join(str(getattr(one, "value", one)) for one in shape)
            raise ValueError(f"{name} must have at most {MAX_ELEMENTS} elements, got [{extents}]")
        return tirx.decl_buffer(shape, parameter.dtype_in(self.arguments), name, layout=None)

    def placeholders(self) -> dict[str, te.Tensor]:
        """The inputs, for a kernel that is written as a tensor expression."""
        *inputs, _ = self.tensors.values()
        return {one.name: te.placeholder(one.shape, one.dtype, one.name) for one in inputs}
