"""Random inputs for a user's own function, which is held to the kernel that it has untuned."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tvm import tirx

from tirsched._measure.checker import Call, Checker, WrongResult
from tirsched._measure.references.subject import Subject

_SPREAD = 1 / 8  # long sums of such values stay within float16
_POWERS = 120, 128  # bytes may be the exponents of scales, which these keep near 1
_ROUNDINGS = 4  # of the largest output, by which two orders of summing may differ


class Function(Subject):
    def __init__(
        self, tensors: Sequence[tirx.Buffer], outputs: int, call: Call, device: str = "cuda"
    ) -> None:
        super().__init__({}, device)
        types = [([*map(int, one.shape)], getattr(torch, str(one.dtype))) for one in tensors]
        self._inputs, self._outputs, self._call = types[:-outputs], types[-outputs:], call

    def inputs(self) -> list[Tensor]:
        return [self._random(shape, dtype) for shape, dtype in self._inputs]

    def _random(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return self.normal(*shape, scale=_SPREAD).to(dtype)
        bounds = {torch.uint8: _POWERS, torch.bool: (0, 2)}.get(dtype, (0, 256))
        values = torch.empty(shape, dtype=dtype, device=self.device)
        values.view(-1).view(torch.uint8).random_(*bounds, generator=self.generator)
        return values

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        outputs = [torch.empty(s, dtype=own, device=self.device) for s, own in self._outputs]
        self._call(*inputs, *outputs)
        return outputs


class Agreement(Checker):
    def __init__(self, subject: Function) -> None:
        self.subject, self.inputs = subject, subject.inputs()
        self.plain = subject.compute(self.inputs, subject.dtype)
        is_coarse = any(t.dtype == torch.bfloat16 for t in (*self.inputs, *self.plain))
        self._rounding = torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps

    def check(self, call: Call, rerun: bool = True) -> float:
        call(*self.inputs, *(outputs := self.outputs()))
        for got, wanted in (
            (a.float(), b.float()) for a, b in zip(outputs, self.plain, strict=True)
        ):
            allowed = _ROUNDINGS * self._rounding * float(wanted.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(got, wanted, rtol=0, atol=allowed, equal_nan=True):
                raise WrongResult(f"wrong result: over {allowed:.3g} from the untuned kernel's")
        exact = self.plain[0].float()
        return float((outputs[0].float() - exact).norm() / exact.norm())
