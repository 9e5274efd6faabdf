"""GEMM on Hopper: one warp streams tiles in by TMA, while warpgroups multiply and store them."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.products.gemm import mainloop, scales, zeros
from tirsched.schedules.products.gemm.deferred import Deferred
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.epilogue import Epilogue, plainly_read
from tirsched.schedules.products.gemm.problem import Problem, Wgmma
from tirsched.schedules.products.gemm.promotion import Promotion
from tirsched.schedules.tiles import epilogue_store, launch, pipeline, shared, wgmma
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.multicast import MulticastLoad
from tirsched.schedules.tiles.roles import WarpRoles
from tirsched.schedules.tiles.scheduler import GroupedTiling, Tile, fewest_workers
from tirsched.schedules.tiles.split_k import reduce_splits
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8

_STORE_SLOTS = 2
_CONSUMER_BARRIER = 1


def stage_bytes(problem: Problem, config: Wgmma) -> int:
    """Its operands, their scales, and its barriers."""
    operands = problem.stage_bytes(config)
    return operands + scales.stage_bytes(problem, config) + pipeline.barrier_bytes(1)


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    storing = config.warpgroups * 4 * _STORE_SLOTS * epilogue_store.SLOT_BYTES
    stages = config.stages * stage_bytes(problem, config)
    return stages + storing + zeros.shared_bytes(problem, config)


class _RightLoad(NamedTuple):
    """With a load for each of the product's `right_matrices`."""

    gemm: Gemm
    loads: list[MulticastLoad]

    def at(self, column: Expr, depth: Value) -> Iterator[tuple[MulticastLoad, tuple[Value, Value]]]:
        """Those that fill the tile at `column`, each with the tile's corner in its matrix."""
        sums = len(self.gemm.totals)
        for part, own in self.gemm.each_part(column):
            for load in self.loads[part * sums : (part + 1) * sums]:
                yield load, (depth, own) if self.gemm.right_transposed else (own, depth)

    def size(self, column: Expr) -> Value:
        """Only the last part may end inside a tile."""
        first = self.gemm.parts[-1].first if self.gemm.parts else 0
        return self.loads[-1].size(column - first) * len(self.gemm.totals)


