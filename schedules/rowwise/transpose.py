"""A function that reads across its input's rows: tiles turn round in shared memory."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.rowwise.description import Read, RowFunction
from tirsched.schedules.analysis.stages import FLOATS
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.rowwise.accesses import Place, Terms, load_reads, plainly_read, store
from tirsched.schedules.tiles import launch, memory
from tirsched.tir_kernels._integers import ceil_div

_SIDE = 64
_PITCH = _SIDE + 1  # words, so that a column lies in 32 different banks
_MOST_READS = 2


@dataclass(frozen=True)
class Turned:
    kind: ClassVar[str] = "turned"
    threads: int = logged("threads")


@dataclass(frozen=True, eq=False)
class Transpose:
    function: RowFunction
    axis: Var  # the row axis along which `reads` lie in memory
    reads: list[Read]

    @staticmethod
    def of(function: RowFunction) -> "Transpose | None":
        """`None` unless tiles pay: threads that each take a short run are as quick."""
        values, found = [read.value for read in function.reads], dict[Var, list[Read]]()
        for read in () if function.folds else function.strided_reads:
            along = ex.used(ex.moving_index(read.source)[-1], function.rows)
            if (
                along
                and not ex.used([read.source, read.guard], values)
                and ex.dtype_of(read.value) in FLOATS
            ):
                found.setdefault(along[-1], []).append(read)
        for axis, reads in found.items():
            if all(
                (ex.static(n) or _SIDE) >= _SIDE // 4 for n in (function.rows[axis], function.width)
            ):
                return Transpose(function, axis, reads[:_MOST_READS])
        return None

    @property
    def _tiles(self) -> dict[Var, Expr]:
        function = self.function
        cut = {self.axis: function.rows[self.axis], function.column: function.width}
        return function.rows | {axis: ceil_div(extent, _SIDE) for axis, extent in cut.items()}

    @property
    def ctas(self) -> Expr:
        return ex.simplify(math.prod(self._tiles.values()))

    @property
    def shared_bytes(self) -> int:
        return len(self.reads) * _SIDE * _PITCH * 4

    def emit(self, config: Turned, gpu: Gpu) -> None:
        function, axes = self.function, (self.axis, self.function.column)
        with launch.kernel(gpu, self.ctas, config.threads, self.shared_bytes) as cta:
            rest = cta.index
            for axis, extent in reversed(self._tiles.items()):
                rest, at = code.divide(rest, extent)
                code.emit(tirx.Bind(axis, ex.i64(at) * (_SIDE if axis in set(axes) else 1)))
            cta.await_previous_kernel(plainly_read(function))
            tiles = [cta.shared(_SIDE * _PITCH * 4) for _ in self.reads]
            slow, fast = range(0, _SIDE, config.threads // WARP), range(0, _SIDE, WARP)
            spots = [(cta.warp + a, cta.lane + b) for a, b in itertools.product(slow, fast)]

            places = [self._place(row, column) for column, row in spots]
            load_reads(function, self.reads, places)
            for (column, row), place in zip(spots, places, strict=True):
                for tile, read in zip(tiles, self.reads, strict=True):
                    word = code.variable("word", ex.cast("float32", place.at_start(read.value)))
                    memory.store_shared(tile + (row * _PITCH + column) * 4, [word])
            cta.sync()

            places = [self._place(row, column) for row, column in spots]
            for (row, column), place in zip(spots, places, strict=True):
                for tile, read in zip(tiles, self.reads, strict=True):
                    (word,) = memory.load_shared(tile + (row * _PITCH + column) * 4, 1, "float32")
                    place.columns[0][read.value] = ex.cast(ex.dtype_of(read.value), word)
            staged = {read.value for read in self.reads}
            load_reads(
                function, [read for read in function.reads if read.value not in staged], places
            )
            for place, write in itertools.product(places, function.writes):
                store(write, place, function.column)

    def _place(self, row: Expr, column: Expr) -> Place:
        function = self.function
        down, across = self.axis + ex.i64(row), function.column + ex.i64(column)
        exists = tirx.all(down < function.rows[self.axis], across < function.width)
        return Place(
            code.variable("exists", exists),
            [{self.axis: down, function.column: across}],
            Terms(function),
        )
