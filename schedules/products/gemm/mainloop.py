"""A warpgroup's steps along a 16-bit sum on Hopper: plain, or with weights to unpack."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.products.gemm.deferred import Deferred
from tirsched.schedules.products.gemm.description import Gemm
from tirsched.schedules.products.gemm.problem import Wgmma
from tirsched.schedules.products.gemm.scales import Staged
from tirsched.schedules.tiles import wgmma
from tirsched.schedules.tiles.formats.dequantiser import Dequantiser
from tirsched.schedules.tiles.fragment import Fragment
from tirsched.schedules.tiles.pipeline import Pipeline, PipelineState
from tirsched.schedules.tiles.shared import SharedTile


@dataclass(frozen=True)
class Stream:
    """The stages, as one warpgroup reads them."""

    gemm: Gemm
    config: Wgmma
    pipeline: Pipeline
    at: PipelineState
    left: SharedTile  # of the first slot, as is `right`
    right: SharedTile
    stage_bytes: int
    scales: Staged | None
    warpgroup: Expr

    @property
    def offset(self) -> Expr:
        return self.at.slot * self.stage_bytes

    @property
    def own_rows(self) -> SharedTile:
        rows = self.config.rows // self.config.warpgroups
        return self.left.row_range(self.warpgroup * rows, rows)


def multiply(stream: Stream, sums: Fragment, count: Expr, deferred: Deferred | None) -> None:
    gemm, weights = stream.gemm, None
    if gemm.weights.format.packed:
        weights = Dequantiser(gemm.weights.format, gemm.dtype, stream.left, sums)
    previous = code.variable("previous", 0)
    sums.fill(0.0)
    sums.pin()
    with code.loop(count, "step", unroll=False) as step:
        products = _unpacked(stream, sums, weights) if weights else _plain(stream, sums)
        for index, _ in enumerate(products):
            # One product stays queued behind the running one, so the tensor cores never idle.
            wgmma.wait(1)
            with code.when(index == 0 and step > 0):
                stream.pipeline.release(previous)
        code.assign(previous, stream.at.slot)
        stream.at.advance()
        if deferred:
            deferred.leave_at(step)
    wgmma.wait(0, sums)
    with code.when(count > 0):
        stream.pipeline.release(previous)


def _plain(stream: Stream, sums: Fragment) -> Iterator[None]:
    """Starts a step's products, and yields after each."""
    stream.pipeline.wait_full(stream.at)
    left, right = (tile.moved(stream.offset) for tile in (stream.own_rows, stream.right))
    wgmma.multiply(stream.gemm.dtype, sums, left, right, stream.gemm.right_transposed)
    yield


def _unpacked(stream: Stream, sums: Fragment, weights: Dequantiser) -> Iterator[None]:
    """Each product's weights are unpacked while the one before it runs."""
    assert stream.scales is not None
    at_once, right = stream.config.at_once, stream.right.moved(stream.offset)
    for depth in range(0, stream.config.depth, at_once):
        # Only the first wait takes time. The others are branches, without which ptxas would
        # serialise the products.
        stream.pipeline.wait_full(stream.at)
        if depth == 0:
            weights.scales = stream.scales.lines(stream.at.slot, sums)
        steps = range(depth // 16, (depth + at_once) // 16)
        slices = [weights.read(step, stream.offset, weights.empty()) for step in steps]
        left = [list(band) for band in zip(*slices, strict=True)]
        wgmma.multiply(stream.gemm.dtype, sums, left, right, depths=(depth, at_once))
        yield
