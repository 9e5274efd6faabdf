"""Packed weights on their way from shared memory into a left operand in registers."""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.tiles.formats.format import Format
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.mma import Slice
from tirsched.schedules.tiles.shared import SharedTile


class Dequantiser:
    """A warp's weights of a stage, from the depth `within` on."""

    scales: list[list[Expr]]  # the present step's `scale_registers`, for each line of the sums

    def __init__(
        self, weights: Format, dtype: str, packed: SharedTile, sums: Fragment, within: Value = 0
    ) -> None:
        self._format, self._dtype, self._sums = weights, dtype, sums
        self._levels = weights.levels(packed, sums.lane, sums.first_row, within, dtype)

    def empty(self) -> Slice:
        return [code.registers("weights", 4) for _ in self._sums.bands]

    def read(self, step: int, offset: Value, into: Slice) -> Slice:
        """Depths `16 * step` onward, each rounded once to the activations' type."""
        count = self._format.scales_per_group
        first = 16 * step // self._format.group * count
        for band, registers in enumerate(into):
            levels = self._levels.read(offset, band * self._sums.band_stride, step)
            for index, (register, pair) in enumerate(zip(registers, levels, strict=True)):
                terms = self.scales[2 * band + index % 2][first : first + count]
                code.assign(register, self._format.dequantised(self._dtype, pair, *terms))
        return into
