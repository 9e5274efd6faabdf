"""A warpgroup's steps along a 16-bit sum on Hopper: plain, or with weights to unpack."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules._gemm.deferred import Deferred
from tirsched.schedules._gemm.problem import Gemm, Wgmma
from tirsched.schedules._gemm.scales import Staged
from tirsched.schedules._gemm.weights import Int4Weights
from tirsched.schedules._tiles import code, wgmma
from tirsched.schedules._tiles.fragment import Fragment
from tirsched.schedules._tiles.ring import Position, Ring
from tirsched.schedules._tiles.shared import SharedTile


@dataclass(frozen=True)
class Stream:
    """The stages, as one warpgroup reads them."""

    gemm: Gemm
    config: Wgmma
    ring: Ring
    at: Position
    x: SharedTile  # of the first slot, as is `w`
    w: SharedTile
    stage_bytes: int
    scales: Staged | None
    warpgroup: Expr

    @property
    def offset(self) -> Expr:
        return self.at.slot * self.stage_bytes

    @property
    def own_rows(self) -> SharedTile:
        rows = self.config.rows // self.config.warpgroups
        return self.x.row_range(self.warpgroup * rows, rows)


def multiply(stream: Stream, sums: Fragment, count: Expr, deferred: Deferred | None) -> None:
    weights = stream.gemm.int4 and Int4Weights(stream.gemm, stream.x, sums)
    previous = code.variable("previous", 0)
    sums.fill(0.0)
    sums.pin()
    with code.loop(count, "step", unroll=False) as step:
        products = _unpacked(stream, sums, weights) if weights else _plain(stream, sums)
        for index, _ in enumerate(products):
            # One product stays queued behind the running one, so the tensor cores never idle.
            wgmma.wait(1)
            with code.when(index == 0 and step > 0):
                stream.ring.release(previous)
        code.assign(previous, stream.at.slot)
        stream.at.advance()
        if deferred:
            deferred.leave_at(step)
    wgmma.wait(0, sums)
    with code.when(count > 0):
        stream.ring.release(previous)


def _plain(stream: Stream, sums: Fragment) -> Iterator[None]:
    """Starts a step's products, and yields after each."""
    stream.ring.await_full(stream.at)
    x, w = (tile.moved(stream.offset) for tile in (stream.own_rows, stream.w))
    wgmma.multiply(stream.gemm.dtype, sums, x, w, stream.gemm.transposed)
    yield


def _unpacked(stream: Stream, sums: Fragment, weights: Int4Weights) -> Iterator[None]:
    """Each product's weights are unpacked while the one before it runs."""
    assert stream.scales is not None
    at_once, w = stream.config.at_once, stream.w.moved(stream.offset)
    for depth in range(0, stream.config.depth, at_once):
        # Only the first blocks. Without a branch between them ptxas serialises the products.
        stream.ring.await_full(stream.at)
        if depth == 0:
            weights.scales = stream.scales.lines(stream.at.slot, sums)
        steps = range(depth // 16, (depth + at_once) // 16)
        slices = [weights.read(step, stream.offset, weights.empty()) for step in steps]
        left = [list(band) for band in zip(*slices, strict=True)]
        wgmma.multiply(stream.gemm.dtype, sums, left, w, depths=(depth, at_once))
        yield
