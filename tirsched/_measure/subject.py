"""What a kernel is measured on, and what counts as a right result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Call = Callable[..., object]  # takes the inputs, then the outputs
T = TypeVar("T")


class WrongResult(RuntimeError):
    pass


class Subject(ABC):
    """Inputs, references and peers for one workload."""

    def __init__(self, arguments: dict[str, Any], device: str, ampere_form: bool) -> None:
        self.arguments, self.device, self.ampere_form = arguments, device, ampere_form
        self.dtype: torch.dtype = (
            torch.float16 if arguments.get("dtype") == "float16" else torch.bfloat16
        )
        self.generator = torch.Generator(device).manual_seed(0)

    @abstractmethod
    def inputs(self) -> list[Tensor]: ...

    @abstractmethod
    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The outputs by plain PyTorch, working in `dtype`."""

    @abstractmethod
    def peers(self) -> list[tuple[str, Call]]: ...

    def fresh(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """With a copy of each input that a call changes."""
        return list(inputs)

    @staticmethod
    def beside(tensors: Sequence[Tensor], made: dict[int, T], make: Callable[[], T]) -> T:
        """What a peer needs in its own format: made once for each copy of the inputs."""
        key = tensors[0].data_ptr()
        if key not in made:
            made[key] = make()
        return made[key]

    def bytes_read(self, inputs: Sequence[Tensor]) -> int:
        return sum(tensor.nbytes for tensor in inputs)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=self.dtype)
        return values.normal_(std=scale, generator=self.generator)


class Checker:
    """Holds a kernel to a float64 reference on the same rounded inputs.

    The largest error may be twice that of PyTorch in the same precision, plus one rounding.
    """

    def __init__(self, subject: Subject, inputs: list[Tensor] | None = None) -> None:
        self.subject = subject
        self.inputs = subject.inputs() if inputs is None else inputs
        self.exact = subject.compute(self.inputs, torch.float64)
        self.plain = subject.compute(self.inputs, subject.dtype)
        self.allowed = [allowed_error(p, e) for p, e in zip(self.plain, self.exact, strict=True)]

    def outputs(self) -> list[Tensor]:
        """Filled with NaN, so that an element that is never written shows."""
        return [torch.full(t.shape, torch.nan, dtype=t.dtype, device=t.device) for t in self.plain]

    def check(self, call: Call, rerun: bool = True) -> float:
        """The first output's relative error norm. Raises `WrongResult`."""
        first = second = self.outputs()
        call(*self.subject.fresh(self.inputs), *first)
        if rerun:
            second = self.outputs()
            call(*self.subject.fresh(self.inputs), *second)
        for got, again, exact, allowed in zip(first, second, self.exact, self.allowed, strict=True):
            error = largest_error(got, exact)
            if not error <= allowed:
                raise WrongResult(f"wrong result: the error is {error:.3g}, over {allowed:.3g}")
            if not torch.equal(got, again):
                raise WrongResult("wrong result: two runs differ")
        return float((first[0] - self.exact[0]).norm() / self.exact[0].norm().clamp_min(1e-300))


def largest_error(got: Tensor, exact: Tensor) -> float:
    """NaN if `got` has one. An infinity is right where `exact` has the same."""
    return float(torch.where(got == exact, 0.0, (got - exact).abs()).max()) if got.numel() else 0.0


def allowed_error(plain: Tensor, exact: Tensor) -> float:
    largest = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0.0
    return 2 * largest_error(plain, exact) + torch.finfo(plain.dtype).eps / 2 * largest
