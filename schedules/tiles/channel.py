"""A ring of shared tiles on Hopper, each of which may carry a few words from its producer."""

from collections.abc import Sequence

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.tiles import launch, memory, pipeline
from tirsched.schedules.tiles.shared import SharedTile, tile_bytes

_HEADER_BYTES = 32


def stage_bytes(stages: int, rows: int, columns: int) -> int:
    return stages * tile_bytes(rows, columns)


def channel_bytes(stages: int, rows: int, columns: int) -> int:
    return (
        stage_bytes(stages, rows, columns) + stages * _HEADER_BYTES + pipeline.barrier_bytes(stages)
    )


class Channel:
    def __init__(
        self, cta: launch.Cta, base: Expr, stages: int, rows: int, columns: int, consumer_warps: int
    ) -> None:
        self.first = SharedTile.at(base, rows, columns)
        self.headers = cta.shared(stages * _HEADER_BYTES)
        self.pipeline = pipeline.Pipeline(cta, stages, consumer_warps)

    def start(self) -> "Endpoint":
        return Endpoint(self)


class Endpoint:
    """The producer's or a consumer's place in a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._pipeline, self._at = (
            channel,
            channel.pipeline,
            channel.pipeline.start(),
        )

    @property
    def tile(self) -> SharedTile:
        return self._channel.first.moved(self._at.slot * self._channel.first.size)

    @property
    def header(self) -> Expr:
        return self._channel.headers + self._at.slot * _HEADER_BYTES

    def producer_acquire(self, size: int, header: Sequence[Expr] = ()) -> Expr:
        """Waits for the slot and writes the header. Returns the barrier for `size` bytes."""
        self._pipeline.wait_empty(self._at)
        for at in range(0, len(header), 4):
            memory.store_shared(self.header + 4 * at, header[at : at + 4])
        return self._pipeline.expect_bytes(self._at, size)

    def wait_full(self) -> None:
        self._pipeline.wait_full(self._at)

    def order_after(self, values: list[Expr]) -> None:
        self._pipeline.order_after(self._at, values)

    def release(self) -> None:
        launch.sync_warp()
        self._pipeline.release(self._at.slot)

    def release_after_loads(self) -> None:
        """For a tile that the lanes load from. TMA could refill it before their loads have run."""
        code.ptx("fence.proxy.async.shared::cta")
        self.release()

    def advance(self) -> None:
        self._at.advance()
