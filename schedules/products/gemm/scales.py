"""The scales of a tile's steps, on their way from global memory to the threads that multiply.

A row has a few 32-bit words for each step, in the form that the multiplying threads use.
"""

import itertools

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.runs import run_along
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.problem import Problem, Wgmma
from tirsched.schedules.tiles import halves, launch, memory, wgmma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.pipeline import Pipeline, PipelineState
from tirsched.schedules.tiles.roles import PRODUCER_REGISTERS
from tirsched.schedules.tiles.scheduler import Tile
from tirsched.tir_kernels._integers import round_up
from tirsched.tir_kernels._products.quantize import FP8_BLOCK

_LOADING_WARPS = 3
_MOST_BATCHED_ROWS = 128  # of which a loading warp has registers for several steps
_COLUMN_BLOCKS = 4  # that a tile can reach into, rounded up to one load
_PREFETCHED_STEPS = 4
_WIDEST = 4  # words of one access

Lines = list[list[Expr]]  # the words of each line of a fragment


def stage_bytes(problem: Problem, config: Wgmma) -> int:
    words = config.rows * problem.weights.scale_words(config.depth)
    return 4 * (words + _COLUMN_BLOCKS * problem.has_column_scales)


def staging_registers(problem: Problem, config: Wgmma) -> int:
    """Of a thread that stages them."""
    loaded = config.rows // WARP * problem.weights.scale_words(config.depth)
    loaded *= 4 if problem.has_column_scales and config.rows <= _MOST_BATCHED_ROWS else 1
    return max(round_up(24 + 2 * loaded, 8), PRODUCER_REGISTERS)


def _loads(gemm: Gemm, b: Expr, row: Expr, first: Expr, depth: int) -> list[Expr]:
    """The left operand's scales for one row and one step."""
    left, output = gemm.left, gemm.output
    starts = left.format.group_starts(first, depth, output.k)
    return [output.at(scale, b, i=row, k=k) for k in starts for scale in left.scales]


def _real_row(gemm: Gemm, tile: Tile, row: Expr) -> Expr:
    return code.kept(tirx.min(tile.row + row, ex.i32(gemm.output.rows.size) - 1))


class Lookahead:
    """Ampere: a thread loads each step's scales during the step before."""

    def __init__(
        self, gemm: Gemm, sums: Fragment, tile: Tile, first: Value, stride: int, depth: int
    ) -> None:
        """It takes `depth` of each step of `stride`, from `first` on."""
        self._gemm, self._b, self._stride, self._depth = gemm, tile.b, stride, depth
        self._rows = [_real_row(gemm, tile, line.row) for line in sums.lines]
        self._first = code.variable("scale_depth", ex.i32(first))
        self._coming = [[code.variable("coming", load) for load in row] for row in self._at(0)]
        self._lines = [code.registers("scale", len(row)) for row in self._coming]

    def _at(self, steps: int) -> Lines:
        first = code.kept(tirx.min(self._first + steps * self._stride, self._gemm.output.k - 1))
        return [_loads(self._gemm, self._b, row, first, self._depth) for row in self._rows]

    def next(self) -> Lines:
        """Always the same registers."""
        code.assign(self._first, self._first + self._stride)
        for line, coming, loads in zip(self._lines, self._coming, self._at(0), strict=True):
            words = self._gemm.left.format.scale_registers(coming, self._gemm.dtype)
            for register, value in zip(line + coming, words + loads, strict=True):
                code.assign(register, value)
        for load in itertools.chain(*self._at(_PREFETCHED_STEPS)):
            code.ptx("prefetch.global.L2", tirx.address_of(load))
        return self._lines


