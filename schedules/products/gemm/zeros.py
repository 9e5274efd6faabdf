"""int4 weights' zeros, for fp8 activations: each zero times the sum of its group's activations.

Multiplying by ones would give those sums, but double the products. Here the tokens are the rows
of a product only eight columns wide, and each step selects the column that takes its sums. After
eight steps, the zeros times those columns are added to the tile in bfloat16 products.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.products.gemm.problem import Problem, Wgmma
from tirsched.schedules.tiles import halves, launch, memory, wgmma
from tirsched.schedules.tiles.formats.nibbles import E4M3_ONES
from tirsched.schedules.tiles.fragment import BAND, BLOCK, Fragment
from tirsched.schedules.tiles.shared import ITEM, SharedTile, tile_bytes
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._products.quantize import FP8, FP8_BLOCK

PERIOD = BLOCK  # steps, one for each column
_SELECTOR_BYTES = PERIOD * BLOCK * FP8_BLOCK
_BARRIER = 2


def token_bands(problem: Problem, config: Wgmma) -> int:
    """That each warpgroup sums; 0 if they would pass the tile, which then multiplies by ones."""
    if not problem.weights.packed or problem.dtype != FP8 or config.columns < wgmma.ROWS:
        return 0
    bands = ceil_div(config.columns, wgmma.ROWS * config.warpgroups)
    return bands if bands * wgmma.ROWS <= config.columns else 0


def shared_bytes(problem: Problem, config: Wgmma) -> int:
    tables = 2 * tile_bytes(config.columns, 2 * PERIOD)
    return _SELECTOR_BYTES + tables if token_bands(problem, config) else 0


def _in_two_parts(low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """Two float32 values as a pair in bfloat16, and the pair of what that rounding lost."""
    rounded = halves.pack("bfloat16", low, high)
    kept = [ex.cast("float32", halves.unpack("bfloat16", rounded, odd)) for odd in (0, 1)]
    return rounded, halves.pack("bfloat16", low - kept[0], high - kept[1])


class Zeros:
    def __init__(self, problem: Problem, config: Wgmma, base: Expr, warp: Expr, lane: Expr) -> None:
        bands = token_bands(problem, config)
        self._threads, self._tokens = config.warpgroups * wgmma.WARPGROUP, bands * wgmma.ROWS
        # Where their rows overlap, two warpgroups write the same sums.
        self._first = tirx.min(warp // 4 * self._tokens, config.columns - self._tokens)
        self._sums = Fragment.empty(
            bands, PERIOD, lane, self._first + warp % 4 * BAND, band_stride=wgmma.ROWS
        )
        self._selectors = SharedTile.at(base, PERIOD * BLOCK, FP8_BLOCK // ITEM)
        self._table = SharedTile.at(base + _SELECTOR_BYTES, config.columns, 2 * PERIOD)
        self._turn = code.variable("table", 0)
        self._write_selectors(warp * WARP + lane)

    def _write_selectors(self, thread: Expr) -> None:
        """The i-th eight rows are ones in their row i, and otherwise zeros."""
        byte = code.variable("byte", thread * 16)
        with code.repeat_while(byte < _SELECTOR_BYTES):
            word = code.select(byte // FP8_BLOCK % (BLOCK + 1) == 0, E4M3_ONES, 0)
            memory.store_shared(self._selectors.base + byte, [ex.u32(word)] * 4)
            code.assign(byte, byte + self._threads * 16)
        self._publish()

    def _publish(self) -> None:
        code.ptx("fence.proxy.async.shared::cta")
        launch.sync_threads(_BARRIER, self._threads)

    def start_sums(self, tokens: SharedTile, step: Expr) -> None:
        own, column = tokens.row_range(self._first, self._tokens), step % PERIOD
        selector = self._selectors.row_range(column * BLOCK, BLOCK)
        wgmma.multiply(FP8, self._sums, own, selector, accumulate=column > 0)

    def begin_tile(self, sums: Fragment) -> None:
        self._zeros = [code.registers("zeros", 2, "float32", 0.0) for _ in sums.lines]

    def keep(self, zeros: list[Expr], step: Expr) -> None:
        """Each line's zero of this step, in the lanes that have the step's column."""
        for kept, zero in zip(self._zeros, zeros, strict=True):
            for odd, register in enumerate(kept):
                own = step % PERIOD == self._sums.lane_column + odd
                code.assign(register, code.select(own, zero, register))

    def add_if_due(self, sums: Fragment, step: Expr, count: Expr) -> None:
        """No product may be running."""
        with code.when(tirx.any(step % PERIOD == PERIOD - 1, step == count - 1)):
            self._add(sums)

    def _add(self, sums: Fragment) -> None:
        # Two tables in turn, since another warpgroup may still be reading the last one.
        table = self._table.moved(self._turn * self._table.size)
        code.assign(self._turn, 1 - self._turn)
        self._sums.pin()
        for line in self._sums.lines:
            cursor = table.cursor(line.row, self._sums.lane_column)
            for part, pair in enumerate(_in_two_parts(*line.values)):
                memory.store_shared(cursor.address(0, part * PERIOD), [pair])
        self._publish()
        for pairs in zip(*(_in_two_parts(*values) for values in self._zeros), strict=True):
            left = [[[*pairs[at : at + 2]] * 2] for at in range(0, len(pairs), 2)]
            wgmma.multiply("bfloat16", sums, left, table)
        wgmma.wait(0, sums)
