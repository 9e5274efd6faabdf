"""The fused scan's traffic with global memory, and the factors that follow from dt."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._ssd.layout import COLUMNS, FOR_CARRIER, Shared
from tirsched.schedules._ssd.terms import LOG2_E, decay
from tirsched.schedules._tiles import code, copy, launch, memory
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.wgmma import WARPGROUP
from tirsched.tir_kernels._indexing import at, f32


class Loader:
    """Four warps."""

    def __init__(self, shared: Shared) -> None:
        self.shared, self.scan, self.cta = shared, shared.scan, shared.cta
        self.tokens, thread = shared.config.tokens, shared.cta.thread % WARPGROUP
        self.pieces = {n: copy.Pieces(tile, thread, WARPGROUP) for n, tile in shared.first.items()}
        self.rate = code.variable("rate", f32(at(self.scan["A"], shared.head)) * LOG2_E)
        self.raw_steps = code.registers("raw_steps", 2, self.scan.dtype)

    def _window(self, name: str, chunk: Value, end: Expr) -> copy.Window:
        scan, shared, first = self.scan, self.shared, code.kept(ex.i32(chunk * self.tokens))
        grouped = name in ("B", "C")
        unit, column = (scan.group_of(shared.head), 0) if grouped else (shared.head, shared.column)
        return copy.Window(
            lambda i, j: scan.of_token(name, shared.sequence, first + i, unit, column + j),
            code.kept(end - first),
            None if grouped or scan.dim % COLUMNS == 0 else scan.dim - column,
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

    def _pair(self, chunk: Value) -> list[tuple[Expr, Expr]]:
        """This lane's two tokens, and whether each exists."""
        lane, length = self.cta.lane, self.shared.sequence.length
        tokens = [chunk * self.tokens + 2 * lane + odd for odd in (0, 1)]
        return [(t, tirx.all(lane < self.tokens // 2, t < length)) for t in tokens]

    def load_steps(self, chunk: Value) -> None:
        for raw, (t, exists) in zip(self.raw_steps, self._pair(chunk), strict=True):
            with code.when(exists):
                code.assign(
                    raw, self.scan.of_token("dt", self.shared.sequence, t, self.shared.head)
                )

    def sum_decays(self, chunk: Expr, slot: Expr) -> None:
        lane = self.cta.lane
        steps = [
            code.variable(
                "step", tirx.Select(exists, self.scan.step_size(raw, self.shared.head), f32(0))
            )
            for raw, (_, exists) in zip(self.raw_steps, self._pair(chunk), strict=True)
        ]
        upto = code.variable("upto", (steps[0] + steps[1]) * self.rate)
        for distance in (1, 2, 4, 8, 16):
            code.assign(
                upto,
                upto + tirx.Select(lane >= distance, launch.from_before(upto, distance), f32(0)),
            )
        before = tirx.Select(lane > 0, launch.from_before(upto, 1), f32(0))
        sums, last = (
            [code.variable("sum", before + steps[0] * self.rate), upto],
            launch.from_lane(upto, self.tokens // 2 - 1),
        )
        weights = [decay(last - own) * step for own, step in zip(sums, steps, strict=True)]
        with code.when(lane < self.tokens // 2):
            place = self.shared.factors(slot, lane)
            memory.store_shared(place, [*sums, *steps])
            memory.store_shared(place + FOR_CARRIER, [*map(tirx.exp2, sums), *weights])
