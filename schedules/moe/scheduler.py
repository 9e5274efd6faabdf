"""Tiles over the experts' runs of rows, whose lengths only the GPU knows."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.moe.description import Grouped
from tirsched.schedules.moe.problem import Tiles
from tirsched.schedules.tiles import launch, memory
from tirsched.schedules.tiles.shuffles import over_warp, sums_before
from tirsched.tir_kernels._indexing import clamp
from tirsched.tir_kernels._integers import ceil_div, round_up

_BAND = 8  # tiles of one expert that run side by side, and so share its weights in L2
_ENTRY = 16


class Tile(NamedTuple):
    expert: Expr
    column: Expr
    first: Expr  # of its sorted rows
    count: Expr  # of those; in a cluster it may be 0


def shared_bytes(experts: int) -> int:
    return _ENTRY * round_up(experts, WARP)


def most_tiles(product: Grouped, config: Tiles) -> Expr:
    rows, used = product.rows, tirx.min(product.rows, product.weights.experts)
    runs = used + (rows - used) // (config.tokens * config.cluster)
    return ex.simplify(runs * _column_tiles(product, config))


def _column_tiles(product: Grouped, config: Tiles) -> int:
    return ceil_div(product.weights.n, config.rows // product.weights.parts)


class Scheduler:
    """Each CTA keeps a table: an expert's first tile, the next one's, its first row, its rows."""

    def __init__(self, product: Grouped, config: Tiles, cta: launch.Cta) -> None:
        self._product, self._config, self._cta = product, config, cta
        experts, self._across = product.weights.experts, _column_tiles(product, config)
        self._table, self._each = cta.shared(shared_bytes(experts)), ceil_div(experts, WARP)
        with code.when(cta.thread < WARP):
            own = [cta.lane * self._each + index for index in range(self._each + 1)]
            loaded = (ex.i32(product.start(tirx.min(expert, experts))) for expert in own)
            starts = [code.kept(clamp(start, 0, ex.i32(product.rows))) for start in loaded]
            counts = [code.kept(tirx.max(b - a, 0)) for a, b in itertools.pairwise(starts)]
            tiles = [ceil_div(count, config.tokens * config.cluster) for count in counts]
            firsts = sums_before(tiles, cta.lane)
            for expert, *entry in zip(own, firsts, firsts[1:], starts, counts, strict=False):
                memory.store_shared(self._table + _ENTRY * expert, entry)
        cta.sync()

    def _end(self, expert: Value) -> Expr:
        return memory.load_shared(self._table + _ENTRY * expert + 4, 1, "int32")[0]

    @contextmanager
    def each(self, stride: Value | None) -> Iterator[Tile]:
        """Whole warps call it. Without a stride, the grid has a CTA for every tile."""
        item = code.variable("item", self._cta.index // self._config.cluster)
        total = code.kept(self._end(self._each * WARP - 1) * self._across)
        with (code.when if stride is None else code.repeat_while)(item < total):
            yield self._tile(item)
            code.assign(item, item + ex.i32(0 if stride is None else stride))

    def _tile(self, item: Expr) -> Tile:
        config, cta, across = self._config, self._cta, self._across
        run = code.divide(item, across)[0]
        passed = [ex.i32(self._end(cta.lane + WARP * turn) <= run) for turn in range(self._each)]
        expert = over_warp("add", code.kept(sum(passed[1:], passed[0])))
        first, end, start, rows = memory.load_shared(self._table + _ENTRY * expert, 4, "int32")
        band = code.kept(first + (run - first) // _BAND * _BAND)
        column, down = code.divide(item - band * across, code.kept(tirx.min(end - band, _BAND)))
        # An expert's rows are dealt evenly, so that its tiles take equally long.
        parts = code.kept((end - first) * config.cluster)
        each = code.kept(round_up(code.divide(rows + parts - 1, parts)[0], 8))
        before = code.kept(
            tirx.min(((band - first + down) * config.cluster + cta.rank) * each, rows)
        )
        return Tile(
            expert,
            code.kept(column * (config.rows // self._product.weights.parts)),
            code.kept(start + before),
            code.kept(tirx.min(rows - before, each)),
        )
