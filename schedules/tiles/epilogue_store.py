"""The epilogue's store: fragments pass through shared memory, so that whole rows are written."""

from collections.abc import Callable, Iterator, Sequence

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import static, u32
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import cp_async, launch, memory, shuffles
from tirsched.schedules.tiles.cp_async import GlobalTile, Pieces
from tirsched.schedules.tiles.fragment import BAND, BLOCK
from tirsched.schedules.tiles.mma import SliceReader
from tirsched.schedules.tiles.shared import SharedTile, tile_bytes

_WIDTHS = (64, 32, 16, 8)
_FIRST_BARRIER = 2  # of the warpgroups; kernels use those below
SLOT_BYTES = tile_bytes(BAND, _WIDTHS[0])


def strips(columns: int) -> Iterator[tuple[int, int]]:
    """`(first column, width)` of the strips that a band leaves in."""
    first = 0
    while first < columns:
        width = next(width for width in _WIDTHS if first + width <= columns)
        yield first, width
        first += width


class EpilogueStore:
    """One warp's own `slots` slots from `base` on, so that it waits for no other warp."""

    def __init__(
        self, cta: launch.Cta, base: Expr, slots: int, by_tma: bool, transposed: bool = False
    ) -> None:
        self.transposed = transposed
        self.cta, self.base, self.slots, self.by_tma = cta, base, slots, by_tma
        self._strips = 0
        self.first_row: Value = 0  # of this warp's band, among those that share a slot

    def begin_tile(self) -> None:
        """For a kernel that stores tiles from more than one place in its code."""
        self._strips = 0

    def put(
        self,
        blocks: Sequence[Sequence[Expr]],
        target: GlobalTile,
        tma_store: Callable[[SharedTile], None],
        tma_may_clip: Expr | bool = True,
    ) -> None:
        """Stores a strip, given as each block's upper and lower register of 16-bit pairs.

        TMA stops only at the tensor's edge. Where `tma_may_clip` is false the lanes store instead.
        """
        tile = self._slot(self._strips % self.slots, len(blocks) * BLOCK)
        # Which slot the previous tile ended on is not tracked, so the first strip waits for all.
        self._await_slots(self.slots - 1 if self._strips else 0)
        self._strips += 1
        self._sync()
        self._write(tile, blocks)
        if self.by_tma:
            code.ptx("fence.proxy.async.shared::cta")
        self._sync()
        if self.by_tma:
            with launch.one_lane():
                with code.when(tma_may_clip):
                    tma_store(tile)
                code.ptx("cp.async.bulk.commit_group")
        if not self.by_tma or not static(tma_may_clip):
            with code.when(not self.by_tma or ~tma_may_clip):
                # The shuffle stops ptxas from holding this rare path's addresses in registers.
                lane = shuffles.exchange(self.cta.lane, 0) % WARP if self.by_tma else self.cta.lane
                Pieces(tile, lane, WARP).store(target)

    def fetch(self, sources: Sequence[tuple[GlobalTile, int]]) -> None:
        """The other way: starts copying a strip of each width into the slots, for `take`."""
        self._await_slots(0)
        launch.sync_warp()
        # The shuffle stops ptxas from holding the addresses in registers between tiles.
        lane = shuffles.exchange(self.cta.lane, 0) % WARP
        for slot, (source, width) in enumerate(sources):
            Pieces(self._slot(slot, width), lane, WARP).load(source)
        cp_async.commit()

    def take(self, width: int, first: Value, columns: int) -> list[Expr]:
        """Some columns of what was fetched into `put`'s next slot: two words for each block."""
        cp_async.wait(0)
        launch.sync_warp()
        tile = self._slot(self._strips % self.slots, width)
        reader = SliceReader(tile, "a", self.cta.lane, 0, BAND)
        words = code.registers("fetched", columns // BLOCK * 2)
        for step in range(columns // BAND):
            reader.read(first // BAND + step, into=[words[4 * step : 4 * step + 4]])
        return words

    def _sync(self) -> None:
        launch.sync_warp()

    def _slot(self, slot: int, width: int) -> SharedTile:
        shape = (BAND, width)[:: -1 if self.transposed else 1]
        return SharedTile.at(self.base + slot * SLOT_BYTES, *shape)

    def drain(self) -> None:
        """Before the CTA ends, or the slots are put to another use."""
        self._await_slots(0)

    def _await_slots(self, pending: int) -> None:
        if self.by_tma:
            code.ptx("cp.async.bulk.wait_group.read", pending)

    def _write(self, tile: SharedTile, blocks: Sequence[Sequence[Expr]]) -> None:
        lane = self.cta.lane
        if self.transposed:
            writer = SliceReader(tile, "a_transposed", lane, self.first_row, BAND)
            # A single block is written twice, and its copy is never stored.
            for step, pair in enumerate(zip(blocks[::2], blocks[1::2] or blocks, strict=True)):
                writer.write(step, [*pair[0], *pair[1]], self.cta.gpu.hopper)
        elif self.cta.gpu.hopper and len(blocks) > 1:
            cursor = tile.cursor(lane % 16, lane // 16 * BLOCK)
            for block in range(0, len(blocks), 2):
                address = u32(cursor.address(0, block * BLOCK))
                four = [*blocks[block], *blocks[block + 1]]
                code.ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, *four)
        else:
            cursor = tile.cursor(lane // 4, lane % 4 * 2)
            for block, words in enumerate(blocks):
                for half, word in enumerate(words):
                    memory.store_shared(cursor.address(8 * half, block * BLOCK), [word])


class WarpgroupStore(EpilogueStore):
    """For transposed strips. One warp's would have rows of 32 bytes, which TMA stores slowly.

    So a warpgroup's four warps pool their slots, and the one whose `first_row` is 0 must store.
    """

    def __init__(self, cta: launch.Cta, base: Expr, slots: int, warp: Expr) -> None:
        super().__init__(cta, base - warp % 4 * (slots * SLOT_BYTES), slots, True, True)
        self.first_row, self._barrier = warp % 4 * BAND, _FIRST_BARRIER + warp // 4

    def _sync(self) -> None:
        launch.sync_threads(self._barrier, 4 * WARP)

    def _slot(self, slot: int, width: int) -> SharedTile:
        return SharedTile.at(self.base + slot * 4 * SLOT_BYTES, width, 4 * BAND)
