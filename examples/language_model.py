"""What the example language models share: building, loading weights, and generating."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from sampling import GREEDY, Sampler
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


def with_greedy(module: tvm.IRModule) -> tvm.IRModule:
    """Adds `greedy`, from `decode`'s logits to tokens. PyTorch's `argmax` would take 30 us."""
    result, builder = module["decode"].ret_ty, relax.BlockBuilder(module)
    logits = relax.Var("logits", getattr(result, "fields", [result])[0])
    with builder.function("greedy", [logits]):
        with builder.dataflow():
            tokens = builder.emit_output(relax.op.argmax(logits, -1).astype("int32"))
        builder.emit_func_output(tokens)
    return builder.get()


def fetch(tokens: torch.Tensor) -> Callable[[], list[int]]:
    """Starts a copy to the host. The result waits for that copy alone."""
    if not tokens.is_cuda:
        return tokens.tolist
    copy, done = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def arrived() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return arrived


class LanguageModel(ABC):
    """A batch of sequences. `module` has `prefill` for one's prompt, and `decode` for all."""

    module: tvm.IRModule

    def __init__(self, target: tvm.target.Target, batch: int) -> None:
        if batch < 1:
            raise ValueError(f"batch must be at least 1, got {batch}")
        self.target, self.batch = target, batch

    def build(self, logs: str | None = None) -> Any:
        pipeline = tirsched.pipeline(self.target, logs=logs)  # the one line that differs from stock
        return tvm.compile(self.module, self.target, relax_pipeline=pipeline)

    def load(self, executable: Any, state_dict: Weights) -> None:
        self.device = "cuda" if self.target.kind.name == "cuda" else "cpu"
        self.machine = relax.VirtualMachine(executable, tvm.device(self.device))
        self.weights = tvm.runtime.convert([self.tensor(w) for w in self.convert(state_dict)])
        self.start(executable)

    def start(self, executable: Any) -> None:
        """Once the weights are loaded."""
        self.reset()

    def tensor(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> tvm.runtime.Tensor:
        """A copy, since TVM wants 64-byte alignment."""
        copy = values.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
        return tvm.runtime.from_dlpack(copy.detach())

    def prefill(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """Adds a prompt to each sequence, and gives the logits of the tokens that follow."""
        if len(prompts) != self.batch or not all(prompts):
            raise ValueError(f"prompts must be {self.batch} lists, each of at least one token")
        ids = [self.tensor(torch.tensor(prompt), torch.int32) for prompt in prompts]
        return torch.cat([*map(torch.from_dlpack, self.run_prefill(ids))])

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        """The same for one token each."""
        if tokens.shape != (self.batch,):
            raise ValueError(f"tokens must have shape ({self.batch},), got {tuple(tokens.shape)}")
        return self.run_decode(tokens).clone()

    def greedy(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.from_dlpack(self.machine["greedy"](logits))

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, sample: Sampler = GREEDY
    ) -> Iterator[list[int]]:
        """Each step's token for every sequence. Nothing else leaves the device.

        The next step is under way before a token is given, so that the device never waits.
        """
        if count < 1:
            return
        choose = sample if sample.temperature else self.greedy
        tokens, waiting = choose(self.prefill(prompts)), deque[Callable[[], list[int]]]()
        yield tokens.tolist()
        for _ in range(count - 1):
            tokens = choose(self.run_decode(tokens))
            waiting.append(fetch(tokens))
            if len(waiting) > 1:
                yield waiting.popleft()()
        yield from (arrived() for arrived in waiting)

    @abstractmethod
    def convert(self, state_dict: Weights) -> Iterator[torch.Tensor]:
        """The parameters in their order, from a transformers model's."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def run_prefill(self, prompts: list[tvm.runtime.Tensor]) -> list[tvm.runtime.Tensor]: ...

    @abstractmethod
    def run_decode(self, tokens: torch.Tensor) -> torch.Tensor:
        """The next call may overwrite its result."""
