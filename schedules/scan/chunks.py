"""`chunk_scan` with warp roles (Hopper). A CTA takes a whole chunk, so x and states are read once.

The producer's warps are divided among the ring's slots. The fence after their copies waits for all
that a thread has started, so no thread fills two slots.
"""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.scan.block import Block
from tirsched.schedules.scan.problem import Chunks, Problem
from tirsched.schedules.scan.scheduler import CtaWork, Stage, ctas, stage_bytes
from tirsched.schedules.scan.terms import plainly_read
from tirsched.schedules.tiles import cp_async, launch, pipeline
from tirsched.schedules.tiles.epilogue_store import SLOT_BYTES, EpilogueStore
from tirsched.schedules.tiles.operand_load import OperandLoad
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.schedules.tiles.wgmma import ROWS, WARPGROUP
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._scan.meaning import Scan

_CONSUMER_WARPS, _PRODUCER_REGISTERS = 8, 40
_STARTED = 3  # a barrier; each consuming warpgroup has one before it


def shared_bytes(problem: Problem, config: Chunks) -> int:
    stages = config.stages * stage_bytes(problem, Chunks.columns) + pipeline.barrier_bytes(
        config.stages
    )
    return stages + tile_bytes(problem.chunk, problem.state) + _CONSUMER_WARPS * SLOT_BYTES


def emit(scan: Scan, problem: Problem, config: Chunks, gpu: Gpu) -> None:
    count, size = ctas(scan, problem, config.partition(problem)), shared_bytes(problem, config)
    with launch.kernel(gpu, count, config.threads, size) as cta:
        kernel = _Kernel(scan, problem, config, cta)
        cta.await_previous_kernel(plainly_read(scan))
        work, roles = (
            CtaWork(scan, cta, config.partition(problem)),
            WarpRoles(cta, _PRODUCER_REGISTERS),
        )
        with roles.producer(), code.when(work.room > 0):
            kernel.produce(work, roles.warp)
        with roles.consumer(), code.when(work.room > 0):
            kernel.consume(work, roles.consumer_warp)


class _Kernel:
    def __init__(self, scan: Scan, problem: Problem, config: Chunks, cta: launch.Cta) -> None:
        self.scan, self.cta, self.stages = scan, cta, config.stages
        self._size, self._producers = stage_bytes(problem, Chunks.columns), 4 // config.stages
        self._starters = cta.threads - self._producers * WARP
        self._base = cta.shared(config.stages * self._size, ALIGNMENT)
        c_base = cta.shared(tile_bytes(scan.chunk, scan.state), ALIGNMENT)
        self._c = SharedTile.at(c_base, scan.chunk, scan.state)
        self._slots = cta.shared(_CONSUMER_WARPS * SLOT_BYTES, ALIGNMENT)
        self._pipeline = pipeline.Pipeline(
            cta, config.stages, _CONSUMER_WARPS, producers=self._producers
        )
        pipeline.publish_barriers(cta)

    def _stage(self, at: pipeline.PipelineState) -> Stage:
        return Stage.at(self._base + at.slot * self._size, self.scan, Chunks.columns)

    def produce(self, work: CtaWork, warp: Expr) -> None:
        at, decays = self._pipeline.start(), work.decays(self._producers * WARP)
        code.assign(at.slot, warp // self._producers)
        # CB, C and the first item use up L2's bandwidth, and nothing can start without them.
        with code.when(at.slot > 0):
            launch.sync_threads(_STARTED, self._starters)
        with code.loop(ceil_div(work.items - at.slot, self.stages), "phase", unroll=False) as phase:
            item, stage = work.item(phase * self.stages + at.slot), self._stage(at)
            self._pipeline.wait_empty(at)
            work.fetch(item, stage, self._producers * WARP)
            decays.load(*item)
            decays.write(stage.table)
            _land()
            launch.sync_warp()
            self._pipeline.producer_commit(at)
            code.assign(at.phase, at.phase ^ 1)

    def consume(self, work: CtaWork, warp: Expr) -> None:
        """Both warpgroups run one copy of the code, since two would not fit the SM's cache."""
        cta, slot = self.cta, self._slots + warp * SLOT_BYTES
        loader, writer = (
            OperandLoad(slot, cta.lane, self.scan.dtype),
            EpilogueStore(cta, slot, 1, by_tma=False),
        )
        # A block's work grows with its index, so the last and the first make an even half.
        count, group = self.scan.chunk // ROWS, warp // 4
        places = [(count - 1 - group, range(count - 2, count)), (group, range(2))][: count // 2]
        blocks = [Block(work, code.kept(at), among, warp % 4, loader) for at, among in places]
        own_c = [self._c.row_range(block.index * ROWS, ROWS) for block in blocks]
        for block, tile in zip(blocks, own_c, strict=True):
            pieces = cp_async.Pieces(tile, cta.thread % WARPGROUP, WARPGROUP)
            pieces.load(work.c_window(block.index * ROWS, 0))
        for block in blocks:
            block.settle()
            if block is blocks[0]:
                launch.arrive(_STARTED, self._starters)
        for block in blocks[1:]:
            blocks[0].pool_with(block)
        _land()
        launch.sync_threads(1 + group, WARPGROUP)
        at = self._pipeline.start()
        with code.loop(work.items, "item", unroll=False) as number:
            self._pipeline.wait_full(at)
            for block, c in zip(blocks, own_c, strict=True):
                block.compute(item := work.item(number), self._stage(at), c)
                if block is blocks[-1]:
                    launch.sync_warp()
                    self._pipeline.release(at.slot)
                block.store(item, writer)
            at.advance()


def _land() -> None:
    cp_async.commit()
    cp_async.wait(0)
    publish_to_products(hopper=True)
