"""A ring of shared tiles on Hopper, each of which may carry a few words from its producer."""

from collections.abc import Sequence

from tvm.tirx import Expr

from tirsched.schedules._tiles import launch, memory, ring
from tirsched.schedules._tiles.shared import SharedTile, tile_bytes

_NOTE_BYTES = 32


def stage_bytes(stages: int, rows: int, columns: int) -> int:
    return stages * tile_bytes(rows, columns)


def channel_bytes(stages: int, rows: int, columns: int) -> int:
    return stage_bytes(stages, rows, columns) + stages * _NOTE_BYTES + ring.barrier_bytes(stages)


class Channel:
    def __init__(
        self, cta: launch.Cta, base: Expr, stages: int, rows: int, columns: int, consumer_warps: int
    ) -> None:
        self.first = SharedTile.at(base, rows, columns)
        self.notes = cta.shared(stages * _NOTE_BYTES)
        self.ring = ring.Ring(cta, stages, consumer_warps)

    def start(self) -> "End":
        return End(self)


class End:
    """The producer's or a consumer's place in a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._ring, self._at = channel, channel.ring, channel.ring.start()

    @property
    def tile(self) -> SharedTile:
        return self._channel.first.moved(self._at.slot * self._channel.first.size)

    @property
    def note(self) -> Expr:
        return self._channel.notes + self._at.slot * _NOTE_BYTES

    def claim(self, size: int, note: Sequence[Expr] = ()) -> Expr:
        """Waits for the slot and writes the note. Returns the barrier for `size` bytes."""
        self._ring.await_free(self._at)
        for at in range(0, len(note), 4):
            memory.store_shared(self.note + 4 * at, note[at : at + 4])
        return self._ring.expect(self._at, size)

    def await_full(self) -> None:
        self._ring.await_full(self._at)

    def order_after(self, values: list[Expr]) -> None:
        self._ring.order_after(self._at, values)

    def release(self) -> None:
        launch.sync_warp()
        self._ring.release(self._at.slot)

    def advance(self) -> None:
        self._at.advance()
