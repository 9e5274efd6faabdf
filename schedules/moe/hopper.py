"""The experts' products on Hopper: TMA brings the weights, and a warpgroup gathers the tokens."""

import dataclasses

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.blocks import buffer
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.moe import scheduler
from tirsched.schedules.moe.description import Grouped
from tirsched.schedules.moe.problem import WARPGROUP_ROWS, Tiles
from tirsched.schedules.moe.tile import (
    Gather,
    Scales,
    first_stage,
    start_sums,
    store,
)
from tirsched.schedules.tiles import epilogue_store, launch, pipeline, tma, wgmma
from tirsched.schedules.tiles.cp_async import Pieces
from tirsched.schedules.tiles.formats.dequantiser import Dequantiser
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.product import publish_to_products
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.tir_kernels._integers import ceil_div

PRODUCER_REGISTERS = 56  # it keeps the place of each row that it gathers
_SECTOR_DEPTH = 512  # the fewest weights whose scales fill 32 bytes


def at_once(config: Tiles) -> int:
    """The depth of the packed weights that one product takes.

    A stage must have two at least: with one, the next would be unpacked into its very registers.
    """
    return min(32 if config.tokens > 64 else 64, config.depth // 2)


def emit(product: Grouped, config: Tiles, gpu: Gpu, shared: int, ctas_per_sm: int) -> None:
    most = scheduler.most_tiles(product, config)
    clusters = ex.simplify(tirx.min(most, gpu.clusters(config.cluster) * ctas_per_sm))
    ctas = clusters * config.cluster
    with launch.kernel(gpu, ctas, config.threads, shared, ctas_per_sm, config.cluster) as cta:
        _Kernel(product, config, cta, clusters).run()


class _Kernel:
    def __init__(self, product: Grouped, config: Tiles, cta: launch.Cta, stride: Expr) -> None:
        self.product, self.config, self.cta, self.stride = product, config, cta, stride
        self.weights = weights = product.weights
        self.left, self.right = first_stage(cta, weights, config)
        self.size, self.steps = (
            config.stage_bytes(weights.format),
            ceil_div(weights.k, config.depth),
        )
        self.expert, self.part = Var("expert", "int64"), Var("part", "int64")
        self.map = tma.TensorMap(cta, self._layout(), wgmma.ROWS, self.left.panel_columns)

    def _layout(self) -> tma.Layout:
        """The gate's rows and the others are two matrices, each clipped at its own edge."""
        weights, row, item = self.weights, Var("row", "int64"), Var("item", "int64")
        rows = [(self.part, weights.parts), (row, weights.n)][:: -1 if weights.interleaved else 1]
        axes = dict([(self.expert, weights.experts), *rows, (item, weights.items(weights.k))])
        view = buffer("items", list(axes.values()), "uint16")[tuple(axes)]
        down, across = (Axes({one: ex.i64(axes[one])}) for one in (row, item))
        layout = tma.layout_of(view, down, across)
        assert layout is not None
        return dataclasses.replace(layout, tensor=weights.values)

    def run(self) -> None:
        cta, config = self.cta, self.config
        warps, self.roles = 4 * config.warpgroups, WarpRoles(cta, PRODUCER_REGISTERS)
        slots = cta.shared(warps * epilogue_store.SLOT_BYTES, 1024)
        arrivals = wgmma.WARPGROUP + 1  # each thread's copies, and TMA's
        self.pipeline = pipeline.Pipeline(cta, config.stages, warps, config.cluster, arrivals)
        with code.when(cta.thread < 1):
            self.map.prefetch_descriptor()
        pipeline.publish_barriers(cta)
        cta.await_previous_kernel(self.product.plainly_read)
        self.tiles = scheduler.Scheduler(self.product, config, cta)
        with self.roles.producer():
            self._produce()
        with self.roles.consumer():
            self._consume(slots + self.roles.consumer_warp * epilogue_store.SLOT_BYTES)

    def _produce(self) -> None:
        at, thread, weights = self.pipeline.start(), self.cta.thread, self.weights
        pieces = Pieces(self.right, thread, wgmma.WARPGROUP)
        with self.tiles.each(self.stride) as tile:
            tokens = Gather.of_tokens(pieces, self.product, tile)
            with code.loop(self.steps, "step", unroll=False) as step:
                if weights.format.packed:
                    self._prefetch_scales(tile, step * self.config.depth)
                self.pipeline.wait_empty(at)
                with code.when(self.roles.warp == 0), launch.one_lane():
                    full = self.pipeline.expect_bytes(at, self.left.size)
                    self._load_weights(tile, step, at.slot * self.size, full)
                tokens.start(step, at.slot * self.size)
                self.pipeline.commit_copies(at)
                at.advance()
        self.pipeline.producer_tail(at)
        code.ptx("cp.async.wait_all")

    def _prefetch_scales(self, tile: scheduler.Tile, first: Expr) -> None:
        weights, turns = self.weights, 2 * self.config.warpgroups
        with code.when(first % _SECTOR_DEPTH < 1), code.loop(turns, "turn", unroll=False) as turn:
            row = weights.tile_row(tile.column, turn // 2 * WARPGROUP_ROWS + self.cta.thread)
            depth = tirx.min(first + turn % 2 * _SECTOR_DEPTH, weights.k - 1)
            scale = weights.scale(tile.expert, code.kept(row), code.kept(depth))
            code.ptx("prefetch.global.L2", tirx.address_of(scale))

    def _load_weights(self, tile: scheduler.Tile, step: Expr, offset: Expr, full: Expr) -> None:
        cluster, parts = self.config.cluster, self.weights.parts
        for first in range(0, self.config.rows // wgmma.ROWS, cluster):
            band = first + self.cta.rank
            self.map.load(
                self.left.row_range(band * wgmma.ROWS, wgmma.ROWS).moved(offset),
                tile.column + band // parts * wgmma.ROWS,
                step * self.left.columns,
                {self.expert: ex.i64(tile.expert), self.part: ex.i64(band % parts)},
                full,
                2**cluster - 1 if cluster > 1 else None,
            )

    def _consume(self, slot: Expr) -> None:
        config, at = self.config, self.pipeline.start()
        sums = wgmma.accumulator(
            WARPGROUP_ROWS, config.tokens, self.roles.consumer_warp, self.cta.lane
        )
        with self.tiles.each(self.stride) as tile:
            start_sums(self.weights, sums, tile)
            self._multiply_narrowest(sums, tile, at, config.narrower)
            store(self.product, sums, tile, self.cta, slot)

    def _multiply_narrowest(
        self, sums: Fragment, tile: scheduler.Tile, at: pipeline.PipelineState, narrower: int
    ) -> None:
        if not narrower:
            return self._multiply(sums, tile, at)
        width = sums.columns - 8 * narrower
        with code.when(tile.count <= width):
            self._multiply(sums.column_range(0, width), tile, at)
        with code.otherwise():
            self._multiply_narrowest(sums, tile, at, narrower - 1)

    def _multiply(self, sums: Fragment, tile: scheduler.Tile, at: pipeline.PipelineState) -> None:
        weights, depth, packed = self.weights, self.config.depth, self.weights.format.packed
        previous, each = code.variable("previous", 0), at_once(self.config) if packed else depth
        if packed:
            scales = Scales(weights, sums, tile, depth)
            unpacked = Dequantiser(weights.format, weights.dtype, self.left, sums)
        own = self.left.row_range(self.roles.consumer_warp // 4 * WARPGROUP_ROWS, WARPGROUP_ROWS)
        sums.pin()
        with code.loop(self.steps, "step", unroll=False) as step:
            offset = code.kept(at.slot * self.size)
            right = self.right.moved(offset)
            for first in range(0, depth, each):
                # Only the first wait takes time. The others are branches, without which ptxas
                # would serialise the products.
                self.pipeline.wait_full(at)
                publish_to_products(first == 0)
                if packed and first == 0:  # after the fence, which would wait for these loads
                    unpacked.scales = scales.of_step(step)
                if packed:
                    steps = range(first // 16, (first + each) // 16)
                    slices = [unpacked.read(one, offset, unpacked.empty()) for one in steps]
                    left = [list(band) for band in zip(*slices, strict=True)]
                    wgmma.multiply(weights.dtype, sums, left, right, depths=(first, each))
                else:
                    wgmma.multiply(weights.dtype, sums, own.moved(offset), right)
                wgmma.wait(1)
                with code.when(first == 0 and step > 0):
                    self.pipeline.release(previous)
            code.assign(previous, at.slot)
            at.advance()
        wgmma.wait(0, sums)
        self.pipeline.release(previous)
