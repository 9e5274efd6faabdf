"""What counts as a right result."""

from collections.abc import Callable

import torch
from torch import Tensor

from tirsched._measure.references.subject import Subject

Call = Callable[..., object]  # takes the inputs, then the outputs


class WrongResult(RuntimeError):
    pass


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
        """Filled with NaN or -1, so that an element that is never written shows."""
        fills = (torch.nan if t.is_floating_point() else -1 for t in self.plain)
        return [t.new_full(t.shape, fill) for t, fill in zip(self.plain, fills, strict=True)]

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
        exact = self.exact[0].double()
        return float((first[0] - exact).norm() / exact.norm().clamp_min(1e-300))


def largest_error(got: Tensor, exact: Tensor) -> float:
    """NaN if `got` has one. An infinity is right where `exact` has the same."""
    return float(torch.where(got == exact, 0.0, (got - exact).abs()).max()) if got.numel() else 0.0


def allowed_error(plain: Tensor, exact: Tensor) -> float:
    if not plain.is_floating_point():
        return 0.0
    largest = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0.0
    return 2 * largest_error(plain, exact) + torch.finfo(plain.dtype).eps / 2 * largest
