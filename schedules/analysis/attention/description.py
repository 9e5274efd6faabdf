"""Attention, as the rule sees it."""

from dataclasses import dataclass, field
from typing import Any

from tvm.tirx import Buffer, Expr

from tirsched.schedules.analysis.attention.mask import Mask
from tirsched.schedules.analysis.attention.places import Ranges
from tirsched.schedules.analysis.attention.score import Score
from tirsched.schedules.analysis.attention.views import View
from tirsched.schedules.core import expr as ex
from tirsched.tir_kernels._attention.operands import Operands


@dataclass(frozen=True, eq=False)
class Variant:
    """All that attention computes besides its two products, in the variables of `places`."""

    ranges: Ranges
    score: Score
    mask: Mask
    sink: Expr | None = None  # a logit that joins the softmax's total, and has no value
    result: Expr | None = None  # the epilogue, of the mean; without one, that is only rounded
    wanted: Expr | None = None  # a tile is left as it is unless this holds for one of its rows

    @property
    def tensors(self) -> list[Buffer]:
        others = [part for part in (self.sink, self.result, self.wanted) if part is not None]
        return ex.buffers_of([*self.score.parts, *self.mask.parts, *others])


@dataclass(frozen=True, eq=False)
class Description:
    operands: Operands
    variant: Variant
    kernel: str  # the one of `tir_kernels` that is most like it
    arguments: dict[str, Any]  # for that kernel; a length is `None` where it is symbolic
    # Operands that a first kernel must work out or reorder, each into its tensor in `operands`.
    copies: dict[str, View] = field(default_factory=dict)
    # A finite fill only seems to hide a key: where nothing else is in a row, it has weight. The
    # first pass then stores each row's "lse", and this one mends the tiles that need it.
    second_pass: Variant | None = None
