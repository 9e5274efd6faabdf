"""An item's decays, which the threads that fetch it work out once for all its rows.

Each is measured from the start of a block of 64 tokens. Below the diagonal, the decay between two
tokens is then a column's factor times a row's. Neither is over 1, and no element needs an `exp`.
"""

from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.terms import LOG2_E, decay
from tirsched.schedules.tiles import memory
from tirsched.schedules.tiles.pair_table import PairTable
from tirsched.schedules.tiles.wgmma import ROWS
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._scan.meaning import Scan

_MOST_BLOCKS, _MOST_COLUMNS = 4, 64


def table_bytes(chunk: int) -> int:
    blocks = chunk // ROWS
    return 4 * (2 * chunk + blocks * (blocks - 1) // 2 * ROWS + _MOST_BLOCKS + _MOST_COLUMNS)


class Table(NamedTuple):
    """The addresses in shared memory."""

    base: Expr
    chunk: int

    @property
    def exponents_and_steps(self) -> PairTable:
        """Each token's exponent within its block, and its `dt`."""
        return PairTable(self.base)

    def column(self, block: Value, token: Value) -> Expr:
        """An earlier token's step, decayed up to the start of `block`."""
        return self.base + 8 * self.chunk + 4 * (block * (block - 1) * (ROWS // 2) + token)

    def state(self, block: Value) -> Expr:
        """The incoming state's decay up to the start of `block`."""
        return self.column(self.chunk // ROWS, block)

    def skip(self, column: Value) -> Expr:
        """D. A load from global memory would hold up the products."""
        return self.state(_MOST_BLOCKS + column)


class Decays:
    def __init__(
        self, scan: Scan, place: tuple[Value, Value], tokens: Expr, thread: Expr, threads: int
    ) -> None:
        """Of the chunk at `place`, which has `tokens`. Its padding may hold NaN."""
        self._scan, self._place, self._tokens = scan, place, tokens
        self._firsts = [2 * thread + skipped for skipped in range(0, scan.chunk, 2 * threads)]
        self._pairs = [code.registers("series", 4, "float32", 0.0) for _ in self._firsts]
        self._starts = [code.variable("start", f32(0)) for _ in range(0, scan.chunk, ROWS)]
        self._columns = [thread + skipped for skipped in range(0, _MOST_COLUMNS, threads)]
        self._skips = [code.variable("skip", f32(0)) for _ in self._columns if "D" in scan]

    def load(self, head: Expr, first_column: Expr) -> None:
        def element(name: str, token: Value) -> Expr:
            return at(self._scan[name], self._place[0], head, self._place[1], token)

        for first, pair in zip(self._firsts, self._pairs, strict=True):
            with code.when(first < self._scan.chunk):
                memory.load_global(pair[:2], element("a", first))
                memory.load_global(pair[2:], element("steps", first))
        for block, start in list(enumerate(self._starts))[1:]:
            memory.load_global([start], element("a", block * ROWS - 1))
        for column, skip in zip(self._columns, self._skips, strict=False):
            last = self._scan.dim - 1
            code.assign(skip, self._scan.skip(head, tirx.min(first_column + column, last)))

    def write(self, table: Table) -> None:
        """The padding's exponents may be NaN, which `decay` turns into zero."""
        for first, pair in zip(self._firsts, self._pairs, strict=True):
            sums, own_start = pair[:2], self._starts[0]
            steps = [
                code.variable(
                    "step", tirx.Select(first + odd < self._tokens, pair[2 + odd], f32(0))
                )
                for odd in (0, 1)
            ]
            for block, start in list(enumerate(self._starts))[1:]:
                own_start = tirx.Select(first >= block * ROWS, start, own_start)
                factors = [
                    s * decay((start - a) * LOG2_E) for a, s in zip(sums, steps, strict=True)
                ]
                with code.when(first < block * ROWS):
                    memory.store_shared(table.column(block, first), factors)
            exponents = [(a - own_start) * LOG2_E for a in sums]
            with code.when(first < self._scan.chunk):
                table.exponents_and_steps.write(first // 2, exponents, steps)
        with code.when(self._firsts[0] < 1):
            memory.store_shared(table.state(0), [decay(a * LOG2_E) for a in self._starts])
        for column, skip in zip(self._columns, self._skips, strict=False):
            with code.when(column < _MOST_COLUMNS):
                memory.store_shared(table.skip(column), [skip])
