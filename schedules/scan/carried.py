"""A scan's state, which stays in four warps' registers from a segment's start to its end.

They hold it as [dim, state] and compute the output transposed, so that the state and x are both
left operands in registers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.tiles import halves, memory, mma, shuffles
from tirsched.schedules.tiles.fragment import BAND, Fragment, across_row
from tirsched.schedules.tiles.product import TileProduct
from tirsched.tir_kernels._indexing import at, clamp, f32

_STATE_PIECE = 64, 128  # columns that are rounded at a time, for mma.sync and for wgmma
_HEADROOM, _MOST_SHIFT = 10, 100  # powers of two: of a row's norm in float16, and of its scale
Place = Callable[[Expr, Expr], ir.TensorLoad]  # of a row and a column


class CarriedState:
    def __init__(self, shared: SharedStorage, warp: Expr) -> None:
        self.shared, self.scan, self.lane = shared, shared.scan, shared.cta.lane
        self.product = TileProduct(self.scan.dtype, shared.cta.gpu.hopper)
        self.state = Fragment.empty(1, self.scan.state, self.lane, warp * BAND)
        self.y = Fragment.empty(1, shared.config.tokens, self.lane, warp * BAND)
        # float16 ends at 65,504, so each of a lane's rows is held divided by a power of two.
        narrow = self.scan.dtype == "float16"
        self._shifts = [code.variable("shift", 0) for _ in range(2 * narrow)]
        self._decay = code.variable("decay", f32(1))  # since the segment's start

    @contextmanager
    def along_sequence(self) -> Iterator[None]:
        scan, shared, segments = self.scan, self.shared, self.shared.segments
        self.state.fill(0.0)
        self._move_given("initial_states", shared.segment < 1)
        if segments.states is not None:
            self._start_segment()
        yield
        if self._shifts:
            self.state.scale_rows(self.scales(1))
        self._move_given("final_states", shared.segment >= segments.count - 1)
        if segments.states is not None:
            with code.when(segments.are_unchained):
                own = partial(segments.stored, shared.item, shared.segment)
                self._move(own, int(segments.states.shape[1]), storing=True)
                with code.when(not scan.is_delta and shared.column + self.state.row(0, 0) < 1):
                    code.assign(own(segments.own_rows, 0), self._decay)

    def _start_segment(self) -> None:
        shared, segments = self.shared, self.shared.segments
        with code.when(segments.turn > 0):
            before = partial(segments.stored, shared.item, shared.segment - 1)
            self._move(before, self.scan.dim, storing=False)
        with code.when(self.scan.is_delta and shared.column >= segments.own_rows):
            first = shared.column - segments.own_rows
            self.state.update(lambda row, column, _: tirx.Select(first + row == column, 1.0, 0.0))

    def _move_given(self, name: str, is_due: Expr) -> None:
        scan, shared = self.scan, self.shared

        def place(p: Expr, n: Expr) -> ir.TensorLoad:
            index = (p, n) if scan.state_layout == "pn" else (n, p)
            return at(scan[name], shared.sequence.b, shared.head, *index)

        if name in scan:
            with code.when(ex.simplify(is_due)):
                self._move(place, scan.dim, storing=name == "final_states")

    def _move(self, place: Place, rows: int, storing: bool) -> None:
        state, dtype = self.state, self.scan.dtype
        for line in state.lines:
            p = self.shared.column + line.row
            with code.when(p < rows):
                for index in range(0, len(line.values), 2):
                    n, pair = (
                        state.lane_column + state.column_steps[index],
                        line.values[index : index + 2],
                    )
                    first, second = place(p, n), place(p, n + 1)
                    wide = ex.dtype_of(first) == "float32"
                    if ex.same(first.indices[-1], second.indices[-1]):  # they are no neighbours
                        for value, one in zip(pair, (first, second), strict=True):
                            code.assign(*((one, value) if storing else (value, one)))
                    elif storing:
                        memory.store_global(first, pair if wide else [halves.pack(dtype, *pair)])
                    elif wide:
                        memory.load_global(pair, first)
                    else:
                        memory.load_global(word := code.registers("pair", 1), first)
                        for half, value in enumerate(pair):
                            code.assign(value, f32(halves.unpack(dtype, word[0], half)))

    def scales(self, sign: int) -> list[Expr]:
        """For each line: with 1, from what is held to the true values, and with -1, back."""
        return [_power(sign * shift) for shift in self._shifts] or [f32(1)] * 2

    def make_room(self) -> None:
        """Before the state is rounded. A row's shift is 0 while its norm is below 1,024."""
        for line, shift in zip(self.state.lines, self._shifts, strict=False):
            sums = code.registers("squares", 2, "float32", 0.0)
            for index, value in enumerate(line.values):
                code.assign(sums[index % 2], sums[index % 2] + value * value)
            exponent = (tirx.reinterpret("int32", across_row(sums[0] + sums[1])) >> 23 & 255) - 125
            wanted = code.kept(clamp(shift + (exponent >> 1) - _HEADROOM, 0, _MOST_SHIFT))
            with code.when(shuffles.ballot(wanted != shift) != 0):
                factor = _power(shift - wanted)
                for value in line.values:
                    code.assign(value, value * factor)
                code.assign(shift, wanted)

    def recall(self, slot: Expr, **results: Fragment) -> None:
        """Starts the state's products with the named tiles."""
        width = min(self.scan.state, _STATE_PIECE[self.product.by_warpgroup])
        for first in range(0, self.scan.state, width):
            if first:
                self.product.wait(0, *results.values())
            rounded = self.state.column_range(first, width).as_operand(self.scan.dtype)
            for name, result in results.items():
                tile = self.shared.tile(name, slot).column_range(first, width)
                self.product.start(result, rounded, tile, False, first > 0)

    def take_in(self, slot: Expr, weighted: mma.Slice, kept: Expr) -> None:
        """Starts the state's update."""
        for value in (*self.state.registers, self._decay):
            code.assign(value, value * kept)
        self.product.start(self.state, [weighted], self.shared.tile("B", slot), b_transposed=True)

    def read(self, name: str, slot: Expr) -> mma.Slice:
        reader = self._transposed(name, slot)
        return [reader.read(step)[0] for step in range(self.y.columns // 16)]

    def write_output(self, slot: Expr, chunk: Expr) -> None:
        """In the place of the chunk's x, or straight to an output in float32."""
        shared, first = self.shared, chunk * self.y.columns
        if self.scan["out"].dtype == "float32":
            for p, token, value in self.y.elements():
                inside = shared.column + p < self.scan.dim, first + token < shared.sequence.length
                with code.when(tirx.all(*inside)):
                    code.assign(shared.element("out", first + token, p), value)
            return
        for step, four in enumerate(self.y.as_operand(self.scan.dtype)[0]):
            self._transposed("x", slot).write(step, four, self.shared.cta.gpu.hopper)

    def _transposed(self, name: str, slot: Expr) -> mma.SliceReader:
        tile = self.shared.tile(name, slot)
        return mma.SliceReader(tile, "a_transposed", self.lane, self.y.first_row, BAND)


def _power(exponent: Expr) -> Expr:
    return code.kept(tirx.reinterpret("float32", exponent + 127 << 23))
