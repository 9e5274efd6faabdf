"""Other kernels that an operator could have run for a call, as a tuner would find them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirsched._torch import library
from tirsched.schedules.core.case import unlike
from tirsched.tir_kernels._operator import Fixed


class Rivals:
    """Stands in for `library.compiled`. The operator then runs `kernels[turn]`."""

    def __init__(self, count: int) -> None:
        self._count, self.turn = count, 0
        self.configs: list[Any] = []  # the default first

    def __call__(
        self, kernel: str, arguments: Fixed, device: torch.device, shapes: Sequence[Sequence[int]]
    ) -> Callable[..., None]:
        whole = library._plan(kernel, arguments, device)
        (branch, default), sizes = whole.kernel_for(shapes), whole.sizes_of(shapes)
        case, self.configs = whole.choices[branch].branch.case, [default]
        for config in unlike(filter(case.fits, case.at(sizes).candidates()), self.configs):
            if len(self.configs) > self._count:
                break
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
