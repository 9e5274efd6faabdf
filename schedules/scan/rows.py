"""`chunk_scan` in lockstep: all warps fetch a head, and each warpgroup computes one block of it."""

from tvm import tirx

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.scan.block import Block
from tirsched.schedules.scan.problem import Problem, Rows
from tirsched.schedules.scan.scheduler import CtaWork, Stage, ctas, stage_bytes
from tirsched.schedules.scan.terms import plainly_read
from tirsched.schedules.tiles import cp_async, launch
from tirsched.schedules.tiles.epilogue_store import SLOT_BYTES, EpilogueStore
from tirsched.schedules.tiles.fragment import Operand
from tirsched.schedules.tiles.operand_load import OperandLoad
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile, tile_bytes
from tirsched.schedules.tiles.wgmma import ROWS, WARPGROUP
from tirsched.tir_kernels._scan.meaning import Scan


def shares_c(sizes: Problem | Scan, gpu: Gpu) -> bool:
    """Beside wgmma's operands, the largest CB leaves no registers for the largest C."""
    return gpu.hopper and min(sizes.state, sizes.chunk) == 256


def shared_bytes(problem: Problem, config: Rows, gpu: Gpu) -> int:
    slots = config.threads // WARP * SLOT_BYTES
    c = tile_bytes(config.rows, problem.state) * shares_c(problem, gpu)
    return config.stages * stage_bytes(problem, config.columns) + slots + c


def emit(scan: Scan, problem: Problem, config: Rows, gpu: Gpu, ctas_per_sm: int) -> None:
    count, size = ctas(scan, problem, config.partition(problem)), shared_bytes(problem, config, gpu)
    with launch.kernel(gpu, count, config.threads, size, ctas_per_sm) as cta:
        cta.await_previous_kernel(plainly_read(scan))
        work = CtaWork(scan, cta, config.partition(problem))
        with code.when(work.first_row < work.room):
            _run(work, config.stages, stage_bytes(problem, config.columns))


def _run(work: CtaWork, stages: int, size: int) -> None:
    scan, cta, warp = work.scan, work.cta, work.cta.uniform_warp()
    base, fetched = cta.shared(stages * size, ALIGNMENT), code.variable("fetched", 0)
    slot = cta.shared(cta.threads // WARP * SLOT_BYTES, ALIGNMENT) + warp * SLOT_BYTES
    loader, writer = (
        OperandLoad(slot, cta.lane, scan.dtype),
        EpilogueStore(cta, slot, 1, by_tma=False),
    )

    def stage(offset: Value) -> Stage:
        return Stage.at(base + offset, scan, work.partition.columns)

    def fetch(_: int, offset: Value) -> None:
        with code.when(fetched < work.items):
            work.fetch(work.item(fetched), stage(offset), cta.threads)
        code.assign(fetched, fetched + 1)

    pipeline = cp_async.Pipeline(cta, stages, size, fetch, for_wgmma=cta.gpu.hopper)
    decays, among = work.decays(cta.threads), range(scan.chunk // ROWS)
    decays.load(*work.item(ex.i32(0)))
    block = Block(work, code.kept(work.first_row // ROWS + warp // 4), among, warp % 4, loader)
    c = _settled_with_c(block, warp, loader)
    decays.write(stage(0).table)
    offset = pipeline.next()
    with code.loop(work.items, "item", unroll=False) as number:
        decays.load(*work.item(tirx.min(number + 1, work.items - 1)))
        block.compute(item := work.item(number), stage(offset), c)
        decays.write(stage(pipeline.following).table)
        pipeline.next()  # its fence would otherwise wait for the stores
        block.store(item, writer)
    cp_async.wait(0)


def _settled_with_c(block: Block, warp: Value, loader: OperandLoad) -> SharedTile | Operand:
    """The block's rows of C, which load while its CB settles."""
    work, scan, cta = block.work, block.scan, block.work.cta
    if not shares_c(scan, cta.gpu):
        strips = [
            loader.start(work.c_window(block.y.first_row, column), ROWS)
            for column in range(0, scan.state, ROWS)
        ]
        block.settle()
        return [[step for strip in strips for step in loader.operand(strip)]]
    rows = work.partition.rows
    base = cta.shared(tile_bytes(rows, scan.state), ALIGNMENT)
    own = SharedTile.at(base, rows, scan.state).row_range(warp // 4 * ROWS, ROWS)
    pieces = cp_async.Pieces(own, cta.thread % WARPGROUP, WARPGROUP)
    pieces.load(work.c_window(block.index * ROWS, 0))
    block.settle()
    cp_async.commit()
    cp_async.wait(0)  # the pipeline's first barrier then publishes it
    return own
