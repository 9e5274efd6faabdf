"""The fused scan's other four warps, which work around the chunk that is being carried.

While chunk `t` is carried they store chunk `t - 1`'s output, fetch a chunk into its slot, sum the
decays of chunk `t + 2`, and turn chunk `t + 1`'s C.B^T into the matrix that mixes its tokens.
"""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import ceil_div
from tirsched.schedules._ssd.problem import Fused, Problem
from tirsched.schedules._ssd.terms import LOG2_E, decay
from tirsched.schedules._tiles import code, copy, halves, launch, memory, mma
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.product import TileProduct, publish_to_products
from tirsched.schedules._tiles.shared import ALIGNMENT, SharedTile, clear_rows, tile_bytes
from tirsched.schedules._tiles.wgmma import ROWS, WARPGROUP
from tirsched.tir_kernels._indexing import at, f32
from tirsched.tir_kernels._ssd_meaning import Scan

COLUMNS = 64  # of a head, in one CTA
LEAD = 2  # rounds before the first chunk can be carried
# Two tokens' factors: their running sums and steps, then their decays and weights in the state.
_PAIR_BYTES, FOR_CARRIER = 32, 16


def _widths(problem: Problem) -> dict[str, int]:
    return {"x": COLUMNS, "B": problem.state, "C": problem.state} | (
        {"z": COLUMNS} if problem.z else {}
    )


def shared_bytes(problem: Problem, config: Fused) -> int:
    stage = (
        tile_bytes(config.tokens, sum(_widths(problem).values())) + config.tokens // 2 * _PAIR_BYTES
    )
    return config.stages * stage + 2 * tile_bytes(config.tokens, config.tokens)


