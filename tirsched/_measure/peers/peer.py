"""What a peer is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tirsched._measure.checker import Call


class Peer(NamedTuple):
    call: Call  # takes our kernel's tensors; its result is returned, or written where ours is
    same_result: bool = True  # false if it only does as much work, on other values


def prepared(convert: Callable[..., Any], call: Call) -> Call:
    """`call(*convert(*tensors))`, converting each copy of the tensors once: outside the timing."""
    made: dict[int, Any] = {}

    def run(*tensors: Tensor) -> object:
        key = tensors[0].data_ptr()
        if key not in made:
            made[key] = convert(*tensors)
        return call(*made[key])

    return run
