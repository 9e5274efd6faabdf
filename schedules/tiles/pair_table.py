"""Two float32 values for each row or column of a fragment, in shared memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.fragment import BLOCK, Fragment


@dataclass(frozen=True)
class PairTable:
    """A lane holds pairs of neighbouring columns, so one load of 16 bytes brings it both values.

    A pair's entry is `[first(i), first(i + 1), second(i), second(i + 1)]`.
    """

    base: Expr
    stride: int = 16  # bytes from one entry to the next

    def write(self, pair: Value, firsts: list[Expr], seconds: list[Expr]) -> None:
        memory.store_shared(self.base + pair * self.stride, [*firsts, *seconds])

    def first(self, index: Value) -> Expr:
        place = self.base + index // 2 * self.stride + index % 2 * 4
        return memory.load_shared(place, 1, "float32")[0]

    def each_pair(self, lane: Expr, start: Value, count: int) -> Iterator[tuple[list[Expr], ...]]:
        """Both values of each pair that a lane holds of `count` columns, loaded when due."""
        for block in range(0, count, BLOCK):
            place = self.base + (start // 2 + lane % 4 + block // 2) * self.stride
            entry = memory.load_shared(place, 4, "float32")
            yield entry[:2], entry[2:]

    def of_columns(self, fragment: Fragment) -> tuple[list[Expr], list[Expr]]:
        """Both values at the fragment's `column_steps`."""
        firsts, seconds = zip(*self.each_pair(fragment.lane, 0, fragment.columns), strict=True)
        return [*itertools.chain(*firsts)], [*itertools.chain(*seconds)]
