"""The experts' products on Ampere: a CTA for each tile, fed by cp.async, with mma.sync."""

from functools import partial

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.moe import scheduler
from tirsched.schedules.moe.description import Grouped
from tirsched.schedules.moe.problem import WARPGROUP_ROWS, Tiles
from tirsched.schedules.moe.tile import Gather, Scales, first_stage, start_sums, store
from tirsched.schedules.tiles import cp_async, epilogue_store, launch, mma, wgmma
from tirsched.schedules.tiles.cp_async import Pieces
from tirsched.schedules.tiles.formats.dequantiser import Dequantiser
from tirsched.schedules.tiles.fragment import BAND
from tirsched.tir_kernels._integers import ceil_div


def emit(product: Grouped, config: Tiles, gpu: Gpu, shared: int, ctas_per_sm: int) -> None:
    weights, ctas = product.weights, scheduler.most_tiles(product, config)
    with launch.kernel(gpu, ctas, config.threads, shared, ctas_per_sm) as cta:
        left, right = first_stage(cta, weights, config)
        cta.await_previous_kernel(product.plainly_read)
        with scheduler.Scheduler(product, config, cta).each(None) as tile:
            sources = [
                Gather(
                    Pieces(left, cta.thread, cta.threads),
                    partial(weights.tile_row, tile.column),
                    partial(weights.item, tile.expert),
                    weights.items(weights.k),
                ),
                Gather.of_tokens(Pieces(right, cta.thread, cta.threads), product, tile),
            ]
            fetched = code.variable("fetched", 0)

            def fetch(_: int, offset: Value) -> None:
                for source in sources:
                    source.start(fetched, offset)
                code.assign(fetched, fetched + 1)

            sums = wgmma.accumulator(WARPGROUP_ROWS, config.tokens, cta.warp, cta.lane)
            if weights.format.packed:
                scales = Scales(weights, sums, tile, config.depth)
                unpacked = Dequantiser(weights.format, weights.dtype, left, sums)
            else:
                bands = [
                    mma.SliceReader(left, "a", cta.lane, sums.band_row(b), BAND) for b in (0, 1)
                ]
            size = config.stage_bytes(weights.format)
            pipeline = cp_async.Pipeline(cta, config.stages, size, fetch)
            tokens = mma.SliceReader(right, "b", cta.lane, 0, config.tokens)
            start_sums(weights, sums, tile)
            with code.loop(ceil_div(weights.k, config.depth), "step", unroll=False) as step:
                offset = pipeline.next()
                if weights.format.packed:
                    unpacked.scales = scales.of_step(step)
                for at in range(config.depth // 16):
                    if weights.format.packed:
                        own = unpacked.read(at, offset, unpacked.empty())
                    else:
                        own = [band.read(at, offset)[0] for band in bands]
                    mma.multiply(weights.dtype, sums, own, tokens.read(at, offset))
            cp_async.wait(0)
            cta.sync()
            store(product, sums, tile, cta, left.base + cta.warp * epilogue_store.SLOT_BYTES)
