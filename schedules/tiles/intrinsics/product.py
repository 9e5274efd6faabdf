"""A tile product on tensor cores, with its accumulator's fill and store, and its layouts."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.core.sm90a import compile_wgmma_for_sm90a
from tirsched.schedules.tiles import mma, wgmma
from tirsched.schedules.tiles.fragment import BAND, Fragment
from tirsched.schedules.tiles.intrinsics.definition import (
    Matched,
    define,
    in_each_thread,
    shared_address,
)
from tirsched.schedules.tiles.shared import ITEM, SharedTile
from tirsched.schedules.tiles.tensor_cores import OPERAND_TYPES, instruction_depth
from tirsched.tir_kernels._options import one_of

SHARED = "shared.dyn"
PIECE_BYTES, PANEL_BYTES = 16, 128
IndexMap = Callable[..., tuple[Expr, ...]]


def swizzled(dtype: str, panel: int) -> IndexMap:
    """`[..., row, column]` to `[..., panel, row, piece, place]`, for panels of that many columns.

    A row's 16-byte pieces are permuted as tensor cores expect, so that reads have no bank conflict.
    """
    each = PIECE_BYTES // ex.item_bytes(dtype)
    pieces = panel // each

    def index_map(*indices: Expr) -> tuple[Expr, ...]:
        *outer, row, column = indices
        # An exclusive or, bit by bit: TVM's simplifier knows nothing of the operator itself.
        bits = [2**power for power in range(pieces.bit_length() - 1)]
        piece = sum((column // (each * bit) + row // (8 // pieces * bit)) % 2 * bit for bit in bits)
        return *outer, column // panel, row, piece, column % each

    return index_map


@dataclass(frozen=True)
class TensorCoreTile:
    """`c[i, j] += a[i, k] * b[j, k]` over `rows`, `columns` and `depth`.

    A transposed operand is `a[k, i]` or `b[k, j]`. With `b_first`, the product is `b * a`.
    """

    instruction: str  # "wgmma" or "mma"
    rows: int
    columns: int
    depth: int
    dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    b_first: bool = False

    @property
    def threads(self) -> int:
        """Along `threadIdx.x`, which the intrinsics bind themselves."""
        return wgmma.WARPGROUP if self.instruction == "wgmma" else WARP

    @property
    def accumulator_scope(self) -> str:
        """Only `fill`, `product` and `store` know which thread has which element there."""
        return "local"

    @property
    def a_layout(self) -> IndexMap:
        return swizzled(self.dtype, self._panel(self.rows, self.transpose_a))

    @property
    def b_layout(self) -> IndexMap:
        return swizzled(self.dtype, self._panel(self.columns, self.transpose_b))

    @property
    def product(self) -> str:
        flags = "".join(
            n
            for n, on in zip("abs", (self.transpose_a, self.transpose_b, self.b_first), strict=True)
            if on
        )
        name = f"{self._stem}k{self.depth}_{self.dtype}_{flags or 'n'}"
        operands = [
            self._operand("a", self.rows, self.transpose_a),
            self._operand("b", self.columns, self.transpose_b),
        ]
        order = -1 if self.b_first else 1

        def meaning(
            first: Buffer, second: Buffer, c: Buffer, i: Expr, j: Expr, k: Expr
        ) -> tirx.BufferStore:
            a, b = (first, second)[::order]
            x = a[self.a_layout(k, i) if self.transpose_a else self.a_layout(i, k)[1:]]
            w = b[self.b_layout(k, j) if self.transpose_b else self.b_layout(j, k)[1:]]
            factors = [ex.cast(str(c.dtype), one) for one in (x, w)][::order]
            return tirx.BufferStore(c, c[i, j] + factors[0] * factors[1], [i, j])

        def emit(first: Buffer, second: Buffer, c: Buffer) -> None:
            a, b = (first, second)[::order]
            self._multiply(a, b, c)

        if self.instruction == "wgmma":
            compile_wgmma_for_sm90a()
        extents = {"i": self.rows, "j": self.columns, "k": self.depth}
        return define(name, [*operands[::order], self._accumulator], extents, meaning, emit)

    @property
    def fill(self) -> str:
        """`c[i, j] = 0`."""
        zero = tirx.const(0, self._accumulator.dtype)

        def emit(c: Buffer) -> None:
            thread, scope = in_each_thread(self.threads)
            with scope:
                self._fragment(c, thread).update(lambda *_: zero)

        def meaning(c: Buffer, i: Expr, j: Expr) -> tirx.BufferStore:
            return tirx.BufferStore(c, zero, [i, j])

        return define(
            f"{self._stem}_{zero.ty.dtype}_fill", [self._accumulator], self._extents, meaning, emit
        )

    def store(self, scope: str = SHARED) -> str:
        """`out[i, j] = c[i, j]`, into "shared.dyn" or "global"."""
        one_of("scope", scope, (SHARED, "global"))
        dtype = self._accumulator.dtype

        def emit(c: Buffer, out: Buffer) -> None:
            thread, threads = in_each_thread(self.threads)
            with threads:
                for row, column, value in self._fragment(c, thread).elements():
                    code.assign(out[row, column], value)

        def meaning(c: Buffer, out: Buffer, i: Expr, j: Expr) -> tirx.BufferStore:
            return tirx.BufferStore(out, c[i, j], [i, j])

        target = Matched("out", (self.rows, self.columns), dtype, scope, (None, 1))
        name = f"{self._stem}_{dtype}_store_{scope.partition('.')[0]}"
        return define(name, [self._accumulator, target], self._extents, meaning, emit)

    @property
    def _stem(self) -> str:
        return f"tirsched_{self.instruction}_m{self.rows}n{self.columns}"

    @property
    def _extents(self) -> dict[str, int]:
        return {"i": self.rows, "j": self.columns}

    @property
    def _accumulator(self) -> Matched:
        dtype = OPERAND_TYPES[self.dtype].accumulator
        return Matched("c", (self.rows, self.columns), dtype, self.accumulator_scope, (None, 1))

    def _panel(self, length: int, transposed: bool) -> int:
        return math.gcd(length, PANEL_BYTES // ITEM) if transposed else self.depth

    def _operand(self, name: str, length: int, transposed: bool) -> Matched:
        panel, each = self._panel(length, transposed), PIECE_BYTES // ex.item_bytes(self.dtype)
        outer = [length // panel, self.depth] if transposed else [length]
        strides = [None, panel, each, 1][-len(outer) - 2 :]
        return Matched(name, (*outer, panel // each, each), self.dtype, SHARED, strides, 8 * panel)

    def _fragment(self, c: Buffer, thread: Expr) -> Fragment:
        """A thread keeps its own elements at the start of the accumulator's first rows."""
        warps = self.threads // WARP
        bands = [
            [c[band, at] for at in range(self.columns // 2)]
            for band in range(self.rows // BAND // warps)
        ]
        return Fragment(bands, thread % WARP, thread // WARP * BAND, 0, BAND)

    def _tile(self, operand: Buffer, transposed: bool) -> SharedTile:
        *outer, pieces, _ = map(int, operand.shape)
        swizzle, base = pieces * PIECE_BYTES, shared_address(operand, "r")
        if self.instruction == "wgmma":  # it takes the permutation from the address's own bits
            with code.when(base % (8 * swizzle) != 0):
                code.emit(T.cuda.func_call("misaligned_tile", source_code=_TRAP))
        panels, panel_bytes = (outer[0], operand.strides[0] * ITEM) if transposed else (1, 0)
        return SharedTile(base, outer[-1], panels * swizzle // ITEM, swizzle, panel_bytes)

    def _multiply(self, a: Buffer, b: Buffer, c: Buffer) -> None:
        thread, scope = in_each_thread(self.threads)
        with scope, _as_ptx_takes(self._fragment(c, thread)) as sums:
            left, right = self._tile(a, self.transpose_a), self._tile(b, self.transpose_b)
            (self._by_wgmma if self.instruction == "wgmma" else self._by_mma)(sums, left, right)

    def _by_wgmma(self, sums: Fragment, a: SharedTile, b: SharedTile) -> None:
        """It waits for its own products: TVM knows of no reads that outlast a statement."""
        code.ptx("fence.proxy.async.shared::cta")
        sums.pin()
        wgmma.multiply(self.dtype, sums, a, b, self.transpose_b, a_transposed=self.transpose_a)
        wgmma.wait(0, sums)

    def _by_mma(self, sums: Fragment, a: SharedTile, b: SharedTile) -> None:
        # In a variable: an address that used the thread itself would keep all indices in 64 bits.
        lane = code.variable("lane", sums.lane)
        left = mma.SliceReader(a, "a" + "_transposed" * self.transpose_a, lane, 0, self.rows)
        right = mma.SliceReader(b, "b" + "_transposed" * self.transpose_b, lane, 0, self.columns)
        for step in range(self.depth // instruction_depth(self.dtype)):
            mma.multiply(self.dtype, sums, left.read(step), right.read(step))


@contextmanager
def _as_ptx_takes(sums: Fragment) -> Iterator[Fragment]:
    """TVM has the integer instructions' accumulators as unsigned."""
    if ex.dtype_of(sums.registers[0]) != "int32":
        yield sums
        return
    bits = replace(sums, bands=[code.registers("bits", len(band)) for band in sums.bands])
    for own, theirs in zip(sums.bands, bits.bands, strict=True):
        code.copy_registers(theirs, own)
    yield bits
    for own, theirs in zip(sums.bands, bits.bands, strict=True):
        code.copy_registers(own, theirs)


_TRAP = "__device__ __forceinline__ void misaligned_tile() { __trap(); }\n"
