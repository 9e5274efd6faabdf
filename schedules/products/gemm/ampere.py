"""GEMM on Ampere: every warp copies tiles in, some steps ahead, and multiplies its own part.

An operand that is not a plain aligned tensor is computed element by element instead of copied,
so this form also takes, on any GPU, the products that TMA cannot address.
"""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import buffers_of
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.runs import dense_along
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.epilogue import Epilogue, plainly_read
from tirsched.schedules.products.gemm.problem import Mma, Problem
from tirsched.schedules.products.gemm.scales import Lookahead
from tirsched.schedules.tiles import cp_async, epilogue_store, launch, mma, shared
from tirsched.schedules.tiles.formats.dequantiser import Dequantiser
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.scheduler import Tile
from tirsched.schedules.tiles.split_k import reduce_splits
from tirsched.tir_kernels._integers import ceil_div


def shared_bytes(problem: Problem, config: Mma) -> int:
    """The partial sums, and then the epilogue's slots, reuse the stages."""
    partial_sums = config.split * config.rows * config.columns * 4 if config.split > 1 else 0
    store_slots = config.threads // WARP * 2 * epilogue_store.SLOT_BYTES
    return max(config.stages * problem.stage_bytes(config), partial_sums, store_slots)


class Kernel:
    def __init__(
        self, gemm: Gemm, problem: Problem, config: Mma, gpu: Gpu, ctas_per_sm: int
    ) -> None:
        self.problem = problem
        self.gemm, self.config, self.gpu, self.ctas_per_sm = gemm, config, gpu, ctas_per_sm
        self.tiling = gemm.tiling(config.rows, config.columns, config.band)

    def emit(self) -> None:
        gemm, config, size = self.gemm, self.config, shared_bytes(self.problem, self.config)
        with launch.kernel(
            self.gpu, self.tiling.most_tiles, config.threads, size, self.ctas_per_sm
        ) as cta:
            self.cta, self.stages = cta, cta.shared(size, shared.ALIGNMENT)
            read = [
                *plainly_read(gemm),
                *buffers_of([gemm.left.values, gemm.right.values, gemm.product.gate]),
            ]
            cta.await_previous_kernel(read)
            warps = config.warp_rows * config.warp_columns
            rows = config.rows // config.warp_rows
            columns = config.columns // config.warp_columns // len(gemm.totals)
            row, column = (
                cta.warp % config.warp_rows * rows,
                cta.warp % warps // config.warp_rows * columns,
            )
            part = cta.warp // warps if config.split > 1 else ex.i32(0)
            sums = [
                Fragment.empty(rows // BAND, columns, cta.lane, row, column) for _ in gemm.totals
            ]
            epilogue = Epilogue(
                self.gemm,
                self.tiling,
                cta,
                self.stages + cta.warp * (2 * epilogue_store.SLOT_BYTES),
                2,
            )
            with self.tiling.each(cta.index, None) as tile:
                epilogue.prefetch(sums[0], tile)
                self._multiply(sums, tile, part)
                cta.sync()
                if config.split > 1:
                    threads = warps * WARP
                    sums[0] = reduce_splits(
                        sums[0],
                        config.split,
                        part,
                        cta.thread % threads,
                        threads,
                        self.stages,
                        cta.sync,
                        False,
                    )
                    cta.sync()
                epilogue.store(sums, tile)
                epilogue.writer.drain()

    def _multiply(self, totals: list[Fragment], tile: Tile, part: Expr) -> None:
        gemm, config, cta, sums = self.gemm, self.config, self.cta, totals[0]
        left, right = self.problem.tiles(config, self.stages)
        rights = self.problem.by_sum(right)
        pieces = [cp_async.Pieces(operand, cta.thread, cta.threads) for operand in (left, *rights)]
        depth, weights, scales = config.depth // config.split, None, None
        if gemm.weights_left:
            weights = Dequantiser(gemm.weights.format, gemm.dtype, left, sums, part * depth)
            scales = Lookahead(gemm, sums, tile, part * depth, config.depth, depth)
        rows, side = len(sums.bands) * BAND, "b_transposed" if gemm.right_transposed else "b"
        readers: list[Dequantiser | mma.SliceReader] = [
            weights or mma.SliceReader(left, "a", cta.lane, sums.first_row, rows, part * depth),
            *(
                mma.SliceReader(one, side, cta.lane, sums.first_column, sums.columns, part * depth)
                for one in rights
            ),
        ]
        steps = code.select(tile.has_terms, ceil_div(self.gemm.product.k, config.depth), 0)
        size, slices = self.problem.stage_bytes(config), depth // 16

        def fetch(step: Value, offset: Value) -> None:
            with code.when(step < steps):
                pieces[0].load(self._left(tile, step * config.depth), offset)
                for number, column in gemm.each_part(tile.column):
                    for into, matrix in zip(pieces[1:], gemm.right_matrices[number], strict=True):
                        into.load(self._right(*matrix, tile.b, column, step * config.depth), offset)
            cp_async.commit()

        def read(index: int) -> None:
            if weights and scales and index == 0:
                weights.scales = scales.next()
            for reader, registers in zip(readers, buffered[index % 2], strict=True):
                reader.read(index, reading, registers)

        with code.loop(config.stages - 1, "first_steps") as step:
            fetch(step, step * size)
        for one in totals:
            one.fill(0.0)
        buffered = [[reader.empty() for reader in readers] for _ in range(2)]
        reading, writing = (
            code.variable("reading", 0),
            code.variable("writing", (config.stages - 1) * size),
        )
        cp_async.wait(config.stages - 2)
        cta.sync()
        read(0)
        with code.loop(steps, "step", unroll=False) as step:
            for index in range(slices):
                # Each slice is read while the one before it is multiplied, across steps too.
                if index == slices - 1:
                    cp_async.wait(config.stages - 2)
                    cta.sync()
                    code.assign(writing, reading)
                    code.assign(
                        reading,
                        code.select(reading == (config.stages - 1) * size, 0, reading + size),
                    )
                read((index + 1) % slices)
                if index == 0:
                    fetch(step + (config.stages - 1), writing)
                a, *others = buffered[index % 2]
                for one, b in zip(totals, others, strict=True):
                    mma.multiply(self.gemm.dtype, one, a, b)

    def _depths_from(self, depth: Value) -> Value | None:
        k = self.gemm.output.k
        return None if k % self.config.depth == 0 else k - depth

    def _left(self, tile: Tile, depth: Value) -> cp_async.GlobalTile:
        gemm, output, depths = self.gemm, self.gemm.output, self._depths_from(depth)
        rows = None if self.tiling.rows_are_whole else tile.row_end - tile.row
        per_item = 16 // gemm.left.format.bits  # a shared tile counts 16-bit items

        def element(i: Value, item: Value) -> Expr:
            k = ex.i64(depth) + item * per_item
            return output.at(gemm.left.values, tile.b, i=tile.row + i, k=k)

        aligned = gemm.weights_left or dense_along(gemm.left.values, output.depth)
        return cp_async.GlobalTile(
            element, rows, None if depths is None else depths // per_item, aligned
        )

    def _right(
        self, value: Expr, own: Axes, b: Expr, column: Expr, depth: Value
    ) -> cp_async.GlobalTile:
        output, transposed = self.gemm.output, self.gemm.right_transposed
        columns = None if self.tiling.columns_are_whole else ex.i32(own.size) - column

        def element(j: Value, k: Value) -> Expr:
            return output.at(value, b, j=column + j, k=ex.i64(depth) + k)

        aligned = dense_along(value, own if transposed else output.depth)
        source = cp_async.GlobalTile(element, columns, self._depths_from(depth), aligned)
        return source.transposed() if transposed else source
