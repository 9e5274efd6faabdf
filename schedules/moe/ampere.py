"""The experts' products on Ampere: a CTA for each tile, fed by cp.async, with mma.sync."""

from functools import partial

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.moe import pieces, scheduler
from tirsched.schedules.moe.description import Grouped, Weights
from tirsched.schedules.moe.problem import WARPGROUP_ROWS, Tiles
from tirsched.schedules.moe.scheduler import Tile
from tirsched.schedules.moe.tile import Gather, Scales, first_stage, start_sums, store
from tirsched.schedules.tiles import cp_async, epilogue_store, launch, mma, wgmma
from tirsched.schedules.tiles.cp_async import Pieces
from tirsched.schedules.tiles.formats.dequantiser import Dequantiser
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules.tiles.shared import SharedTile
from tirsched.tir_kernels._integers import ceil_div


def emit(product: Grouped, config: Tiles, gpu: Gpu, shared: int, ctas_per_sm: int) -> None:
    weights, ctas = product.weights, scheduler.most_tiles(product, config)
    steps = ceil_div(weights.k, config.depth)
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
            by_pieces = pieces.suits(weights.format, config)
            products = (pieces.PieceProducts if by_pieces else _Products)(
                weights, sums, tile, left, right
            )
            pipeline = cp_async.Pipeline(
                cta, config.stages, config.stage_bytes(weights.format), fetch
            )
            start_sums(weights, sums, tile)
            widths = {config.tokens: not by_pieces or tile.count > BLOCK}
            widths |= {BLOCK: tile.count <= BLOCK} if by_pieces else {}
            for width, holds in widths.items():
                with code.when(holds), code.loop(steps, "step", unroll=False) as step:
                    products.multiply(sums.column_range(0, width), step, pipeline.next())
            cp_async.wait(0)
            cta.sync()
            store(product, sums, tile, cta, left.base + cta.warp * epilogue_store.SLOT_BYTES)


class _Products:
    """16 of depth at a time, in the order of the sum."""

    def __init__(
        self, weights: Weights, sums: Fragment, tile: Tile, left: SharedTile, right: SharedTile
    ) -> None:
        self._weights, self._depth = weights, right.columns
        if weights.format.packed:
            self._scales = Scales(weights, sums, tile, right.columns)
            self._unpacked = Dequantiser(weights.format, weights.dtype, left, sums)
        else:
            self._bands = [
                mma.SliceReader(left, "a", sums.lane, sums.band_row(b), BAND) for b in (0, 1)
            ]
        self._tokens = mma.SliceReader(right, "b", sums.lane, 0, right.rows)

    def multiply(self, sums: Fragment, step: Expr, offset: Expr) -> None:
        if packed := self._weights.format.packed:
            self._unpacked.scales = self._scales.of_step(step)
        for at in range(self._depth // 16):
            if packed:
                own = self._unpacked.read(at, offset, self._unpacked.empty())
            else:
                own = [band.read(at, offset)[0] for band in self._bands]
            mma.multiply(self._weights.dtype, sums, own, self._tokens.read(at, offset))
