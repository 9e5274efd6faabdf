"""What both forms do with a tile: gather its rows, fetch its scales, and store its sums."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.moe.description import Grouped, Matrix, Weights
from tirsched.schedules.moe.problem import WARPGROUP_ROWS, Tiles
from tirsched.schedules.moe.scheduler import Tile
from tirsched.schedules.tiles import epilogue_store, halves, launch, wgmma
from tirsched.schedules.tiles.cp_async import GlobalTile, Pieces, Row
from tirsched.schedules.tiles.fragment import BLOCK, Fragment
from tirsched.schedules.tiles.shared import ALIGNMENT, SharedTile
from tirsched.schedules.tiles.shuffles import from_lane
from tirsched.tir_kernels._integers import ceil_div


def first_stage(cta: launch.Cta, weights: Weights, config: Tiles) -> tuple[SharedTile, SharedTile]:
    """Its weights and its tokens."""
    base = cta.shared(config.stages * config.stage_bytes(weights.format), ALIGNMENT)
    left = SharedTile.at(base, config.rows, weights.items(config.depth))
    return left, SharedTile.at(base + left.size, config.tokens, config.depth)


class Gather:
    """Copies `count` rows that lie anywhere. `locate` gives their places, once for all steps."""

    def __init__(
        self,
        pieces: Pieces,
        locate: Callable[[Expr], Expr],
        matrix: Matrix,
        columns: Value,
        count: Expr | None = None,
    ) -> None:
        self._pieces, self._matrix, self._columns, self._count = pieces, matrix, columns, count
        firsts = range(0, pieces.tile.rows, pieces.pass_rows)
        self._rows = [code.variable("row", ex.u32(locate(pieces.row + first))) for first in firsts]

    @staticmethod
    def of_tokens(pieces: Pieces, product: Grouped, tile: Tile) -> "Gather":
        def locate(row: Expr) -> Expr:
            return tirx.if_then_else(row < tile.count, product.source(tile.first + row), 0)

        return Gather(pieces, locate, product.x, product.weights.k, tile.count)

    def start(self, step: Expr, offset: Value) -> None:
        first, places = code.kept(step * self._pieces.tile.columns), iter(self._rows)

        def located(row: Expr) -> Row:
            place, exists = next(places), ex.all_of([self._count is None or row < self._count])
            return Row(exists, lambda column: self._matrix(place, first + column))

        self._pieces.gather(located, self._columns - first, offset)


class Scales:
    """Loaded one step ahead. The four lanes of a row take turns at its groups, and then share."""

    def __init__(self, weights: Weights, sums: Fragment, tile: Tile, depth: int) -> None:
        self._weights, self._expert, self._depth, self._lane = (
            weights,
            tile.expert,
            depth,
            sums.lane,
        )
        self._groups = ceil_div(depth, weights.format.group)
        self._rows = [code.kept(weights.tile_row(tile.column, line.row)) for line in sums.lines]
        self._coming = [[code.variable("coming", load) for load in row] for row in self._at(0)]

    def _at(self, first: Value) -> list[list[Expr]]:
        weights, turn = self._weights, self._lane % min(self._groups, 4)
        depths = [
            code.kept(tirx.min(first + (group + turn) * weights.format.group, weights.k - 1))
            for group in range(0, self._groups, 4)
        ]
        return [[weights.scale(self._expert, row, k) for k in depths] for row in self._rows]

    def of_step(self, step: Expr) -> list[list[Expr]]:
        """For each line of the sums. Steps come in order."""
        weights, lines, first = self._weights, [], step * self._depth
        for coming, loads in zip(self._coming, self._at(first + self._depth), strict=True):
            words = weights.format.scale_registers(coming, weights.dtype)
            for register, load in zip(coming, loads, strict=True):
                code.assign(register, load)
            if self._groups > 1:
                leader = self._lane // 4 * 4
                words = [from_lane(words[g // 4], leader + g % 4) for g in range(self._groups)]
            lines.append(words)
        return lines


def start_sums(weights: Weights, sums: Fragment, tile: Tile) -> None:
    """At their biases."""
    if weights.bias is None:
        return sums.fill(0.0)
    rows = (weights.tile_row(tile.column, line.row) for line in sums.lines)
    biases = [code.kept(weights.bias_of(tile.expert, row)) for row in rows]
    for line, _, register in sums.by_columns():
        code.assign(register, biases[line])


def store(product: Grouped, sums: Fragment, tile: Tile, cta: launch.Cta, slot: Expr) -> None:
    """`slot` is this warp's room in shared memory, where the tokens become rows again."""
    weights, bands = product.weights, len(sums.bands)
    writer = epilogue_store.EpilogueStore(cta, slot, 1, by_tma=False, transposed=True)
    group, within = sums.first_row // WARPGROUP_ROWS, sums.first_row % WARPGROUP_ROWS

    def pairs(band: int, block: int) -> list[Expr]:
        parts = (sums.block(band + part, block) for part in range(weights.parts))
        values = [weights.activated([*own]) for own in zip(*parts, strict=True)]
        return [halves.pack(weights.dtype, *values[:2]), halves.pack(weights.dtype, *values[2:])]

    def put(band: int, first: int, width: int) -> None:
        column = code.kept(
            tile.column + (group * bands + band) // weights.parts * wgmma.ROWS + within
        )
        target = GlobalTile(
            lambda i, j: product.out(tile.first + first + i, column + j),
            tile.count - first,
            weights.n - column,
        )
        blocks = [pairs(band, at // BLOCK) for at in range(first, first + width, BLOCK)]
        writer.put(blocks, target, lambda _: None)

    for first, width in epilogue_store.strips(sums.columns):
        with code.when(first < tile.count):
            for band in range(0, bands, weights.parts):
                put(band, first, width)
