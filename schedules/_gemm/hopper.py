"""GEMM on Hopper: one warp streams tiles in by TMA, while warpgroups multiply and store them."""

import dataclasses

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm import zeros
from tirsched.schedules._gemm.deferred import Deferred
from tirsched.schedules._gemm.epilogue import Epilogue, plainly_read
from tirsched.schedules._gemm.problem import Gemm, Problem, Wgmma
from tirsched.schedules._gemm.steps import Steps
from tirsched.schedules._hardware import Gpu, ceil_div
from tirsched.schedules._tiles import code, launch, outlet, ring, shared, tma, wgmma
from tirsched.schedules._tiles.fragment import Fragment
from tirsched.schedules._tiles.order import GroupedTiling, Tile, fewest_workers
from tirsched.schedules._tiles.split_sum import sum_parts

_OUTLET_SLOTS = 2
_CONSUMER_BARRIER = 1


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    outlets = config.warpgroups * 4 * _OUTLET_SLOTS * outlet.SLOT_BYTES
    stages = config.stages * problem.stage_bytes(config) + ring.barrier_bytes(config.stages)
    return stages + outlets + zeros.shared_bytes(problem, config)


class Kernel:
    def __init__(self, gemm: Gemm, problem: Problem, config: Wgmma, gpu: Gpu) -> None:
        self.problem, self.stage_bytes = problem, problem.stage_bytes(config)
        self.gemm, self.config, self.gpu = gemm, config, gpu
        self.tiling = gemm.tiling(
            config.rows * config.cluster_rows,
            config.columns * config.cluster_columns,
            ceil_div(config.band, config.cluster_rows),
        )
        tiles, slots = self.tiling.most_tiles, gpu.clusters(config.cluster)
        if config.split > 1:  # the partial sums overwrite the stages, so there is no next tile
            self.clusters, self.stride = tiles, None
        else:
            trimmed = config.trim and gemm.counts is None
            self.clusters = ex.simplify(
                fewest_workers(tiles, slots) if trimmed else tirx.min(tiles, slots)
            )
            self.stride = self.clusters

    def emit(self) -> None:
        config, ctas = self.config, self.clusters * self.config.cluster
        with launch.kernel(
            self.gpu, ctas, config.threads, shared_bytes(self.problem, config), 1, config.cluster
        ) as cta:
            self._set_up(cta)
            with self.roles.producer():
                with code.when(self.roles.warp == 0), launch.one_lane():
                    self._produce()
                if config.split > 1:
                    launch.sync_warp()
                    cta.sync_cluster()
            with self.roles.consumer():
                self._consume()
            if config.cluster > 1:  # a peer may still read or signal this CTA's shared memory
                cta.sync_cluster()

    def _set_up(self, cta: launch.Cta) -> None:
        config, warps = self.config, self.config.warpgroups * 4
        self.cta, self.roles = cta, ring.Roles(cta)
        self.stages = cta.shared(config.stages * self.stage_bytes, shared.ALIGNMENT)
        self.outlets = cta.shared(warps * _OUTLET_SLOTS * outlet.SLOT_BYTES, shared.ALIGNMENT)
        size = zeros.shared_bytes(self.problem, config)
        self.for_zeros = cta.shared(size, shared.ALIGNMENT) if size else None
        self.x, self.w = self.problem.tiles(config, self.stages)
        x_layout, w_layout = self.gemm.layouts()
        self.x_load = tma.SharedLoad(cta, x_layout, self.x, config.cluster_columns)
        self.w_load = tma.SharedLoad(cta, w_layout, self.w, config.cluster_rows)
        with code.when(self.roles.warp == 1), launch.one_lane():
            self.x_load.map.prefetch_descriptor()
            self.w_load.map.prefetch_descriptor()
        self.ring = ring.Ring(cta, config.stages, warps, config.cluster // config.split)
        ring.publish_barriers(cta)
        cta.await_previous_kernel(plainly_read(self.gemm))
        self.first = cta.index // config.cluster
        if config.trim and isinstance(self.tiling, GroupedTiling):
            self.stride = self.tiling.fewest_workers(self.clusters, cta.lane)
            self.first = code.select(
                self.first < self.stride, self.first, ex.i32(self.tiling.most_tiles)
            )

    def _own(self, tile: Tile) -> Tile:
        """This CTA's part of its cluster's tile."""
        config, rank = self.config, self.cta.rank
        return dataclasses.replace(
            tile,
            row=tile.row + rank % config.cluster_rows * config.rows,
            column=tile.column
            + rank // config.cluster_rows % config.cluster_columns * config.columns,
        )

    def _steps(self, tile: Tile) -> tuple[Expr, Expr]:
        """The first step of this CTA's share of the sum, and their count."""
        steps, split = ceil_div(self.gemm.product.k, self.config.depth), self.config.split
        part = self.cta.rank % split
        first, end = (steps * at // split for at in (part, part + 1))
        return first, code.select(tile.has_terms, end - first, 0)

    def _produce(self) -> None:
        config, at, rank = self.config, self.ring.start(), self.cta.rank
        above, beside = rank % config.cluster_rows, rank // config.cluster_rows
        same_columns = ((1 << config.cluster_rows) - 1) << beside * config.cluster_rows
        same_rows = (
            sum(1 << config.cluster_rows * c for c in range(config.cluster_columns)) << above
        )
        with self.tiling.each(self.first, self.stride) as whole:
            tile, (first, steps) = self._own(whole), self._steps(whole)
            with code.loop(steps, "step", unroll=False) as step:
                x_depth, depth = (
                    (first + step) * (config.depth * bits // 16) for bits in self.problem.bits
                )
                w_corner = (depth, tile.column) if self.gemm.transposed else (tile.column, depth)
                full = self.ring.claim(at, self.x_load.size + self.w_load.size)
                offset, batch = at.slot * self.stage_bytes, self.gemm.product.batch.at(tile.b)
                self.x_load.start(offset, tile.row, x_depth, batch, full, beside, same_rows)
                self.w_load.start(offset, *w_corner, batch, full, above, same_columns)
                at.advance()

    def _consume(self) -> None:
        config, cta, warp = self.config, self.cta, self.roles.consumer_warp
        slots = self.outlets + warp * (_OUTLET_SLOTS * outlet.SLOT_BYTES)
        epilogue = Epilogue(self.gemm, self.tiling, cta, slots, _OUTLET_SLOTS)
        sums = wgmma.accumulator(config.rows // config.warpgroups, config.columns, warp, cta.lane)
        ring_and_tiles = self.ring, self.ring.start(), self.x, self.w, self.stage_bytes
        zero_term = None
        if self.for_zeros is not None:
            zero_term = zeros.Zeros(self.problem, config, self.for_zeros, warp, cta.lane)
        multiply = Steps(self.gemm, config, *ring_and_tiles, sums, warp // 4, zero_term)
        deferred = Deferred(epilogue, sums) if config.defer and epilogue.wide else None
        with self.tiling.each(self.first, self.stride) as whole:
            tile, (first, steps) = self._own(whole), self._steps(whole)
            epilogue.prefetch(sums, tile)
            multiply.run(tile, first, steps, deferred)
            if deferred:
                deferred.leave_at(ex.simplify(steps), onward=True)
                deferred.hold(tile)
            else:
                epilogue.store(self._summed_over_cluster(sums) if config.split > 1 else sums, tile)
        if deferred:
            deferred.leave_at(0, onward=True)
        epilogue.outlet.drain()

    def _summed_over_cluster(self, sums: Fragment) -> Fragment:
        cta, threads = self.cta, self.config.warpgroups * wgmma.WARPGROUP
        launch.sync_threads(_CONSUMER_BARRIER, threads)
        thread = cta.thread - wgmma.WARPGROUP
        return sum_parts(
            sums, self.config.split, cta.rank, thread, threads, self.stages, cta.sync_cluster, True
        )
