"""Other kernels that an operator could have run for a call, as a tuner would find them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import tirx

from tirsched._plan import plan
from tirsched._torch import library
from tirsched.schedules.core.case import distance
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.expr import i64
from tirsched.tir_kernels._operator import Fixed

_LEAST_DISTANCE = 0.6  # nearer configurations run alike


class Rivals:
    """Stands in for `library.compiled`. The operator then runs `kernels[turn]`."""

    def __init__(self, count: int) -> None:
        self._count, self.turn = count, 0
        self.configs: list[Any] = []  # the default first

    def __call__(
        self, kernel: str, arguments: Fixed, device: torch.device, shapes: Sequence[Sequence[int]]
    ) -> Callable[..., None]:
        whole = library._plan(kernel, arguments, device)
        branch, default = whole.kernel_for(shapes)
        case, self.configs = whole.choices[branch].branch.case, [default]
        fixed = {
            tensor: tirx.decl_buffer([*map(i64, shape)], tensor.dtype, name=tensor.name)
            for tensor, shape in zip(whole.func.params, shapes, strict=False)
        }
        sized = plan(whole.func.specialize(fixed), whole.target, no_logs).choices[0].branch.case
        for config in sized.candidates() if type(sized) is type(case) else case.candidates():
            is_new = all(distance(config, one) > _LEAST_DISTANCE for one in self.configs)
            if len(self.configs) <= self._count and is_new and case.fits(config):
                self.configs.append(config)
        kernels = [library._library(kernel, arguments, device, branch, c) for c in self.configs]
        return lambda *tensors: kernels[self.turn](*tensors)

    def calls(self, call: Callable[..., torch.Tensor]) -> list[Callable[..., torch.Tensor]]:
        """`call` with each of the kernels."""

        def with_kernel(turn: int) -> Callable[..., torch.Tensor]:
            def run(*tensors: torch.Tensor) -> torch.Tensor:
                self.turn = turn
                return call(*tensors)

            return run

        return [*map(with_kernel, range(len(self.configs)))]
