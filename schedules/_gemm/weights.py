"""int4 weights as the left operand of a 16-bit product."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm.problem import Gemm
from tirsched.schedules._gemm.scales import Lines
from tirsched.schedules._tiles import code, halves
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import Fragment
from tirsched.schedules._tiles.mma import Slice
from tirsched.schedules._tiles.nibbles import HalfReader
from tirsched.schedules._tiles.shared import SharedTile


class Int4Weights:
    """A warp's share of a stage, from the depth `within` on. `scales` are the current step's."""

    scales: Lines

    def __init__(self, gemm: Gemm, packed: SharedTile, sums: Fragment, within: Value = 0) -> None:
        assert gemm.int4 is not None
        self._dtype, self._sums, self._int4 = gemm.dtype, sums, gemm.int4
        self._nibbles = HalfReader(
            packed, sums.lane, sums.first_row, within, gemm.dtype, gemm.int4.excess
        )

    def empty(self) -> Slice:
        return [code.registers("weights", 4) for _ in self._sums.bands]

    def read(self, step: int, offset: Value, into: Slice) -> Slice:
        """Depths `16 * step` onward, each rounded once to the activations' type."""
        count = len(self._int4.terms)
        first = 16 * step // self._int4.group * count
        for band, registers in enumerate(into):
            row = band * self._sums.band_stride
            levels = self._nibbles.read(offset, row, step)
            for index, (register, pair) in enumerate(zip(registers, levels, strict=True)):
                terms = self.scales[2 * band + index % 2][first : first + count]
                code.assign(register, self._dequantised(pair, *terms))
        return into

    def _dequantised(self, pair: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        dtype = self._dtype
        if ex.dtype_of(self._int4.scale) == dtype:
            nothing = halves.constant(dtype, -0.0)
            return halves.fma(dtype, pair, scale, nothing if zero is None else zero)
        levels = (ex.cast("float32", halves.unpack(dtype, pair, half)) for half in (0, 1))
        scale, zero = (tirx.reinterpret("float32", term) for term in (scale, zero))
        return halves.pack(dtype, *(level * scale + zero for level in levels))
