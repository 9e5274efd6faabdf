"""64 rows of a chunk's output. Their CB stays in a warpgroup's registers from head to head."""

import itertools
from collections.abc import Iterable
from typing import Any

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.decays import Table
from tirsched.schedules.scan.scheduler import CtaWork, Item, Stage
from tirsched.schedules.scan.terms import decay, gate
from tirsched.schedules.tiles import memory, mma
from tirsched.schedules.tiles.cp_async import GlobalTile
from tirsched.schedules.tiles.epilogue_store import EpilogueStore
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment, Operand
from tirsched.schedules.tiles.mma import Slice
from tirsched.schedules.tiles.operand_load import OperandLoad
from tirsched.schedules.tiles.operands import causal_masks, mask_pairs, narrowed, widened
from tirsched.schedules.tiles.product import TileProduct
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.schedules.tiles.wgmma import ROWS
from tirsched.tir_kernels._indexing import at


class Block:
    def __init__(
        self, work: CtaWork, index: Expr, among: range, warp: Expr, loader: OperandLoad
    ) -> None:
        """Starts loading CB. `index` lies `among` those, and `warp` counts within the warpgroup."""
        self.work, self.scan, self.index, self._loader = work, work.scan, index, loader
        self.y = Fragment.empty(
            1, work.partition.columns, work.cta.lane, index * ROWS + warp * BAND
        )
        self._product = TileProduct(self.scan.dtype, work.cta.gpu.hopper)
        self._earlier = [other < among[0] or index > other for other in range(among[-1])]
        self._loaded = [
            loader.start(self._cb_strip(other, exists), ROWS)
            for other, exists in (*enumerate(self._earlier), (index, True))
        ]

    def _cb_strip(self, other: Value, exists: Expr | bool) -> GlobalTile:
        work, row, column = self.work, self.y.first_row, other * ROWS
        return GlobalTile(
            lambda i, j: at(self.scan["CB"], *work.place, work.group, row + i, column + j),
            code.kept(code.select(exists, work.tokens - row, 0)),
            None,
        )

    def settle(self) -> None:
        """What lies above the diagonal of CB becomes zero here, once for all heads."""
        *self._below, self._diagonal = map(self._loader.operand, self._loaded)
        mask_pairs(self._diagonal, causal_masks(self.y.first_row % ROWS, self.y.lane, ROWS))

    def pool_with(self, other: "Block") -> None:
        """Only one of the two has its last strip of CB, so they share those registers."""
        mine, theirs = (itertools.chain(*block._below[-1]) for block in (self, other))
        for word, alternative in zip(mine, theirs, strict=True):
            code.assign(word, word | alternative)  # an absent strip is zero
        other._below[-1] = self._below[-1]

    def compute(self, item: Item, stage: Stage, c: SharedTile | Operand) -> None:
        """Each product's weights are made while the one before it runs."""
        scan, work, y, product = self.scan, self.work, self.y, self._product
        # With the largest CB and C in registers, nothing else may wait there during the products.
        is_tight = not isinstance(c, SharedTile) and min(scan.state, scan.chunk) == 256

        def start_gate() -> Any:
            window = work.window("z", item, y.first_row, work.tokens)
            return self._loader.afresh().start(window, y.columns)

        z = start_gate() if "z" in scan and not is_tight else None
        product.start(y, c, stage.state, scan.state_layout == "np", accumulate=False)

        def add(other: Value, weights: Slice, factors: list[Expr]) -> None:
            """After it has scaled each of the lane's rows so far."""
            product.wait(0, y)
            y.scale_rows(factors)
            product.start(y, [weights], stage.x.row_range(other * ROWS, ROWS), b_transposed=True)

        for other, exists in enumerate(self._earlier):
            with code.when(exists):
                kept = [] if other else _floats(stage.table.state(self.index), 1) * 2
                add(other, self._weights_below(other, stage.table), kept)
        own = [stage.table.exponents_and_steps.first(line.row) for line in y.lines]
        add(self.index, self._diagonal_weights(own, stage.table), [*map(decay, own)])
        if is_tight:
            product.wait(0, y)
        if "D" in scan:
            reader = mma.SliceReader(stage.x, "a", y.lane, y.first_row, BAND)
            x = [reader.read(step)[0] for step in range(y.columns // 16)]
            skips = self._skips(stage.table)
        product.wait(0, y)
        if "D" in scan:
            for value, skip, one in zip(y.registers, skips, widened(scan.dtype, x), strict=True):
                code.assign(value, value + skip * one)
        if "z" in scan:
            gate(scan.dtype, y, self._loader.afresh().operand(z or start_gate()))

    def _weights_below(self, other: int, table: Table) -> Slice:
        first = table.column(self.index, other * ROWS + self.y.lane_column)
        pairs = (_floats(first + 4 * step, 2) for step in range(0, ROWS, BLOCK))
        return self._scaled(self._below[other], (f for pair in pairs for f in pair * 2))

    def _diagonal_weights(self, own: list[Expr], table: Table) -> Slice:
        pairs = table.exponents_and_steps.each_pair(self.y.lane, self.index * ROWS, ROWS)
        factors = (
            dt * decay(later - earlier)
            for exponents, steps in pairs
            for later in own
            for earlier, dt in zip(exponents, steps, strict=True)
        )
        return self._scaled(self._diagonal, factors)

    def _scaled(self, cb: Slice, factors: Iterable[Expr]) -> Slice:
        values = zip(widened(self.scan.dtype, cb), factors, strict=True)
        return narrowed(self.scan.dtype, (value * factor for value, factor in values))

    def _skips(self, table: Table) -> list[Expr]:
        """D for each of the output's registers."""
        if len(self.scan["D"].shape) == 1:
            return _floats(table.skip(0), 1) * len(self.y.registers)
        steps = range(0, self.y.columns, BLOCK)
        return [d for step in steps for d in _floats(table.skip(self.y.lane_column + step), 2) * 2]

    def store(self, item: Item, writer: EpilogueStore) -> None:
        y = self.y
        target = self.work.window("out", item, y.first_row, self.work.room)
        writer.put(y.rounded(self.scan.dtype, 0, 0, y.columns), target, lambda strip: None)


def _floats(address: Expr, count: int) -> list[Expr]:
    return memory.load_shared(address, count, "float32")
