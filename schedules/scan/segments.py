"""Splits a long sequence across SMs, in two passes of one kernel.

The first runs every segment but the last, and all but the first from a state of zeros. A small
kernel then chains their final states. The second pass runs every segment but the first, from its
true state.

Mamba-2 only decays the state that enters a segment, but the delta rule multiplies it by a matrix.
The first pass finds that matrix as further rows of state, which start as the identity and get no v.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.calibration import SCAN
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.driver import stream_scratch
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.scan.problem import Carrying, Delta
from tirsched.schedules.tiles import launch, memory
from tirsched.tir_kernels._indexing import as_divisor, at, clamp
from tirsched.tir_kernels._integers import ceil_div, round_up
from tirsched.tir_kernels._scan.meaning import Scan, Sequence

_ROWS = 8  # of a state, in one of the chaining kernel's CTAs


def pieces(dim: int, state: int, config: Carrying, first_pass: bool = False) -> int:
    """The CTAs for one head's segment."""
    matrix = ceil_div(state, config.columns) * (first_pass and isinstance(config, Delta))
    return ceil_div(dim, config.columns) + matrix


def segment_count(tiles: Value, tokens: Value, config: Carrying, gpu: Gpu) -> Expr:
    """`tiles` are the first pass's CTAs for one segment of every sequence."""
    room = gpu.sms // as_divisor(ex.i64(tiles)) + 1
    count = tirx.min(tirx.min(room, ex.i64(tokens) // SCAN.least_segment), config.splits)
    return ex.simplify(tirx.Select(count < SCAN.fewest_segments, ex.i64(1), count))


@dataclass(frozen=True)
class Segments:
    scan: Scan
    config: Carrying
    count: Expr
    turn: Expr  # the pass
    states: Buffer | None = None  # at the end of each segment but the last

    @property
    def own_rows(self) -> int:
        """In `states`. After them lies a segment's decay, or its matrix."""
        return round_up(self.scan.dim, self.config.columns)

    @property
    def pieces(self) -> Expr:
        first, second = (
            pieces(self.scan.dim, self.scan.state, self.config, p) for p in (True, False)
        )
        return ex.simplify(ex.i32(code.select(self.are_unchained, first, second)))

    @property
    def are_unchained(self) -> Expr:
        return ex.simplify(tirx.all(self.count > 1, self.turn < 1))

    @property
    def at_once(self) -> Expr:
        return ex.simplify(tirx.max(self.count - 1, 1))

    @property
    def ctas(self) -> Expr:
        return ex.simplify(self.scan.batch * self.scan.heads * (self.pieces * self.at_once))

    def part(self, whole: Sequence, number: Expr) -> Sequence:
        """All but the last have whole chunks. The last also owns the rest of the padding."""
        if self.states is None:
            return whole
        tokens = self.config.tokens
        each = code.kept(
            round_up(code.divide(whole.length + self.count - 1, self.count)[0], tokens)
        )
        start = code.kept(tirx.min(number * each, whole.room))
        rest = whole.room - start
        room = tirx.Select(number < self.count - 1, tirx.min(rest, each), rest)
        parts = whole.first + start, clamp(whole.length - start, 0, each), room
        return Sequence(whole.b, *map(code.kept, parts))

    def stored(self, head: Expr, number: Value, row: Value, column: Value) -> ir.TensorLoad:
        """`head` counts through all sequences."""
        return at(self.states, head * self.at_once + number, row, column)


@contextmanager
def passes(scan: Scan, config: Carrying, gpu: Gpu) -> Iterator[Segments]:
    """The scan's kernel is emitted inside, once."""
    first = pieces(scan.dim, scan.state, config, True)
    tokens = ex.i64(scan.capacity) // (as_divisor(scan.batch) if "offsets" in scan else 1)
    count = segment_count(scan.batch * scan.heads * first, tokens, config, gpu)
    if config.splits == 1 or ex.static(count) == 1:
        yield Segments(scan, config, ex.i32(1), ex.i32(0))
        return
    count = code.on_host("segments", count)
    rows = first * config.columns + (not isinstance(config, Delta))
    items = code.on_host("states", ex.simplify(scan.batch * scan.heads * (count - 1)))
    states = blocks.buffer("states", [items, rows, scan.state], "float32")
    with stream_scratch(states), code.loop(ex.i32(tirx.min(count, 2)), "turn") as turn:
        yield (segments := Segments(scan, config, ex.i32(count), turn, states))
        with code.on_host_if(segments.are_unchained):
            _emit_chain(segments, gpu)


def _emit_chain(segments: Segments, gpu: Gpu) -> None:
    """Each segment's state takes in what was there before it. A thread has one column."""
    scan, beyond = segments.scan, segments.own_rows
    ctas = ex.simplify(scan.batch * (scan.heads * scan.dim // _ROWS))
    with launch.kernel(gpu, ctas, scan.state, 4 * _ROWS * scan.state) as cta:
        cta.await_previous_kernel([segments.states])
        (head, piece), n = code.divide(cta.index, scan.dim // _ROWS), cta.thread
        rows, shared = (
            [piece * _ROWS + row for row in range(_ROWS)],
            cta.shared(4 * _ROWS * scan.state),
        )
        values = [code.variable("state", segments.stored(head, 0, row, n)) for row in rows]
        with code.loop(segments.count - 2, "segment", unroll=False) as before:
            places = [segments.stored(head, before + 1, row, n) for row in rows]
            sums = [code.variable("sum", place) for place in places]

            def add(earlier: list[Expr], factor: Expr) -> None:
                factor = code.kept(factor)
                for total, value in zip(sums, earlier, strict=True):
                    code.assign(total, total + value * factor)

            if scan.is_delta:
                cta.sync()
                for at_row in range(0, _ROWS, 4):
                    memory.store_shared(
                        shared + 4 * (n * _ROWS + at_row), values[at_row : at_row + 4]
                    )
                cta.sync()
                with code.loop(scan.state, "m") as m:
                    fours = (shared + 4 * (m * _ROWS + row) for row in range(0, _ROWS, 4))
                    earlier = [v for four in fours for v in memory.load_shared(four, 4, "float32")]
                    add(earlier, segments.stored(head, before + 1, beyond + m, n))
            else:
                add(values, segments.stored(head, before + 1, beyond, 0))
            for place, value, total in zip(places, values, sums, strict=True):
                code.assign(value, total)
                code.assign(place, total)
