"""The fused scan's traffic with global memory, in 16-byte pieces."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.scan.storage import SharedStorage
from tirsched.schedules.tiles import cp_async, memory
from tirsched.schedules.tiles.fragment import fold
from tirsched.schedules.tiles.operands import narrowed, widened
from tirsched.schedules.tiles.shuffles import across_lanes
from tirsched.tir_kernels._integers import ceil_div
from tirsched.tir_kernels._scan.meaning import inverse_norm


class Loader:
    def __init__(self, shared: SharedStorage, threads: int, thread: Expr | None = None) -> None:
        self.shared, self.scan, self.tokens = shared, shared.scan, shared.config.tokens
        thread = (shared.cta.thread if thread is None else thread) % threads
        self.pieces = {
            n: cp_async.Pieces(tile, thread, threads) for n, tile in shared.first.items()
        }

    def _window(self, name: str, chunk: Value, end: Expr) -> cp_async.GlobalTile:
        scan, shared, first = self.scan, self.shared, code.kept(ex.i32(chunk * self.tokens))
        whole = (
            name in ("B", "C")
            or ex.static(shared.segments.pieces * shared.config.columns) == scan.dim
        )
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
        if self.scan["out"].dtype == "float32":  # the state's warps have written it
            return
        with code.when(chunk >= 0):
            pieces.store(
                self._window("out", chunk, self.shared.sequence.room), slot * pieces.tile.size
            )

    def normalise(self, slot: Expr) -> None:
        """q and k. A thread takes the pieces that it copied, and so waits for no other."""
        dtype = self.scan.dtype
        for pieces in (self.pieces[name] for name in "BC"):
            tile, cursor = pieces.tile, pieces.cursors[0].moved(slot * pieces.tile.size)
            with code.loop(ceil_div(tile.rows, pieces.pass_rows), "rows") as turn:
                row = turn * pieces.pass_rows
                columns = range(0, tile.columns, tile.panel_columns)
                places = [cursor.address(row, column) for column in columns]
                with code.when(pieces.row + row < tile.rows):
                    loaded = [memory.load_shared(place, 4) for place in places]
                    values = [*map(code.kept, widened(dtype, loaded))]
                    squares = fold([value * value for value in values], tirx.Add)
                    factor = code.kept(inverse_norm(across_lanes(squares, 8)))
                    scaled = narrowed(dtype, (value * factor for value in values))
                    for place, words in zip(places, scaled, strict=True):
                        memory.store_shared(place, words)

    def clear_padding(self) -> None:
        if "lengths" not in self.scan:
            return
        room, done = self.shared.sequence.room, self.shared.chunks
        with code.loop(ceil_div(room, self.tokens) - done, "chunk") as chunk:
            window = self._window("out", done + chunk, room)
            for row, column, _ in self.pieces["x"].each():
                with code.when(window.has(row, column)):
                    memory.store_global(window.element(row, column), [ex.u32(0)] * 4)
