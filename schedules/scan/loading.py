"""The fused scan's traffic with global memory, in 16-byte pieces."""

from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.storage import COLUMNS, SharedStorage
from tirsched.schedules.tiles import cp_async, memory
from tirsched.tir_kernels._integers import ceil_div


class Loader:
    def __init__(self, shared: SharedStorage, threads: int) -> None:
        self.shared, self.scan, self.tokens = shared, shared.scan, shared.config.tokens
        thread = shared.cta.thread % threads
        self.pieces = {
            n: cp_async.Pieces(tile, thread, threads) for n, tile in shared.first.items()
        }

    def _window(self, name: str, chunk: Value, end: Expr) -> cp_async.GlobalTile:
        scan, shared, first = self.scan, self.shared, code.kept(ex.i32(chunk * self.tokens))
        whole = name in ("B", "C") or scan.dim % COLUMNS == 0
        return cp_async.GlobalTile(
            lambda i, j: shared.element(name, first + i, j),
            code.kept(end - first),
            None if whole else scan.dim - shared.column,
        )

    def fetch(self, chunk: Value, slot: Value) -> None:
        for name, pieces in self.pieces.items():
            pieces.load(
                self._window(name, chunk, self.shared.sequence.length), slot * pieces.tile.size
            )
        cp_async.commit()

    def store(self, chunk: Expr, slot: Expr) -> None:
        """Each thread stores the very pieces that it will then refill."""
        pieces = self.pieces["x"]
        with code.when(chunk >= 0):
            pieces.store(
                self._window("out", chunk, self.shared.sequence.room), slot * pieces.tile.size
            )

    def clear_padding(self) -> None:
        if "lengths" not in self.scan:
            return
        room, done = self.shared.sequence.room, self.shared.chunks
        with code.loop(ceil_div(room, self.tokens) - done, "chunk") as chunk:
            window = self._window("out", done + chunk, room)
            for row, column, _ in self.pieces["x"].each():
                with code.when(window.has(row, column)):
                    memory.store_global(window.element(row, column), [ex.u32(0)] * 4)
