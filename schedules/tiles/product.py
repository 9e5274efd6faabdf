"""The tile product in either form, for four warps that each hold 16 rows of the result."""

from dataclasses import dataclass

from tirsched.schedules.core import code
from tirsched.schedules.tiles import mma, wgmma
from tirsched.schedules.tiles.fragment import BAND, Fragment, Operand
from tirsched.schedules.tiles.shared import SharedTile


@dataclass(frozen=True)
class TileProduct:
    dtype: str
    by_warpgroup: bool  # wgmma; otherwise each warp's mma.sync, which is done once it is started

    def start(
        self,
        c: Fragment,
        a: SharedTile | Operand,
        b: SharedTile,
        b_transposed: bool = False,
        accumulate: bool = True,
    ) -> None:
        """`c (+)= a b^T`, or `a b` if `b_transposed`."""
        if self.by_warpgroup:
            if accumulate:
                c.pin()
            return wgmma.multiply(self.dtype, c, a, b, b_transposed, accumulate)
        if not accumulate:
            c.fill(0.0)
        right = mma.SliceReader(b, "b_transposed" if b_transposed else "b", c.lane, 0, c.columns)
        left = (
            mma.SliceReader(a, "a", c.lane, c.first_row, BAND) if isinstance(a, SharedTile) else a
        )
        for step in range((b.rows if b_transposed else b.columns) // 16):
            rows = left.read(step) if isinstance(left, mma.SliceReader) else [left[0][step]]
            mma.multiply(self.dtype, c, rows, right.read(step))

    def wait(self, pending: int, *finished: Fragment) -> None:
        if self.by_warpgroup:
            wgmma.wait(pending, *finished)


def publish_to_products(hopper: bool) -> None:
    """Before the barrier after which wgmma reads what this thread stored or copied."""
    if hopper:
        code.ptx("fence.proxy.async.shared::cta")
