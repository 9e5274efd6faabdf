"""What a kernel is measured on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Subject(ABC):
    """Inputs and references for one workload."""

    def __init__(self, arguments: dict[str, Any], device: str, workspace: int = 0) -> None:
        self.arguments, self.device, self.workspace = arguments, device, workspace
        self.dtype: torch.dtype = (
            torch.float16 if arguments.get("dtype") == "float16" else torch.bfloat16
        )
        self.generator = torch.Generator(device).manual_seed(0)

    @abstractmethod
    def inputs(self) -> list[Tensor]: ...

    @abstractmethod
    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The outputs by plain PyTorch, working in `dtype`."""

    def fresh(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """With a copy of each input that a call changes."""
        return list(inputs)

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        return sum(tensor.nbytes for tensor in inputs)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=self.dtype)
        return values.normal_(std=scale, generator=self.generator)