class Shared:
    """What both roles know: the CTA's sequence and head, and where each thing lies."""

    def __init__(self, scan: Scan, problem: Problem, config: Fused, cta: launch.Cta) -> None:
        self.scan, self.config, self.cta, tokens = scan, config, cta, config.tokens
        rest, piece = code.divide(cta.index, ceil_div(scan.dim, COLUMNS))
        b, self.head = code.divide(rest, scan.heads)
        self.column, self.sequence = piece * COLUMNS, scan.sequence(b, code.kept)
        self.chunks = code.kept(ceil_div(self.sequence.length, tokens))

        def tiles(count: int, width: int) -> SharedTile:
            alignment = min(ALIGNMENT, tile_bytes(tokens, width))
            return SharedTile.at(
                cta.shared(count * tile_bytes(tokens, width), alignment), tokens, width
            )

        self.first = {name: tiles(config.stages, width) for name, width in _widths(problem).items()}
        self._mixtures = tiles(2, tokens)
        self._factors = cta.shared(config.stages * tokens // 2 * _PAIR_BYTES)

    def tile(self, name: str, slot: Value) -> SharedTile:
        return self.first[name].moved(slot * self.first[name].size)

    def mixture(self, chunk: Value) -> SharedTile:
        return self._mixtures.moved(chunk % 2 * self._mixtures.size)

    def factors(self, slot: Expr, pair: Value) -> Expr:
        return self._factors + (slot * (self.config.tokens // 2) + pair) * _PAIR_BYTES

    def after(self, slot: Expr) -> Expr:
        return code.select(slot == self.config.stages - 1, 0, slot + 1)

    def meet(self) -> None:
        launch.sync_threads(1, self.config.threads)


class Preparer:
    def __init__(self, shared: Shared, warp: Expr) -> None:
        self.shared, self.scan, self.cta, self.warp = shared, shared.scan, shared.cta, warp
        self.tokens, self.stages = shared.config.tokens, shared.config.stages
        self.pieces = {
            n: copy.Pieces(tile, self.cta.thread, WARPGROUP) for n, tile in shared.first.items()
        }
        self.product = TileProduct(self.scan.dtype, self.cta.gpu.hopper and self.tokens == ROWS)
        self.cb = Fragment.empty(1, self.tokens, self.cta.lane, warp * BAND)
        self.rate = code.variable("rate", f32(at(self.scan["A"], shared.head)) * LOG2_E)
        self.raw_steps = code.registers("raw_steps", 2, self.scan.dtype)

    def run(self) -> None:
        shared, stages = self.shared, self.stages
        self._load_steps(0)
        for chunk in range(stages - 1 - LEAD):
            self._fetch(chunk, chunk)
        for chunk in (0, 1):  # what lies above the diagonal is never written again
            clear_rows(shared.mixture(chunk), ex.i32(0), self.cta.thread, WARPGROUP)
        launch.sync_threads(2, WARPGROUP)
        free, mixed = (code.variable("slot", at % stages) for at in (-LEAD - 1, -LEAD + 1))
        with code.loop(shared.chunks + LEAD, "round", unroll=False) as index:
            t, has_rows = index - LEAD, self.tokens == ROWS or self.warp < self.tokens // BAND
            with code.when(has_rows):
                self.product.start(
                    self.cb, shared.tile("C", mixed), shared.tile("B", mixed), accumulate=False
                )
            self._store(t - 1, free)
            self._fetch(t + stages - 1, free)
            following = code.variable("following", shared.after(mixed))
            with code.when(self.warp < 1):  # it has the least to mix
                self._sum_decays(t + 2, following)
                self._load_steps(t + 3)
            self.product.wait(0, self.cb)
            with code.when(has_rows):
                self._mix(t + 1, mixed)
            copy.wait(stages - 3)
            publish_to_products(self.cta.gpu.hopper)
            shared.meet()
            code.assign(free, shared.after(free))
            code.assign(mixed, following)
        copy.wait(0)
        self._store(shared.chunks - 1, free)
        self._clear_padding()

    def _window(self, name: str, chunk: Value, end: Expr) -> copy.Window:
        scan, shared, first = self.scan, self.shared, code.kept(ex.i32(chunk * self.tokens))
        grouped = name in ("B", "C")
        unit, column = (scan.group_of(shared.head), 0) if grouped else (shared.head, shared.column)
        return copy.Window(
            lambda i, j: scan.of_token(name, shared.sequence, first + i, unit, column + j),
            code.kept(end - first),
            None if grouped or scan.dim % COLUMNS == 0 else scan.dim - column,
        )

    def _fetch(self, chunk: Value, slot: Value) -> None:
        for name, pieces in self.pieces.items():
            pieces.load(
                self._window(name, chunk, self.shared.sequence.length), slot * pieces.tile.size
            )
        copy.commit()

    def _store(self, chunk: Expr, slot: Expr) -> None:
        """Each thread stores the very pieces that it will then refill."""
        pieces = self.pieces["x"]
        with code.when(chunk >= 0):
            pieces.store(
                self._window("out", chunk, self.shared.sequence.room), slot * pieces.tile.size
            )

    def _clear_padding(self) -> None:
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

    def _load_steps(self, chunk: Value) -> None:
        for raw, (t, exists) in zip(self.raw_steps, self._pair(chunk), strict=True):
            with code.when(exists):
                code.assign(
                    raw, self.scan.of_token("dt", self.shared.sequence, t, self.shared.head)
                )

    def _sum_decays(self, chunk: Expr, slot: Expr) -> None:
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
        weights = [decay(last, own) * step for own, step in zip(sums, steps, strict=True)]
        with code.when(lane < self.tokens // 2):
            place = self.shared.factors(slot, lane)
            memory.store_shared(place, [*sums, *steps])
            memory.store_shared(place + FOR_CARRIER, [*map(tirx.exp2, sums), *weights])

    def _mix(self, chunk: Expr, slot: Expr) -> None:
        shared, cb, lane = self.shared, self.cb, self.cta.lane
        target = mma.SliceReader(shared.mixture(chunk + 2), "a", lane, cb.first_row, BAND)
        rows = [line.row for line in cb.lines]
        later = [
            memory.load_shared(shared.factors(slot, r // 2) + r % 2 * 4, 1, "float32")[0]
            for r in rows
        ]
        for step in range(self.tokens // 16):
            with code.when(step <= self.warp):
                words = []
                for block in (2 * step, 2 * step + 1):
                    four = memory.load_shared(
                        shared.factors(slot, 4 * block + lane % 4), 4, "float32"
                    )
                    values = []
                    for index, value in enumerate(cb.block(0, block)):
                        half, odd = divmod(index, 2)
                        weight = value * four[2 + odd] * decay(later[half], four[odd])
                        values.append(
                            tirx.Select(
                                cb.lane_column + (8 * block + odd) <= rows[half], weight, f32(0)
                            )
                        )
                    words += [halves.pack(self.scan.dtype, *values[at : at + 2]) for at in (0, 2)]
                target.write(step, words, self.cta.gpu.hopper)
