"""A traced rule's choices, as MetaSchedule's sampling instructions."""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm import s_tir
from tvm.s_tir.schedule import ExprRV


@dataclass(frozen=True)
class Sampler:
    """Each choice is recorded with the default as its decision. A search draws it afresh."""

    sch: s_tir.Schedule

    def among(self, values: Iterable[int]) -> ExprRV | int:
        """The first is the default."""
        options = list(dict.fromkeys(values))
        if len(options) == 1:
            return options[0]
        return self.sch.sample_categorical(options, [1 / len(options)] * len(options), decision=0)

    def divisor(self, most: int) -> ExprRV | int:
        return self.among(n for n in range(most, 0, -1) if most % n == 0)
