"""The contraction's schedule: an implicit matrix product, tiled, pipelined and tensorized."""

import math
from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.tirx import Expr

from tirsched.schedules.analysis.contraction.match import OUTPUT_RUN, Contraction, Group, Operand
from tirsched.schedules.contraction.tiling import STAGING_PAD, Tiling, operands_of
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.sampling import Sampler
from tirsched.schedules.tiles.intrinsics.copy import async_copy
from tirsched.schedules.tiles.intrinsics.product import PIECE_BYTES, SHARED
from tirsched.tir_kernels._integers import ceil_div

_WIDEST_BAND = 16  # column tiles that run side by side, so that their operands stay in L2
_UNROLLED_LOADS = 128  # a loop over loads that wait in registers must be unrolled
_PACKED_ROWS, _PLAIN_THREADS = 16, 128


class Scheduler:
    def __init__(
        self, sch: s_tir.Schedule, contraction: Contraction, tiling: Tiling, sample: Sampler
    ) -> None:
        self.sch, self.contraction, self.tiling, self.sample = sch, contraction, tiling, sample
        self.tile, self.operands = tiling.tile, [one for one, _ in operands_of(contraction, tiling)]
        # The sum's block lists its reads as they are written.
        self.reads = [1, 0] if contraction.b_first else [0, 1]

    def run(self) -> None:
        sch, tile = self.sch, self.tile
        self._as_matrix_product()
        cta, team, step, inner = self._tile()
        copies = [self._to_shared(step, side) for side in (0, 1)]
        store = self._epilogue(cta, team)
        fill = sch.decompose_reduction(self.sum, step)
        for loop, intrinsic in (
            (sch.get_loops(fill)[-2], tile.fill),
            (inner, tile.product),
            (sch.get_loops(store)[-2], tile.store()),
        ):
            sch.tensorize(loop, intrinsic)
        self._pipeline(step, copies)
        sch.annotate(cta, "pragma_auto_unroll_max_step", _UNROLLED_LOADS)

    def _as_matrix_product(self) -> None:
        """Gives the sum four axes and dense operands of whole tiles, which are never stored."""
        sch, contraction, tiling = self.sch, self.contraction, self.tiling
        stages = sch.get_child_blocks(sch.get_sblock("root"))
        self.sum = stages[contraction.sum_stage]
        batch, rows, columns, depth = (
            contraction.batch,
            contraction.rows,
            contraction.columns,
            contraction.depth,
        )
        for at in self.reads:
            sch.reindex(self.sum, ("read", at))
        sch.reindex(self.sum, ("write", 0))
        for at, stage in enumerate(stages):
            if at not in (contraction.sum_stage, contraction.output_stage):
                sch.compute_inline(stage)
        if contraction.output_stage != contraction.sum_stage:
            self._place_output(stages[contraction.output_stage])
        block = sch.get(self.sum)
        for at, operand, own in zip(self.reads, self.operands, (rows, columns), strict=True):
            groups = (batch, depth, own) if operand.transposed else (batch, own, depth)
            fuse = _fusion(block, [one.min for one in block.reads[at].region], groups)
            sch.transform_layout(self.sum, ("read", at), fuse)
        fuse = _fusion(block, [one.min for one in block.writes[0].region], (batch, rows, columns))
        sch.transform_layout(self.sum, ("write", 0), fuse)
        axes = [axis.var for axis in block.iter_vars]
        sch.transform_block_layout(self.sum, _fusion(block, axes, (batch, rows, columns, depth)))
        sch.pad_einsum(self.sum, [1, tiling.rows, tiling.columns, self.tile.depth])

    def _place_output(self, output: SBlockRV) -> None:
        """It joins the sum's store, or has its own kernel if it slices, repeats or pads the sum.

        It must join before the tiles are padded. Each inlining replaces a block's bounds with
        the consumer's, and only those of the sum's own axes keep the padding out.
        """
        sch = self.sch
        if _inlines_whole(sch.mod):
            sch.reverse_compute_inline(output)
            return
        cta, thread = sch.split(sch.fuse(*sch.get_loops(output)), [None, _PLAIN_THREADS])
        sch.bind(cta, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")

    def _is_unscheduled(self, block: SBlockRV) -> bool:
        return self.sch.get(self.sch.get_loops(block)[0]).thread_binding is None

    def _tile(self) -> tuple[LoopRV, LoopRV, LoopRV, LoopRV]:
        """Returns the loops over CTAs, the last over teams, over steps, and the tile's first."""
        sch, tiling, tile = self.sch, self.tiling, self.tile
        self.down, self.across = (
            self.sample.divisor(most) for most in (tiling.down, tiling.across)
        )
        b, i, j, k = sch.get_loops(self.sum)
        row_tile, down, i = sch.split(i, [None, self.down, tile.rows])
        column_tile, across, j = sch.split(j, [None, self.across, tile.columns])
        step, k = sch.split(k, [None, tile.depth])
        tiles = ex.static(ceil_div(self.contraction.columns.size, tiling.columns)) or 1
        widest = max(n for n in range(1, _WIDEST_BAND + 1) if tiles % n == 0)
        band, column_tile = sch.split(column_tile, [None, self.sample.divisor(widest)])
        sch.reorder(b, band, row_tile, column_tile, down, across, step, i, j, k)
        cta = sch.fuse(b, band, row_tile, column_tile)
        for loop, axis in ((cta, "blockIdx.x"), (down, "threadIdx.z"), (across, "threadIdx.y")):
            sch.bind(loop, axis)
        return cta, across, step, i

    def _to_shared(self, step: LoopRV, side: int) -> Operand:
        sch, operand, tile = self.sch, self.operands[side], self.tile
        if operand.packed:
            self._pack(side)
        copy = sch.cache_read(self.sum, self.reads[side], SHARED)
        each = PIECE_BYTES // ex.item_bytes(tile.dtype)

        def in_pieces(batch: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
            return batch, row, column // each, column % each

        sch.compute_at(copy, step)
        while not operand.packed and (producers := sch.get_producers(copy)):
            if (
                operand.read == "vector"
                and operand.lanes == each
                and not sch.get_producers(producers[0])
            ):
                # TVM then sees that padding starts between pieces, and keeps the loads whole.
                sch.transform_layout(copy, ("read", 0), in_pieces, assume_injective_transform=True)
            sch.compute_inline(producers[0])
        row, column = sch.get_loops(copy)[-2:]
        piece, place = sch.split(column, [None, each])
        sch.transform_layout(
            copy,
            ("write", 0),
            (tile.a_layout, tile.b_layout)[side],
            assume_injective_transform=True,
        )
        if operand.read == "copy":
            sch.tensorize(place, async_copy(tile.dtype))
        else:  # a step's loads wait in registers, while the step before is multiplied
            sch.annotate(copy, "tirx.manifest_shared_memory_local_stage", 1)
        if operand.read == "vector":
            sch.vectorize(sch.split(place, [None, operand.lanes])[1])
        loops = (
            (piece, row) if operand.read == "gather" and not operand.along_depth else (row, piece)
        )
        sch.reorder(*loops)
        self._over_threads(loops)
        return operand

    def _pack(self, side: int) -> None:
        """A thread takes a few rows of one column, and works that column's place out once."""
        sch = self.sch
        pack = sch.cache_read(self.sum, self.reads[side], "global")
        while producers := sch.get_producers(pack):
            sch.compute_inline(producers[0])
        batch, row, column = sch.get_loops(pack)
        row_tile, row = sch.split(row, [None, _PACKED_ROWS])
        column_tile, column = sch.split(column, [None, _PLAIN_THREADS])
        sch.reorder(row_tile, column_tile, column, row)
        sch.bind(sch.fuse(batch, row_tile, column_tile), "blockIdx.x")
        sch.bind(column, "threadIdx.x")
        sch.unroll(row)

    def _epilogue(self, cta: LoopRV, team: LoopRV) -> SBlockRV:
        """The sums pass through shared memory, where plain loops can read them."""
        sch = self.sch
        out = sch.cache_write(self.sum, 0, SHARED)
        store = sch.cache_write(self.sum, 0, self.tile.accumulator_scope)
        sch.reverse_compute_at(store, team)
        sch.reverse_compute_at(out, cta)
        sch.storage_align(store, 0, -2, 32, STAGING_PAD)
        row, column = sch.get_loops(out)[-2:]
        if self.contraction.output_in_runs:
            column, run = sch.split(column, [None, OUTPUT_RUN])
            sch.vectorize(run)
        self._over_threads([row, column])
        while (consumers := sch.get_consumers(out)) and self._is_unscheduled(consumers[0]):
            sch.reverse_compute_inline(consumers[0])
        return store

    def _over_threads(self, loops: Sequence[LoopRV]) -> None:
        sch = self.sch
        _, *threads = sch.split(sch.fuse(*loops), [None, self.down, self.across, self.tile.threads])
        for loop, axis in zip(threads, "zyx", strict=True):
            sch.bind(loop, f"threadIdx.{axis}")

    def _pipeline(self, step: LoopRV, operands: list[Operand]) -> None:
        """A turn starts its loads, multiplies an earlier step, and stores what registers hold."""
        steps = ex.static(ceil_div(self.contraction.depth.size, self.tile.depth)) or math.inf
        copied = [operand.read == "copy" for operand in operands]
        most = int(min(self.tiling.stages if any(copied) else 2, steps)) - 1
        if not most:
            return
        statements: list[tuple[int, int]] = []
        for is_copied in copied:  # each has its stage, and its place in a turn
            statements += [(0, 0)] if is_copied else [(most - 1, 1), (most - 1, 3)]
        stages, places = zip(*statements, (most, 2), strict=True)
        order = sorted(range(len(places)), key=places.__getitem__)
        self.sch.annotate(step, "software_pipeline_stage", list(stages))
        self.sch.annotate(
            step, "software_pipeline_order", [order.index(at) for at in range(len(order))]
        )
        if any(copied):
            self.sch.annotate(step, "software_pipeline_async_stages", [0])


def _inlines_whole(mod: tvm.IRModule) -> bool:
    """Whether the last block takes each element of its producer once."""
    trial = s_tir.Schedule(mod, error_render_level="none")
    try:
        trial.reverse_compute_inline(trial.get_child_blocks(trial.get_sblock("root"))[-1])
    except RuntimeError:  # TVM has an internal error for a strided read
        return False
    realizes = ex.find(trial.mod["main"].body, s_tir.SBlockRealize)
    return all(ex.static(realize.predicate) == 1 for realize in realizes)


def _fusion(block: s_tir.SBlock, index: list[Expr], groups: Sequence[Group]) -> tirx.IndexMap:
    """From `index`, whose entries are the block's axes or 0, to one index for each group."""
    fresh = [tirx.Var(f"i{at}", ex.dtype_of(one)) for at, one in enumerate(index)]
    names, fused = dict(zip(index, fresh, strict=True)), []
    for group in groups:
        total = ex.cast(ex.dtype_of(fresh[0]), 0)
        for axis in (block.iter_vars[place] for place in group.places):
            total = total * axis.dom.extent + names[axis.var]
        fused.append(total)
    return tirx.IndexMap(fresh, fused, None)
