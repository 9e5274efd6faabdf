"""What the example language models share: building, loading weights, and generating."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from tvm import relax, te
from tvm.relax.frontend import nn

import tirsched

DTYPE = "float16"
PACKED = {"$": {"param_mode": "packed", "effect_mode": "none"}}
Weights = Mapping[str, torch.Tensor]


def product(x: nn.Tensor, weight: nn.Tensor) -> nn.Tensor:
    """In float32, which the GPU keeps in registers until the caller rounds it."""
    return nn.matmul(x, nn.permute_dims(weight), out_dtype="float32")


def last_row(x: nn.Tensor) -> nn.Tensor:
    def take(rows: te.Tensor) -> te.Tensor:
        return te.compute((1, rows.shape[1]), lambda _, j: rows[rows.shape[0] - 1, j])

    return nn.tensor_expr_op(take, "last_row", [x])


class LanguageModel(ABC):
    """One sequence. `module` has `prefill` and `decode`, which give the last token's logits."""

    module: tvm.IRModule

    def __init__(self, target: tvm.target.Target) -> None:
        self.target = target

    def build(self, logs: str | None = None) -> Any:
        pipeline = tirsched.pipeline(self.target, logs=logs)  # the one line that differs from stock
        return tvm.compile(self.module, self.target, relax_pipeline=pipeline)

    def load(self, executable: Any, state_dict: Weights) -> None:
        self.device = "cuda" if self.target.kind.name == "cuda" else "cpu"
        self.machine = relax.VirtualMachine(executable, tvm.device(self.device))
        self.weights = tvm.runtime.convert([self.tensor(w) for w in self.convert(state_dict)])
        self.reset()

    def tensor(self, values: torch.Tensor) -> tvm.runtime.Tensor:
        """A copy, since TVM wants 64-byte alignment."""
        copy = values.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return tvm.runtime.from_dlpack(copy.detach())

    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """Of the token that follows these, which follow all since the last `reset`."""
        function = self.machine["prefill" if len(tokens) > 1 else "decode"]
        ids = self.tensor(torch.tensor(tokens, dtype=torch.int32))
        return torch.from_dlpack(self.call(function, ids))[0]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        for _ in range(count):
            prompt = [int(self.logits(prompt).argmax())]
            yield prompt[0]

    @abstractmethod
    def convert(self, state_dict: Weights) -> Iterator[torch.Tensor]:
        """The parameters in their order, from a transformers model's."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def call(self, function: Any, ids: tvm.runtime.Tensor) -> tvm.runtime.Tensor: ...
