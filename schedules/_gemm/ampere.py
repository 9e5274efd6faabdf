"""GEMM on Ampere: every warp copies tiles in, some steps ahead, and multiplies its own part.

An operand that is not a plain aligned tensor is computed element by element instead of copied,
so this form also takes, on any GPU, the products that TMA cannot address.
"""

from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._gemm.epilogue import Epilogue, plainly_read
from tirsched.schedules._gemm.problem import Gemm, Mma, Problem
from tirsched.schedules._gemm.scales import Lookahead
from tirsched.schedules._gemm.weights import Int4Weights
from tirsched.schedules._hardware import WARP, Gpu, ceil_div
from tirsched.schedules._product.description import buffers_of
from tirsched.schedules._product.operands import dense_along
from tirsched.schedules._tiles import code, copy, launch, mma, outlet, shared
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.nibbles import PER_ITEM
from tirsched.schedules._tiles.order import Tile
from tirsched.schedules._tiles.split_sum import sum_parts


def shared_bytes(problem: Problem, config: Mma) -> int:
    """The partial sums, and then the outlets, reuse the stages."""
    partial_sums = config.split * config.rows * config.columns * 4 if config.split > 1 else 0
    outlets = config.threads // WARP * 2 * outlet.SLOT_BYTES
    return max(config.stages * problem.stage_bytes(config), partial_sums, outlets)


class Kernel:
    def __init__(
        self, gemm: Gemm, problem: Problem, config: Mma, gpu: Gpu, ctas_per_sm: int
    ) -> None:
        self.problem = problem
        self.gemm, self.config, self.gpu, self.ctas_per_sm = gemm, config, gpu, ctas_per_sm
        self.tiling = gemm.tiling(config.rows, config.columns, config.band)

    def emit(self) -> None:
        config, product, size = (
            self.config,
            self.gemm.product,
            shared_bytes(self.problem, self.config),
        )
        with launch.kernel(
            self.gpu, self.tiling.most_tiles, config.threads, size, self.ctas_per_sm
        ) as cta:
            self.cta, self.stages = cta, cta.shared(size, shared.ALIGNMENT)
            read = [*plainly_read(self.gemm), *buffers_of([product.x, product.w])]
            cta.await_previous_kernel(read)
            warps = config.warp_rows * config.warp_columns
            rows, columns = config.rows // config.warp_rows, config.columns // config.warp_columns
            row, column = (
                cta.warp % config.warp_rows * rows,
                cta.warp % warps // config.warp_rows * columns,
            )
            part = cta.warp // warps if config.split > 1 else ex.i32(0)
            sums = Fragment.empty(rows // BAND, columns, cta.lane, row, column)
            epilogue = Epilogue(
                self.gemm, self.tiling, cta, self.stages + cta.warp * (2 * outlet.SLOT_BYTES), 2
            )
            with self.tiling.each(cta.index, None) as tile:
                epilogue.prefetch(sums, tile)
                self._multiply(sums, tile, part)
                cta.sync()
                if config.split > 1:
                    threads = warps * WARP
                    sums = sum_parts(
                        sums,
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
                epilogue.outlet.drain()

    def _multiply(self, sums: Fragment, tile: Tile, part: Expr) -> None:
        config, cta, transposed = self.config, self.cta, self.gemm.transposed
        x, w = self.problem.tiles(config, self.stages)
        pieces = [copy.Pieces(operand, cta.thread, cta.threads) for operand in (x, w)]
        depth = config.depth // config.split
        weights = self.gemm.int4 and Int4Weights(self.gemm, x, sums, part * depth)
        scales = weights and Lookahead(self.gemm, sums, tile, part * depth, config.depth, depth)
        readers: list[Int4Weights | mma.SliceReader] = [
            weights
            or mma.SliceReader(
                x, "a", cta.lane, sums.first_row, len(sums.bands) * BAND, part * depth
            ),
            mma.SliceReader(
                w,
                "b_transposed" if transposed else "b",
                cta.lane,
                sums.first_column,
                sums.columns,
                part * depth,
            ),
        ]
        steps = code.select(tile.has_terms, ceil_div(self.gemm.product.k, config.depth), 0)
        size, slices = self.problem.stage_bytes(config), depth // 16

        def fetch(step: Value, offset: Value) -> None:
            with code.when(step < steps):
                for operand, window in zip(
                    pieces, self._windows(tile, step * config.depth), strict=True
                ):
                    operand.load(window, offset)
            copy.commit()

        def read(index: int) -> None:
            if weights and scales and index == 0:
                weights.scales = scales.next()
            for reader, registers in zip(readers, buffered[index % 2], strict=True):
                reader.read(index, reading, registers)

        with code.loop(config.stages - 1, "first_steps") as step:
            fetch(step, step * size)
        sums.fill(0.0)
        buffered = [[reader.empty() for reader in readers] for _ in range(2)]
        reading, writing = (
            code.variable("reading", 0),
            code.variable("writing", (config.stages - 1) * size),
        )
        copy.wait(config.stages - 2)
        cta.sync()
        read(0)
        with code.loop(steps, "step", unroll=False) as step:
            for index in range(slices):
                # Each slice is read while the one before it is multiplied, across steps too.
                if index == slices - 1:
                    copy.wait(config.stages - 2)
                    cta.sync()
                    code.assign(writing, reading)
                    code.assign(
                        reading,
                        code.select(reading == (config.stages - 1) * size, 0, reading + size),
                    )
                read((index + 1) % slices)
                if index == 0:
                    fetch(step + (config.stages - 1), writing)
                mma.multiply(self.gemm.dtype, sums, *buffered[index % 2])

    def _windows(self, tile: Tile, depth: Value) -> tuple[copy.Window, copy.Window]:
        product, config = self.gemm.product, self.config
        rows = None if self.tiling.rows_are_whole else tile.row_end - tile.row
        whole_columns = self.tiling.columns_are_whole
        columns = None if whole_columns else ex.i32(product.columns.size) - tile.column
        depths = None if product.k % config.depth == 0 else product.k - depth

        def x(i: Value, k: Value) -> Expr:
            return product.at(product.x, tile.b, i=tile.row + i, k=ex.i64(depth) + k)

        def w(j: Value, k: Value) -> Expr:
            return product.at(product.w, tile.b, j=tile.column + j, k=ex.i64(depth) + k)

        left = copy.Window(x, rows, depths, dense_along(product.x, product.depth))
        if self.gemm.int4:
            items = depths if depths is None else depths // PER_ITEM
            left = copy.Window(lambda i, item: x(i, item * PER_ITEM), rows, items)
        if self.gemm.transposed:
            return left, copy.Window(
                lambda k, j: w(j, k), depths, columns, dense_along(product.w, product.columns)
            )
        return left, copy.Window(w, columns, depths, dense_along(product.w, product.depth))