class Staged:
    """Hopper: the producer's idle warps put them beside each stage, taking the steps in turn.

    The two rows that a lane holds of a band lie together, so that it reads them at once.
    """

    def __init__(self, gemm: Gemm, problem: Problem, config: Wgmma, base: Expr) -> None:
        self._gemm, self._config, self._base = gemm, config, base
        self._size, self._words = (
            stage_bytes(problem, config),
            problem.weights.scale_words(config.depth),
        )
        # Block scales lie along the sum, so one load fetches a row's for several steps. Each
        # row is an access of its own to L1, which takes time from wgmma's reads of shared memory.
        run = self._run = run_along(gemm.left.scales[0], gemm.output.depth)
        in_line = run and run.repeat == FP8_BLOCK and run.alignment >= 4 * config.turn(problem.k)
        batched = problem.has_column_scales and in_line and config.rows <= _MOST_BATCHED_ROWS
        self.steps = config.turn(problem.k) if batched else 1
        # With more, a warp could mistake the phase before last for the one that it awaits.
        self.warps = min(_LOADING_WARPS, (config.stages - 1) // self.steps + 1)

    def _pair(self, slot: Expr, pair: Expr) -> Expr:
        return self._base + slot * self._size + pair * (8 * self._words)

    def _columns(self, slot: Expr) -> Expr:
        return self._pair(slot, self._config.rows // 2)

    def _load(self, loads: list[Expr]) -> list[list[Expr]]:
        """A row's values for each step of a turn, by one wide access where they lie together."""
        left, run, size = self._gemm.left, self._run, 2 * len(loads)
        if self.steps > 1:
            values = code.registers("scales", self.steps, "float32")
            memory.load_global(values, loads[0])
            return [[value] for value in values]
        in_line = run and run.repeat == left.format.group and len(left.scales) == 1
        whole = self._gemm.output.k % self._config.depth == 0
        if not (run and in_line and whole and run.item_bytes == 2 and 4 <= size <= run.alignment):
            return [[code.variable("scale", load) for load in loads]]
        words, dtype = code.registers("scales", size // 4), ex.dtype_of(run.load)
        memory.load_global(words, loads[0])
        return [[halves.unpack(dtype, word, odd) for word in words for odd in (0, 1)]]

    def fill(self, pipeline: Pipeline, at: PipelineState, tile: Tile, step: Expr) -> None:
        """One warp's turn. Its loads are under way while it waits for the first slot."""
        gemm, depth, lane = self._gemm, self._config.depth, pipeline.cta.lane
        first, loaded = code.kept(step * depth), []
        for band, down in itertools.product(range(0, self._config.rows, wgmma.ROWS), (0, 8)):
            row = _real_row(gemm, tile, band + down + lane // 8 * BAND + lane % 8)
            loaded.append(self._load(_loads(gemm, tile.b, row, first, depth)))
        if gemm.right.scales:
            block, last = lane % _COLUMN_BLOCKS, ex.i32(gemm.output.columns.size) - 1
            column = code.kept(tirx.min(tile.column + FP8_BLOCK * block, last))
            own = first + lane // _COLUMN_BLOCKS % self.steps * depth
            scale = code.kept(gemm.output.at(gemm.right.scales[0], tile.b, j=column, k=own))
        for index, rows in enumerate(zip(*loaded, strict=True)):
            pipeline.wait_empty(at)
            for band, (upper, lower) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
                words = gemm.left.format.scale_registers(upper + lower, gemm.dtype)
                place = self._pair(at.slot, band * WARP + lane)
                for word in range(0, len(words), _WIDEST):
                    memory.store_shared(place + 4 * word, words[word : word + _WIDEST])
            if gemm.right.scales:
                with code.when(lane // _COLUMN_BLOCKS == index):
                    memory.store_shared(self._columns(at.slot) + 4 * block, [scale])
            launch.sync_warp()
            pipeline.producer_commit(at)
            at.advance()

    def lines(self, slot: Expr, sums: Fragment) -> Lines:
        lines, count = [], 2 * self._words
        for band in range(len(sums.bands)):
            place = self._pair(slot, sums.band_row(band) // 2 + sums.lane // 4)
            words = [
                word
                for first in range(0, count, _WIDEST)
                for word in memory.load_shared(place + 4 * first, min(count, _WIDEST))
            ]
            lines += [words[: self._words], words[self._words :]]
        return lines

    def column_blocks(self, slot: Expr, count: int) -> list[Expr]:
        wide = count if count < 3 else _COLUMN_BLOCKS
        return memory.load_shared(self._columns(slot), wide, "float32")[:count]
