"""`chunk_scan`: a chunk's CB and C stay in registers while a group's heads stream past them."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules import _expr as ex
from tirsched.schedules._hardware import WARP, Gpu, ceil_div
from tirsched.schedules._ssd.problem import Problem, Rows
from tirsched.schedules._ssd.terms import LOG2_E, decay, gate, plainly_read, widened
from tirsched.schedules._tiles import code, copy, halves, launch, memory, mma, outlet, shared
from tirsched.schedules._tiles.code import Value
from tirsched.schedules._tiles.fragment import BAND, Fragment
from tirsched.schedules._tiles.order import owner_of
from tirsched.schedules._tiles.product import TileProduct
from tirsched.schedules._tiles.shared import SharedTile, tile_bytes
from tirsched.schedules._tiles.wgmma import ROWS
from tirsched.tir_kernels._indexing import at
from tirsched.tir_kernels._ssd_meaning import Scan


def _stage_bytes(problem: Problem, config: Rows) -> int:
    tiles = tile_bytes(problem.chunk + problem.state + problem.z * config.rows, config.columns)
    return tiles + max(2 * problem.chunk * 4, shared.ALIGNMENT)


def shared_bytes(problem: Problem, config: Rows) -> int:
    return (
        config.stages * _stage_bytes(problem, config) + config.threads // WARP * outlet.SLOT_BYTES
    )


def ctas_per_chunk(problem: Problem, config: Rows) -> int:
    runs = ceil_div(problem.heads // problem.groups, config.heads)
    return problem.groups * runs * (problem.chunk // config.rows)


def ctas(scan: Scan, problem: Problem, config: Rows) -> Expr:
    batch, chunks, *_ = scan["CB"].shape
    return ex.simplify(batch * chunks * ctas_per_chunk(problem, config))


class Kernel:
    def __init__(self, scan: Scan, problem: Problem, config: Rows) -> None:
        self.scan, self.problem, self.config = scan, problem, config
        self.pieces_of_head = ceil_div(scan.dim, config.columns)

    def emit(self, gpu: Gpu, ctas_per_sm: int) -> None:
        scan, problem, config = self.scan, self.problem, self.config
        count, size = ctas(scan, problem, config), shared_bytes(problem, config)
        with launch.kernel(gpu, count, config.threads, size, ctas_per_sm) as cta:
            self.cta, self.warp = cta, cta.uniform_warp()
            cta.await_previous_kernel(plainly_read(scan))
            self._locate()
            with code.when(self.first_row < self.room):
                self._run()

    def _locate(self) -> None:
        """Neighbouring CTAs take the same heads, whose x and states they then share in L2."""
        scan, config, members = self.scan, self.config, self.scan.heads // self.scan.groups
        rest, from_last = code.divide(self.cta.index, scan.chunk // config.rows)
        rest, run = code.divide(rest, ceil_div(members, config.heads))
        number, self.group = code.divide(rest, scan.groups)
        if "offsets" in scan:
            b, chunk = owner_of(
                number, scan.batch, lambda b: scan.chunk_place(scan.sequence(b), 0)[1]
            )
        else:
            b, chunk = code.divide(number, scan["CB"].shape[1])
        self.sequence = sequence = scan.sequence(b, code.kept)
        self.place, self.first_token = (
            scan.chunk_place(sequence, chunk),
            code.kept(chunk * scan.chunk),
        )
        self.tokens, self.room = (
            code.kept(end - self.first_token) for end in (sequence.length, sequence.room)
        )
        if "offsets" in scan:  # the chunks before the first sequence belong to none
            self.room = code.kept(code.select(chunk < 0, 0, self.room))
        self.first_row = scan.chunk - (from_last + 1) * config.rows
        self.first_head = self.group * members + run * config.heads
        self.items = code.kept(
            tirx.min(members - run * config.heads, config.heads) * self.pieces_of_head
        )

    def _run(self) -> None:
        scan, config, cta = self.scan, self.config, self.cta
        size = _stage_bytes(self.problem, config)
        base = cta.shared(config.stages * size, shared.ALIGNMENT)
        state_shape = (config.columns, scan.state)[:: 1 if scan.state_layout == "pn" else -1]
        self.x = SharedTile.at(base, scan.chunk, config.columns)
        self.state = SharedTile.at(self.x.base + self.x.size, *state_shape)
        self.z = SharedTile.at(
            self.state.base + self.state.size, config.rows * ("z" in scan), config.columns
        )
        self.series = self.z.base + self.z.size  # the running sums, then the steps
        slots = cta.shared(cta.threads // WARP * outlet.SLOT_BYTES, shared.ALIGNMENT)
        self.outlet = outlet.Outlet(cta, slots + self.warp * outlet.SLOT_BYTES, 1, by_tma=False)
        self.y = Fragment.empty(1, config.columns, cta.lane, self.first_row + self.warp * BAND)
        self.product = TileProduct(scan.dtype, cta.gpu.hopper)

        self.fetched = code.variable("fetched", 0)
        ring = copy.Ring(cta, config.stages, size, self._fetch, for_wgmma=cta.gpu.hopper)
        self.cb, self.c = self._load_cb(), self._load_c()
        offset = ring.next()
        with code.loop(self.items, "item", unroll=False) as item:
            head, column = self._item(item)
            self._scan(head, column, offset)
            rounded = self.y.rounded(scan.dtype, 0, 0, self.y.columns)
            ring.next()  # its fence would otherwise wait for the stores
            target = self._window("out", head, column, self.y.first_row, self.room)
            self.outlet.put(rounded, target, lambda strip: None)
        copy.wait(0)

    def _item(self, item: Expr) -> tuple[Expr, Expr]:
        """Its head, and its first column."""
        return (
            self.first_head + item // self.pieces_of_head,
            item % self.pieces_of_head * self.config.columns,
        )

    def _window(self, name: str, head: Expr, column: Expr, row: Value, end: Expr) -> copy.Window:
        scan, first = self.scan, self.first_token + row
        columns = None if scan.dim % self.config.columns == 0 else scan.dim - column
        return copy.Window(
            lambda i, j: scan.of_token(name, self.sequence, first + i, head, column + j),
            end - row,
            columns,
        )

    def _fetch(self, _: int, offset: Value) -> None:
        scan, cta, (head, column) = self.scan, self.cta, self._item(self.fetched)
        needed = tirx.min(self.tokens, self.first_row + self.config.rows)

        def load(tile: SharedTile, window: copy.Window) -> None:
            copy.Pieces(tile, cta.thread, cta.threads).load(window, offset)

        with code.when(self.fetched < self.items):
            for row in range(0, scan.chunk, self.config.rows):
                with code.when(row <= self.first_row):
                    load(
                        self.x.row_range(row, self.config.rows),
                        self._window("x", head, column, row, needed),
                    )
            # An empty chunk's state may hold anything.
            dims = code.select(self.tokens > 0, scan.dim - column, 0)
            if scan.state_layout == "pn":
                load(
                    self.state,
                    copy.Window(
                        lambda p, n: scan.incoming(*self.place, head, column + p, n), dims, None
                    ),
                )
            else:
                load(
                    self.state,
                    copy.Window(
                        lambda n, p: scan.incoming(*self.place, head, column + p, n), None, dims
                    ),
                )
            if "z" in scan:
                load(self.z, self._window("z", head, column, self.first_row, needed))
            with code.when(cta.thread < scan.chunk // 4):
                first, (b, chunk) = 4 * cta.thread, self.place
                size = tirx.min(tirx.max(needed - first, 0), 4) * 4
                for index, name in enumerate(("a", "steps")):
                    address = self.series + offset + 4 * (index * scan.chunk + first)
                    copy.start_piece(address, at(scan[name], b, head, chunk, first), size)
        code.assign(self.fetched, self.fetched + 1)

    def _load_cb(self) -> list[list[Expr]]:
        """What lies above the diagonal becomes zero here, once for all heads."""
        scan, cb = self.scan, self.scan["CB"]
        wide, first = str(cb.dtype) == "float32", code.kept(self.y.lane_column)
        rows = [code.kept(line.row) for line in self.y.lines]
        reach = [code.kept(code.select(row < self.tokens, row - first, -1)) for row in rows]
        places = _operand_places(scan.chunk)
        loaded = [
            code.registers("cb", 1 + wide, "float32" if wide else "uint32", 0) for _ in places
        ]
        for block in range(0, scan.chunk, ROWS):
            with code.when(self.y.first_row >= block):
                for registers, (half, step) in list(zip(loaded, places, strict=True))[
                    block // 4 : (block + ROWS) // 4
                ]:
                    place = at(cb, *self.place, self.group, rows[half], ex.i64(first) + step)
                    memory.load_global(registers, place)
        words = []
        for registers, (half, step) in zip(loaded, places, strict=True):
            pair = halves.pack(scan.dtype, *registers) if wide else registers[0]
            low = code.select(reach[half] >= step, pair & ex.u32(0xFFFF), ex.u32(0))
            words.append(code.variable("cb", code.select(reach[half] > step, pair, low)))
        return _in_fours(words)

    def _load_c(self) -> list[list[Expr]]:
        first, rows = code.kept(self.y.lane_column), [line.row for line in self.y.lines]
        words = code.registers("c", self.scan.state // 4, fill=0)
        for half, row in enumerate(rows):
            with code.when(row < self.tokens):
                token = code.kept(self.first_token + row)
                for word, step in zip(words[half::2], range(0, self.scan.state, 8), strict=True):
                    index = token, ex.i64(self.group), ex.i64(first) + step
                    memory.load_global([word], self.scan.of_token("C", self.sequence, *index))
        return _in_fours(words)

    def _scan(self, head: Expr, column: Expr, offset: Expr) -> None:
        scan, y, lane = self.scan, self.y, self.cta.lane
        x, series, steps = self.x.moved(offset), self.series + offset, range(y.columns // 16)
        self.product.start(y, [self.c], self.state.moved(offset), scan.state_layout == "np", False)
        later = [memory.load_shared(series + 4 * line.row, 1, "float32")[0] for line in y.lines]
        self._mix(0, self._weights(0, later, series), x, later, series)
        self.product.wait(0, y)
        if "D" in scan:
            own = mma.SliceReader(x, "a", lane, y.first_row, BAND)
            inputs = widened(scan.dtype, [own.read(step)[0] for step in steps])
            for value, skip, one in zip(
                y.registers, self._skips(head, column), inputs, strict=True
            ):
                code.assign(value, value + skip * one)
        if "z" in scan:
            z = mma.SliceReader(self.z.moved(offset), "a", lane, self.warp * BAND, BAND)
            gate(scan.dtype, y, [z.read(step)[0] for step in steps])

    def _mix(
        self, block: int, weights: list[list[Expr]], x: SharedTile, later: list[Expr], series: Expr
    ) -> None:
        """Adds blocks up to the diagonal. Each one's weights are made under the last product."""
        y, end = self.y, (block + 1) * ROWS

        def start() -> None:
            self.product.wait(0, y)
            for line, own in zip(y.lines, later, strict=True) if block == 0 else ():
                since_start = code.variable("since_start", tirx.exp(own))
                for value in line.values:
                    code.assign(value, value * since_start)
            self.product.start(y, [weights], x.row_range(block * ROWS, ROWS), b_transposed=True)

        if end == self.scan.chunk:
            return start()
        with code.when(y.first_row >= end):
            start()
            self._mix(block + 1, self._weights(block + 1, later, series), x, later, series)
        with code.otherwise():
            start()

    def _weights(self, block: int, later: list[Expr], series: Expr) -> list[list[Expr]]:
        scan, words = self.scan, []
        own = self.cb[block * ROWS // 16 : (block + 1) * ROWS // 16]
        # An opaque copy, or the compiler would keep all of CB in float32 between heads.
        values = widened(scan.dtype, [[halves.permute(w, w, 0x3210) for w in four] for four in own])
        for first in range(block * ROWS, (block + 1) * ROWS, 8):
            place = series + 4 * (first + self.cta.lane % 4 * 2)
            sums, steps = (
                memory.load_shared(place + 4 * skipped, 2, "float32") for skipped in (0, scan.chunk)
            )
            for row in later:
                pair = [
                    next(values) * steps[odd] * decay((row - sums[odd]) * LOG2_E) for odd in (0, 1)
                ]
                words.append(halves.pack(scan.dtype, *pair))
        return _in_fours(words)

    def _skips(self, head: Expr, column: Expr) -> list[Expr]:
        """D for each of the output's registers."""
        scan, y = self.scan, self.y
        if len(scan["D"].shape) == 1:
            return [code.variable("skip", scan.skip(head, 0))] * len(y.registers)
        places = (tirx.min(column + y.lane_column + step, scan.dim - 1) for step in y.column_steps)
        line = [code.variable("skip", scan.skip(head, p)) for p in places]
        return [line[index // 4 * 2 + index % 2] for index in range(len(y.registers))]


def _operand_places(columns: int) -> list[tuple[int, int]]:
    """For each word of a left operand: which of a lane's two rows, and how far to the right."""
    return [(half, step) for step in range(0, columns, 8) for half in (0, 1)]


def _in_fours(words: list[Expr]) -> list[list[Expr]]:
    return [words[first : first + 4] for first in range(0, len(words), 4)]
