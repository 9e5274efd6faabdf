"""The kernel for the cache's merge of two partial results. Memory bounds it."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tvm import tirx
from tvm.tirx import Buffer

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.case import Case
from tirsched.schedules.core.checks import tile_check
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.core.log_format import logged
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.cp_async import PIECE
from tirsched.tir_kernels._attention.merge import merged
from tirsched.tir_kernels._indexing import at
from tirsched.tir_kernels._integers import ceil_div, power_of_two

_THREADS = 128


@dataclass(frozen=True)
class Problem:
    kind: ClassVar[str] = "merge"
    dim: int = logged("dim")


@dataclass(frozen=True)
class Rows:
    kind: ClassVar[str] = "merge_rows"
    lanes: int = logged("lanes")  # that share a row; all in one warp, as they overwrite its `lse`


@dataclass(frozen=True)
class MergeCase(Case[Rows]):
    tensors: list[Buffer]
    gpu: Gpu
    family, config_types = "Flash", (Rows,)

    @cached_property
    def problem(self) -> Problem:
        return Problem(int(self.tensors[0].shape[-1]))

    def candidates(self) -> list[Rows]:
        return [Rows(min(power_of_two(self.problem.dim // PIECE), WARP))]

    def fits(self, config: Rows) -> bool:
        return config in self.candidates()

    def _threads(self, config: Rows) -> tirx.Expr:
        tokens, heads, _ = self.tensors[0].shape
        return tokens * (heads * config.lanes)

    def checks(self, config: Rows) -> list[tirx.Stmt]:
        return [tile_check(self._threads(config))]

    def emit(self, config: Rows) -> None:
        (out, lse, other, other_lse), dim = self.tensors, self.problem.dim
        count, dtype = self._threads(config), str(out.dtype)
        with launch.kernel(self.gpu, ceil_div(count, _THREADS), _THREADS, 0) as cta:
            cta.await_previous_kernel([other_lse])
            thread = cta.index * _THREADS + cta.thread
            row, lane = code.divide(tirx.min(thread, ex.i32(count) - 1), config.lanes)
            index, exists = code.divide(row, out.shape[1]), code.kept(ex.i64(thread) < count)
            sides = (code.kept(at(tensor, *index)) for tensor in (lse, other_lse))
            own, theirs, both = (code.kept(accurate(part)) for part in merged(*sides))
            for first in range(0, dim, config.lanes * PIECE):
                column = first + lane * PIECE
                with code.when(tirx.all(exists, column < dim)):
                    mine, others = code.registers("mine", 4), code.registers("others", 4)
                    memory.load_global(mine, at(out, *index, column))
                    memory.load_global(others, at(other, *index, column))
                    words = []
                    for pairs in zip(mine, others, strict=True):
                        values = zip(*(halves.widen(dtype, pair) for pair in pairs), strict=True)
                        words.append(halves.pack(dtype, *(a * own + b * theirs for a, b in values)))
                    memory.store_global(at(out, *index, column), words)
            launch.sync_warp()
            memory.store_global(at(lse, *index), [both], tirx.all(exists, lane < 1))

    def explain(self, config: Rows) -> dict[str, str]:
        return {"threads": f"{_THREADS}, of which {config.lanes} share a row"}
