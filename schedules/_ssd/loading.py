"""The fused scan's traffic with global memory, in 16-byte pieces."""

from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._ssd.layout import COLUMNS, Shared
from tirsched.schedules._tiles import code, copy, memory
from tirsched.schedules._tiles.code import Value


class Loader:
    def __init__(self, shared: Shared, threads: int) -> None:
        self.shared, self.scan, self.tokens = shared, shared.scan, shared.config.tokens
        thread = shared.cta.thread % threads
        self.pieces = {n: copy.Pieces(tile, thread, threads) for n, tile in shared.first.items()}

    def _window(self, name: str, chunk: Value, end: Expr) -> copy.Window:
        scan, shared, first = self.scan, self.shared, code.kept(ex.i32(chunk * self.tokens))
        whole = name in ("B", "C") or scan.dim % COLUMNS == 0
        return copy.Window(
            lambda i, j: shared.element(name, first + i, j),
            code.kept(end - first),
            None if whole else scan.dim - shared.column,
        )

    def fetch(self, chunk: Value, slot: Value) -> None:
        for name, pieces in self.pieces.items():
            pieces.load(
                self._window(name, chunk, self.shared.sequence.length), slot * pieces.tile.size
            )
        copy.commit()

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
