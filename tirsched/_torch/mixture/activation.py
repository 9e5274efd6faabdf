"""Which gated activation lies between an expert's two products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn.functional import gelu, silu

from tirsched._torch.mixture.nodes import (
    Mismatch,
    is_last,
    name_of,
    operands,
    plain,
    require,
    shape,
)

# Smooth but for `clamp`, whose limits the probes pass. So what agrees on those agrees everywhere.
_STEPS = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "pow",
    "exp",
    "tanh",
    "erf",
    "sigmoid",
    "gelu",
    "clamp",
)
_KNOWN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: silu(gate) * up,
    "gelu": lambda gate, up: gelu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "clamped": lambda gate, up: silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
}


class Gated(NamedTuple):
    both: fx.Node  # the first product's result
    activation: str
    interleaved: bool


def gated(result: fx.Node, inner: int) -> Gated:
    sources, layouts = set[fx.Node](), set[bool]()
    parts = {
        range(0, inner): (False, 0),
        range(inner, 2 * inner): (False, 1),
        range(0, 2 * inner, 2): (True, 0),
        range(1, 2 * inner, 2): (True, 1),
    }

    def value(node: Any) -> Any:
        if name_of(node := plain(node)).partition(".")[0] in _STEPS:
            require(shape(node)[-1:] == [inner] and "rounding_mode" not in node.kwargs)
            arguments, options = fx.map_arg((node.args, node.kwargs), value)
            return node.target(*arguments, **options)
        whole, columns = _columns(node)
        require(shape(whole)[-1] == 2 * inner and columns in parts)
        sources.add(plain(whole))
        layouts.add(parts[columns][0])
        return probes[parts[columns][1]]

    with unset_fake_temporarily():  # under torch.compile, new tensors would have no data
        sizes = torch.logspace(-3, 38, 300, dtype=torch.float64, device="cpu")
        probes = torch.meshgrid([torch.cat([sizes, -sizes])] * 2, indexing="ij")
        got = value(result)
        require(len(sources) == len(layouts) == 1)
        for name, function in _KNOWN.items():
            if ((got - (wanted := function(*probes))).abs() <= 1e-6 * _scale(wanted, probes)).all():
                return Gated(sources.pop(), name, layouts.pop())
    raise Mismatch


def _scale(wanted: Tensor, probes: tuple[Tensor, ...]) -> Tensor:
    """Forms of one function differ in how its tail cancels to zero."""
    return wanted.abs() + 1e-3 * probes[1].abs()


def _columns(node: Any) -> tuple[fx.Node, range]:
    match operands(node, "slice.Tensor"):
        case (whole, axis, *limits) if is_last(axis, whole) and len(limits) > 1:
            require(all(isinstance(one, int | None) for one in (*limits, shape(whole)[-1])))
            return whole, range(shape(whole)[-1])[slice(*limits)]
    match operands(node, "getitem"):
        case (split, index):
            match operands(split, "split_with_sizes.default"):
                case (whole, [int(first), int(second)], axis) if is_last(axis, whole):
                    return whole, (range(first), range(first, first + second))[index]
    raise Mismatch
