"""`chunk_scan` in lockstep: all warps fetch a head, and each warpgroup computes one block of it."""

from tvm import tirx

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import WARP, Gpu
from tirsched.schedules._ssd.block import Block
from tirsched.schedules._ssd.problem import Problem, Rows
from tirsched.schedules._ssd.share import Share, Stage, ctas, stage_bytes
from tirsched.schedules._ssd.terms import plainly_read
from tirsched.schedules._tiles import code, copy, launch
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.inlet import Inlet
from tirsched.schedules._tiles.outlet import SLOT_BYTES, Outlet
from tirsched.schedules._tiles.shared import ALIGNMENT
from tirsched.schedules._tiles.wgmma import ROWS
from tirsched.tir_kernels._ssd_meaning import Scan


def shared_bytes(problem: Problem, config: Rows) -> int:
    slots = config.threads // WARP * SLOT_BYTES
    return config.stages * stage_bytes(problem, config.columns) + slots


def emit(scan: Scan, problem: Problem, config: Rows, gpu: Gpu, ctas_per_sm: int) -> None:
    count, size = ctas(scan, problem, config.cut(problem)), shared_bytes(problem, config)
    with launch.kernel(gpu, count, config.threads, size, ctas_per_sm) as cta:
        cta.await_previous_kernel(plainly_read(scan))
        share = Share(scan, cta, config.cut(problem))
        with code.when(share.first_row < share.room):
            _run(share, config.stages, stage_bytes(problem, config.columns))


def _run(share: Share, stages: int, size: int) -> None:
    scan, cta, warp = share.scan, share.cta, share.cta.uniform_warp()
    base, fetched = cta.shared(stages * size, ALIGNMENT), code.variable("fetched", 0)
    slot = cta.shared(cta.threads // WARP * SLOT_BYTES, ALIGNMENT) + warp * SLOT_BYTES
    inlet, outlet = Inlet(slot, cta.lane, scan.dtype), Outlet(cta, slot, 1, by_tma=False)

    def stage(offset: Value) -> Stage:
        return Stage.at(base + offset, scan, share.cut.columns)

    def fetch(_: int, offset: Value) -> None:
        with code.when(fetched < share.items):
            share.fetch(share.item(fetched), stage(offset), cta.threads)
        code.assign(fetched, fetched + 1)

    ring = copy.Ring(cta, stages, size, fetch, for_wgmma=cta.gpu.hopper)
    decays, among = share.decays(cta.threads), range(scan.chunk // ROWS)
    decays.load(*share.item(ex.i32(0)))
    block = Block(share, code.kept(share.first_row // ROWS + warp // 4), among, warp % 4, inlet)
    strips = [
        inlet.start(share.c_window(block.y.first_row, column), ROWS)
        for column in range(0, scan.state, ROWS)
    ]
    block.settle()
    c = [step for strip in strips for step in inlet.operand(strip)]
    decays.write(stage(0).table)
    offset = ring.next()
    with code.loop(share.items, "item", unroll=False) as number:
        decays.load(*share.item(tirx.min(number + 1, share.items - 1)))
        block.compute(item := share.item(number), stage(offset), [c])
        decays.write(stage(ring.following).table)
        ring.next()  # its fence would otherwise wait for the stores
        block.store(item, outlet)
    copy.wait(0)