class Kernel:
    def __init__(
        self, gemm: Gemm, problem: Problem, config: Wgmma, gpu: Gpu, producer_registers: int
    ) -> None:
        self.producer_registers = producer_registers
        self.problem, self.stage_bytes = problem, problem.stage_bytes(config)
        self.gemm, self.config, self.gpu = gemm, config, gpu
        self.tiling = gemm.tiling(
            config.rows * config.cluster_rows,
            config.columns * config.cluster_columns,
            ceil_div(config.band, config.cluster_columns if config.swap else config.cluster_rows),
        )
        tiles, slots = self.tiling.most_tiles, gpu.clusters(config.cluster)
        if config.split > 1:  # the partial sums overwrite the stages, so there is no next tile
            self.clusters, self.stride = tiles, None
        elif config.trim and gemm.counts is None:
            # On the GPU, its 64-bit division would delay a small product by a twentieth.
            self.stride = self.clusters = code.on_host("clusters", fewest_workers(tiles, slots))
        else:
            self.stride = self.clusters = ex.simplify(tirx.min(tiles, slots))

    def emit(self) -> None:
        config, ctas = self.config, self.clusters * self.config.cluster
        with launch.kernel(
            self.gpu, ctas, config.threads, shared_bytes(self.problem, config), 1, config.cluster
        ) as cta:
            self._set_up(cta)
            with self.roles.producer():
                with code.when(self.roles.warp == 0), launch.one_lane():
                    self._produce()
                if self.scales:
                    self._stage_scales(self.scales)
                if config.split > 1:
                    launch.sync_warp()
                    cta.sync_cluster()
            with self.roles.consumer():
                slots = self.roles.consumer_warp * (_STORE_SLOTS * epilogue_store.SLOT_BYTES)
                base = self.store_slots + slots
                epilogue = Epilogue(
                    self.gemm, self.tiling, cta, base, _STORE_SLOTS, self.roles.consumer_warp
                )
                with epilogue.maps.prefetched(self.roles.consumer_warp < 1):
                    self._consume(epilogue)
            if config.split > 1:  # a peer may still read this CTA's partial sums
                cta.sync_cluster()

    def _set_up(self, cta: launch.Cta) -> None:
        config, warps = self.config, self.config.warpgroups * 4
        self.cta, self.roles = cta, WarpRoles(cta, self.producer_registers)
        self.stages = cta.shared(config.stages * self.stage_bytes, shared.ALIGNMENT)
        self.store_slots = cta.shared(
            warps * _STORE_SLOTS * epilogue_store.SLOT_BYTES, shared.ALIGNMENT
        )
        size = zeros.shared_bytes(self.problem, config)
        self.for_zeros = cta.shared(size, shared.ALIGNMENT) if size else None
        self.scales = None
        if size := config.stages * scales.stage_bytes(self.problem, config):
            self.scales = scales.Staged(self.gemm, self.problem, config, cta.shared(size))
        self.left, self.right = self.problem.tiles(config, self.stages)
        left_layout, *right_layouts = self.gemm.layouts
        # A group's tiles start at any row, and the rows of [k, n] weights are terms of the sum.
        clips_left = not self.tiling.rows_are_whole and self.gemm.counts is None
        clips_right = not self.tiling.columns_are_whole and not self.gemm.right_transposed
        self.left_load = MulticastLoad(
            cta, left_layout, self.left, config.cluster_columns, clips_left
        )
        self.right_load = _RightLoad(
            self.gemm,
            [
                MulticastLoad(cta, layout, tile, config.cluster_rows, clips_right)
                for layout, tile in zip(
                    right_layouts, itertools.cycle(self.problem.by_sum(self.right))
                )
            ],
        )
        with code.when(self.roles.warp == 1), launch.one_lane():
            for load in (self.left_load, *self.right_load.loads):
                load.prefetch_descriptors()
        producers = 2 if self.scales else 1
        self.pipeline = pipeline.Pipeline(
            cta, config.stages, warps, config.cluster // config.split, producers
        )
        self.first = cta.index // config.cluster
        pipeline.publish_barriers(cta)
        if config.prefetch:
            with code.when(self.roles.warp == 2), launch.one_lane():
                self._prefetch_weights()
        launch.expose(self.gpu, plainly_read(self.gemm), cta.index | cta.thread)
        if isinstance(self.tiling, GroupedTiling):  # its tiles follow from a tensor
            cta.await_previous_kernel([])
        if config.trim and isinstance(self.tiling, GroupedTiling):
            self.stride = self.tiling.fewest_workers(self.clusters, cta.lane)
            self.first = code.select(
                self.first < self.stride, self.first, ex.i32(self.tiling.most_tiles)
            )

    def _own(self, tile: Tile) -> Tile:
        """This CTA's part of its cluster's tile."""
        config, (beside, above) = self.config, self._place_in_cluster
        return dataclasses.replace(
            tile,
            row=tile.row + above * config.rows,
            column=tile.column + beside * (config.columns // self.problem.fusion.sums),
        )

    def _steps(self, tile: Tile) -> tuple[Expr, Expr]:
        """The first step of this CTA's part of the sum, and their count."""
        count, split = ceil_div(self.gemm.product.k, self.config.depth), self.config.split
        part = self.cta.rank % split
        first, end = (count * at // split for at in (part, part + 1))
        return first, code.select(tile.has_terms, end - first, 0)

    def _depths(self, step: Expr) -> list[Expr]:
        """Where the left and the right operand's tiles start, in 16-bit items."""
        return [step * (self.config.depth * bits // 16) for bits in self.problem.bits]

    def _prefetch_weights(self) -> None:
        beside, above = self._place_in_cluster
        with self.tiling.each(self.first, None) as whole:
            tile, (first, count) = self._own(whole), self._steps(whole)
            with code.loop(tirx.min(count, self.config.prefetch), "step", unroll=False) as step:
                (left, right), batch = (
                    self._depths(first + step),
                    self.gemm.product.batch.at(tile.b),
                )
                if self.gemm.weights_left:
                    self.left_load.prefetch(tile.row, left, batch, beside)
                else:
                    for load, corner in self.right_load.at(tile.column, right):
                        load.prefetch(*corner, batch, above)

    @property
    def _place_in_cluster(self) -> tuple[Expr, Expr]:
        """How many CTAs lie beside this one, and how many above it."""
        rank, config = self.cta.rank, self.config
        return rank // config.cluster_rows % config.cluster_columns, rank % config.cluster_rows

    def _produce(self) -> None:
        config, at, (beside, above) = self.config, self.pipeline.start(), self._place_in_cluster
        same_columns = ((1 << config.cluster_rows) - 1) << beside * config.cluster_rows
        same_rows = (
            sum(1 << config.cluster_rows * c for c in range(config.cluster_columns)) << above
        )
        with self.tiling.each(self.first, self.stride) as whole:
            tile, (first, count) = self._own(whole), self._steps(whole)
            size = code.kept(
                ex.i32(self.left_load.size(tile.row) + self.right_load.size(tile.column))
            )
            # This always holds, but makes ptxas work out the tile's place before the wait.
            with code.when(tirx.min(tile.row, tile.column) >= 0):
                self.cta.await_previous_kernel([])
            with code.loop(count, "step", unroll=False) as step:
                left, right = self._depths(first + step)
                full = self.pipeline.producer_acquire(at, size)
                offset, batch = at.slot * self.stage_bytes, self.gemm.product.batch.at(tile.b)
                self.left_load.start(offset, tile.row, left, batch, full, beside, same_rows)
                for load, corner in self.right_load.at(tile.column, right):
                    load.start(offset, *corner, batch, full, above, same_columns)
                at.advance()
        self.pipeline.producer_tail(at)

    def _stage_scales(self, staged: scales.Staged) -> None:
        warp, at, turn = self.roles.warp, self.pipeline.start(), code.variable("turn", 1)
        loading = tirx.all(warp > 0, warp <= staged.warps)
        with code.when(loading), self.tiling.each(self.first, self.stride) as whole:
            tile, (first, count) = self._own(whole), self._steps(whole)
            self.cta.await_previous_kernel([])
            with code.loop(count // staged.steps, "turn", unroll=False) as index:
                with code.when(staged.warps == 1 or turn == warp):
                    staged.fill(self.pipeline, at, tile, first + index * staged.steps)
                with code.when(staged.warps > 1 and turn != warp):
                    for _ in range(staged.steps):
                        at.advance()
                code.assign(turn, code.select(turn == staged.warps, 1, turn + 1))

    def _consume(self, epilogue: Epilogue) -> None:
        config, cta, warp = self.config, self.cta, self.roles.consumer_warp
        cta.await_previous_kernel([])
        sums = wgmma.accumulator(config.rows // config.warpgroups, config.columns, warp, cta.lane)
        stages = self.pipeline, self.pipeline.start(), self.left, self.right, self.stage_bytes
        stream = mainloop.Stream(self.gemm, config, *stages, self.scales, warp // 4)
        zero_term = None
        if self.for_zeros is not None:
            zero_term = zeros.Zeros(self.problem, config, self.for_zeros, warp, cta.lane)
        width = config.columns // self.problem.fusion.sums
        totals = [
            dataclasses.replace(sums.column_range(first, width), first_column=0)
            for first in range(0, config.columns, width)
        ]
        steps = ceil_div(self.gemm.product.k, config.depth)
        deferred = Deferred(epilogue, totals, steps) if config.defer and epilogue.wide else None
        with self.tiling.each(self.first, self.stride) as whole:
            tile, (_, count) = self._own(whole), self._steps(whole)
            epilogue.prefetch(totals[0], tile)
            if self.gemm.dtype == FP8:
                Promotion(stream, sums, zero_term).run(tile, count)
            else:
                mainloop.multiply(stream, sums, count, deferred)
            if deferred:
                deferred.leave_at(ex.simplify(count), onward=True)
                deferred.hold(tile)
            else:
                epilogue.store(
                    [self._summed_over_cluster(sums)] if config.split > 1 else totals, tile
                )
        if deferred:
            deferred.leave_at(0, onward=True)
        epilogue.writer.drain()

    def _summed_over_cluster(self, sums: Fragment) -> Fragment:
        cta, threads = self.cta, self.config.warpgroups * wgmma.WARPGROUP
        launch.sync_threads(_CONSUMER_BARRIER, threads)
        thread = cta.thread - wgmma.WARPGROUP
        return reduce_splits(
            sums, self.config.split, cta.rank, thread, threads, self.stages, cta.sync_cluster, True
        )
