"""`chunk_scan` with warp roles (Hopper). A CTA takes a whole chunk, so x and states are read once.

The producer's warps are divided among the ring's slots. The fence after their copies waits for all
that a thread has started, so no thread fills two slots.
"""

from tvm.tirx import Expr

from tirsched.schedules._hardware import WARP, Gpu, ceil_div
from tirsched.schedules._ssd.block import Block
from tirsched.schedules._ssd.problem import Chunks, Problem
from tirsched.schedules._ssd.share import Share, Stage, ctas, stage_bytes
from tirsched.schedules._ssd.terms import plainly_read
from tirsched.schedules._tiles import code, copy, launch, ring
from tirsched.schedules._tiles.inlet import Inlet
from tirsched.schedules._tiles.outlet import SLOT_BYTES, Outlet
from tirsched.schedules._tiles.product import publish_to_products
from tirsched.schedules._tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.schedules._tiles.wgmma import ROWS, WARPGROUP
from tirsched.tir_kernels._ssd_meaning import Scan

_CONSUMER_WARPS, _PRODUCER_REGISTERS = 8, 40
_STARTED = 3  # a barrier; each consuming warpgroup has one before it


def shared_bytes(problem: Problem, config: Chunks) -> int:
    stages = config.stages * stage_bytes(problem, Chunks.columns) + ring.barrier_bytes(
        config.stages
    )
    return stages + tile_bytes(problem.chunk, problem.state) + _CONSUMER_WARPS * SLOT_BYTES


def emit(scan: Scan, problem: Problem, config: Chunks, gpu: Gpu) -> None:
    count, size = ctas(scan, problem, config.cut(problem)), shared_bytes(problem, config)
    with launch.kernel(gpu, count, config.threads, size) as cta:
        kernel = _Kernel(scan, problem, config, cta)
        cta.await_previous_kernel(plainly_read(scan))
        share, roles = Share(scan, cta, config.cut(problem)), ring.Roles(cta, _PRODUCER_REGISTERS)
        with roles.producer(), code.when(share.room > 0):
            kernel.produce(share, roles.warp)
        with roles.consumer(), code.when(share.room > 0):
            kernel.consume(share, roles.consumer_warp)


class _Kernel:
    def __init__(self, scan: Scan, problem: Problem, config: Chunks, cta: launch.Cta) -> None:
        self.scan, self.cta, self.stages = scan, cta, config.stages
        self._size, self._fillers = stage_bytes(problem, Chunks.columns), 4 // config.stages
        self._starters = cta.threads - self._fillers * WARP
        self._base = cta.shared(config.stages * self._size, ALIGNMENT)
        c_base = cta.shared(tile_bytes(scan.chunk, scan.state), ALIGNMENT)
        self._c = SharedTile.at(c_base, scan.chunk, scan.state)
        self._slots = cta.shared(_CONSUMER_WARPS * SLOT_BYTES, ALIGNMENT)
        self._ring = ring.Ring(cta, config.stages, _CONSUMER_WARPS, fillers=self._fillers)
        ring.publish_barriers(cta)

    def _stage(self, at: ring.Position) -> Stage:
        return Stage.at(self._base + at.slot * self._size, self.scan, Chunks.columns)

    def produce(self, share: Share, warp: Expr) -> None:
        at, decays = self._ring.start(), share.decays(self._fillers * WARP)
        code.assign(at.slot, warp // self._fillers)
        # CB, C and the first item use up L2's bandwidth, and nothing can start without them.
        with code.when(at.slot > 0):
            launch.sync_threads(_STARTED, self._starters)
        with code.loop(ceil_div(share.items - at.slot, self.stages), "lap", unroll=False) as lap:
            item, stage = share.item(lap * self.stages + at.slot), self._stage(at)
            self._ring.await_free(at)
            share.fetch(item, stage, self._fillers * WARP)
            decays.load(*item)
            decays.write(stage.table)
            _land()
            launch.sync_warp()
            self._ring.filled(at)
            code.assign(at.lap, at.lap ^ 1)

    def consume(self, share: Share, warp: Expr) -> None:
        """Both warpgroups run one copy of the code, since two would not fit the SM's cache."""
        cta, slot = self.cta, self._slots + warp * SLOT_BYTES
        inlet, outlet = Inlet(slot, cta.lane, self.scan.dtype), Outlet(cta, slot, 1, by_tma=False)
        # A block's work grows with its index, so the last and the first make an even half.
        count, group = self.scan.chunk // ROWS, warp // 4
        places = [(count - 1 - group, range(count - 2, count)), (group, range(2))][: count // 2]
        blocks = [Block(share, code.kept(at), among, warp % 4, inlet) for at, among in places]
        own_c = [self._c.row_range(block.index * ROWS, ROWS) for block in blocks]
        for block, tile in zip(blocks, own_c, strict=True):
            pieces = copy.Pieces(tile, cta.thread % WARPGROUP, WARPGROUP)
            pieces.load(share.c_window(block.index * ROWS, 0))
        for block in blocks:
            block.settle()
            if block is blocks[0]:
                launch.arrive(_STARTED, self._starters)
        for block in blocks[1:]:
            blocks[0].pool_with(block)
        _land()
        launch.sync_threads(1 + group, WARPGROUP)
        at = self._ring.start()
        with code.loop(share.items, "item", unroll=False) as number:
            self._ring.await_full(at)
            for block, c in zip(blocks, own_c, strict=True):
                block.compute(item := share.item(number), self._stage(at), c)
                if block is blocks[-1]:
                    launch.sync_warp()
                    self._ring.release(at.slot)
                block.store(item, outlet)
            at.advance()


def _land() -> None:
    copy.commit()
    copy.wait(0)
    publish_to_products(hopper=True)
