"""The four warps that carry the fused scan's state, which never leaves their registers.

They hold it as [dim, state] and compute the output transposed, so that the state and x are both
left operands in registers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.scan.terms import gate
from tirsched.schedules.tiles import halves, memory, mma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.operands import narrowed, widened
from tirsched.schedules.tiles.product import TileProduct
from tirsched.tir_kernels._indexing import at, f32

_STATE_PIECE = 128  # columns of the state that are rounded at a time


class StateWarps:
    def __init__(self, shared: SharedStorage, warp: Expr) -> None:
        self.shared, self.scan, self.lane = shared, shared.scan, shared.cta.lane
        self.product = TileProduct(self.scan.dtype, shared.cta.gpu.hopper)
        self.state = Fragment.empty(1, self.scan.state, self.lane, warp * BAND)
        self.y = Fragment.empty(1, shared.config.tokens, self.lane, warp * BAND)

    @contextmanager
    def along_sequence(self) -> Iterator[None]:
        scan, shared = self.scan, self.shared
        self.state.fill(0.0)
        if "initial_states" in scan:
            self._move_state("initial_states")
        rows = [tirx.min(shared.column + line.row, scan.dim - 1) for line in self.y.lines]
        self.skips = [code.variable("skip", scan.skip(shared.head, p)) for p in rows if "D" in scan]
        yield
        if "final_states" in scan:
            self._move_state("final_states")

    def update(
        self, slot: Expr, chunk: Expr, wait_for_scores: Callable[[], None] = lambda: None
    ) -> None:
        """Leaves the chunk's output in the place of its x."""
        scan, shared, product, state, y = self.scan, self.shared, self.product, self.state, self.y
        # Loads from shared memory are slow under a product, so all come first.
        x = self._read("x", slot)
        table = shared.decays_and_weights(slot)
        since_start, weights = map(y.spread, table.of_columns(y))
        kept = table.first(y.columns - 1)

        for first in range(0, scan.state, _STATE_PIECE):
            width = min(scan.state, _STATE_PIECE)
            if first:
                product.wait(0, y)
            rounded = state.column_range(first, width).as_operand(scan.dtype)
            product.start(
                y, rounded, shared.tile("C", slot).column_range(first, width), False, first > 0
            )
        weighted = narrowed(scan.dtype, map(operator.mul, widened(scan.dtype, x), weights))
        for value in state.registers:
            code.assign(value, value * kept)
        product.start(state, [weighted], shared.tile("B", slot), b_transposed=True)

        product.wait(1, y)
        for index, (value, own) in enumerate(zip(y.registers, widened(scan.dtype, x), strict=True)):
            decayed = value * since_start[index]
            code.assign(
                value, decayed + self.skips[index // 2 % 2] * own if self.skips else decayed
            )
        wait_for_scores()
        product.start(y, [x], shared.scores(chunk))
        product.wait(0, y, state)
        if "z" in scan:
            gate(scan.dtype, y, self._read("z", slot))
        for step, four in enumerate(y.as_operand(scan.dtype)[0]):
            self._transposed("x", slot).write(step, four, shared.cta.gpu.hopper)

    def _read(self, name: str, slot: Expr) -> mma.Slice:
        reader = self._transposed(name, slot)
        return [reader.read(step)[0] for step in range(self.y.columns // 16)]

    def _transposed(self, name: str, slot: Expr) -> mma.SliceReader:
        tile = self.shared.tile(name, slot)
        return mma.SliceReader(tile, "a_transposed", self.lane, self.y.first_row, BAND)

    def _move_state(self, name: str) -> None:
        scan, shared, state = self.scan, self.shared, self.state
        wide, storing = str(scan[name].dtype) == "float32", name == "final_states"
        for line in state.lines:
            p = shared.column + line.row
            with code.when(p < scan.dim):
                for index in range(0, len(line.values), 2):
                    n, pair = (
                        state.lane_column + state.column_steps[index],
                        line.values[index : index + 2],
                    )
                    place = at(scan[name], shared.sequence.b, shared.head, p, n)
                    if storing:
                        memory.store_global(
                            place, pair if wide else [halves.pack(scan.dtype, *pair)]
                        )
                    elif wide:
                        memory.load_global(pair, place)
                    else:
                        memory.load_global(word := code.registers("pair", 1), place)
                        for half, value in enumerate(pair):
                            code.assign(value, f32(halves.unpack(scan.dtype, word[0], half)))
