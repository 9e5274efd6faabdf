"""The tile product on Hopper: a warpgroup's asynchronous instruction, fed from shared memory."""

from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.expr import i32, u32
from tirsched.schedules.tiles.fragment import Fragment, Operand
from tirsched.schedules.tiles.halves import PTX_TYPE
from tirsched.schedules.tiles.shared import ITEM, SharedTile
from tirsched.schedules.tiles.tensor_cores import OPERAND_TYPES, instruction_depth

WARPGROUP = 128
ROWS = 64  # of one instruction; each of the four warps holds 16
_SWIZZLE_MODE = {128: 1, 64: 2, 32: 3}


def accumulator(rows: int, columns: int, warp: Expr, lane: Expr) -> Fragment:
    """`rows` for each warpgroup. `warp` counts from the first warp that multiplies."""
    first_row = warp // 4 * rows + warp % 4 * 16
    return Fragment.empty(rows // ROWS, columns, lane, first_row, band_stride=ROWS)


def multiply(
    dtype: str,
    c: Fragment,
    a: SharedTile | Operand,
    b: SharedTile,
    b_transposed: bool = False,
    accumulate: Value = True,
    depths: tuple[int, int] | None = None,
    a_transposed: bool = False,
) -> None:
    """Starts `c (+)= a b^T`, or `a b` if `b_transposed`, as one group for `wait` to count.

    `depths` gives the first and the count of those of `b` that a register operand holds. Tiles
    and depths count 16-bit items, whatever `dtype` is. Only 16-bit operands can be transposed.
    """
    first, depth = depths or (0, b.rows if b_transposed else b.columns)
    name = f"wgmma.mma_async.sync.aligned.m64n{c.columns}k{instruction_depth(dtype)}"
    halves, signs = dtype in PTX_TYPE, [1, 1] * (dtype != "int8")
    right = _Descriptors(b, b_transposed)
    left = _Descriptors(a, a_transposed) if isinstance(a, SharedTile) else a
    code.ptx("wgmma.fence.sync.aligned")
    # Only a Python loop can pick among an operand's registers.
    for step in (code.each if isinstance(a, SharedTile) else range)(depth // 16):
        keep = T.ptx.pred(1 if accumulate is True else code.select(step > 0, 1, i32(accumulate)))
        place = first // 16 + step
        for index, band in enumerate(c.bands):
            if isinstance(left, _Descriptors):
                operands = [left.at(step, index * ROWS), right.at(place), keep, *signs]
                operands += [int(a_transposed)] * halves
            else:
                operands = [*left[index][step], right.at(place), keep, *signs]
            code.ptx(
                f"{name}.{OPERAND_TYPES[dtype].suffix}",
                *band,
                *operands,
                *[int(b_transposed)] * halves,
            )
    code.ptx("wgmma.commit_group.sync.aligned")


def wait(pending: int, *finished: Fragment) -> None:
    """Until at most `pending` groups are running. `finished` may be read afterwards."""
    code.ptx("wgmma.wait_group.sync.aligned", pending)
    for fragment in finished:
        fragment.pin()


class _Descriptors:
    """How the instruction is told where an operand lies. Its fields count 16-byte units."""

    def __init__(self, tile: SharedTile, transposed: bool) -> None:
        self.tile, self.transposed = tile, transposed
        between_panels = tile.panel_bytes // 16 if transposed else 1
        self.low = code.variable("descriptor", (tile.base & 0x3FFFF) // 16 + (between_panels << 16))
        between_row_groups = 8 * tile.swizzle // 16
        self.high = tirx.const((between_row_groups | _SWIZZLE_MODE[tile.swizzle] << 30), "uint32")

    def at(self, step: Value, row: Value = 0) -> Expr:
        tile = self.tile
        if self.transposed:
            offset = step * 16 * tile.swizzle
        else:
            each = tile.swizzle // (16 * ITEM)
            panel, byte = step // each, step % each * (16 * ITEM)
            offset = panel * tile.panel_bytes + byte + row * tile.swizzle
        low = u32(self.low + offset // 16)
        return code.computed("mov.b64", "uint64", low, self.high)
