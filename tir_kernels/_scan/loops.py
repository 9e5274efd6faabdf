"""The five stages of Mamba-2's scan, and its one-token step, as plain loops."""

import dataclasses
from collections.abc import Callable

from tvm import ir, tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._indexing import at, clamp, f32
from tirsched.tir_kernels._loops import assign, clear, each, function, grid, in_order, scratch, when
from tirsched.tir_kernels._scan.meaning import Scan, Sequence
from tirsched.tir_kernels._scan.tensors import between_stages
from tirsched.tir_kernels._tensors import Declared

STAGES = ("cumsum", "chunk_state", "state_passing", "cb", "chunk_scan")


def stage_loops(stage: str, declared: Declared) -> tirx.PrimFunc:
    """One of `STAGES`, or "ssd_step"."""
    running = scratch("total", 1)
    body = getattr(Stages(Scan.of(stage, declared), running[0]), stage)()
    return function(list(declared.tensors.values()), [running], body)


def whole_loops(declared: Declared) -> tirx.PrimFunc:
    scan, running = Scan.of("ssd", declared), scratch("total", 1)
    between = {
        one.name: declared.declare(one._replace(dtype="float32"))
        for one in between_stages("ssd", declared.arguments)
    }
    stages = Stages(dataclasses.replace(scan, tensors=scan.tensors | between), running[0])
    body = in_order(*(getattr(stages, stage)() for stage in STAGES))
    return function(list(scan.tensors.values()), [running, *between.values()], body)


class Stages:
    """`a` is the running sum of `dt * A` within a chunk, and `steps` the processed `dt`."""

    def __init__(self, scan: Scan, total: ir.TensorLoad) -> None:
        self.scan, self.total = scan, total

    def _per_chunk(self, counts: list[int], body: Callable[..., Stmt]) -> Stmt:
        def for_sequence(b: Expr) -> Stmt:
            sequence = self.scan.sequence(b)
            return grid([self._chunks(sequence), *counts], lambda *index: body(sequence, *index))

        return each("b", self.scan.batch, for_sequence)

    def _chunks(self, sequence: Sequence) -> Expr:
        return (sequence.room + self.scan.chunk - 1) // self.scan.chunk

    def _tokens(self, sequence: Sequence, c: Expr) -> Expr:
        return clamp(sequence.length - c * self.scan.chunk, 0, self.scan.chunk)

    def _token(self, name: str, sequence: Sequence, c: Expr, i: Expr, *rest: Expr) -> Expr:
        return f32(self.scan.of_token(name, sequence, c * self.scan.chunk + i, *rest))

    def _series(self, name: str, sequence: Sequence, c: Expr, h: Expr, i: Expr | int) -> Expr:
        b, c = self.scan.chunk_place(sequence, c)
        return at(self.scan[name], b, h, c, i)

    def _add(self, count: Expr | int, term: Callable[[Expr], Expr]) -> Stmt:
        return each("k", count, lambda k: assign(self.total, self.total + term(k)))

    def _store(self, target: ir.TensorLoad) -> Stmt:
        return assign(target, self.total.astype(target.source.dtype))

    def cumsum(self) -> Stmt:
        scan, total = self.scan, self.total

        def token(sequence: Sequence, c: Expr, h: Expr, i: Expr) -> Stmt:
            dt = self._series("steps", sequence, c, h, i)
            step = scan.step_size(self._token("dt", sequence, c, i, h), h)
            return in_order(
                assign(dt, tirx.if_then_else(i < self._tokens(sequence, c), step, f32(0))),
                assign(total, tirx.Select(i > 0, total, f32(0)) + dt * f32(at(scan["A"], h))),
                self._store(self._series("a", sequence, c, h, i)),
            )

        return self._per_chunk([scan.heads, scan.chunk], token)

    def chunk_state(self) -> Stmt:
        scan = self.scan

        def element(sequence: Sequence, c: Expr, h: Expr, p: Expr, n: Expr) -> Stmt:
            def term(j: Expr) -> Expr:
                last, own = (self._series("a", sequence, c, h, i) for i in (scan.chunk - 1, j))
                weight = _decay(last, own) * self._series("steps", sequence, c, h, j)
                x = self._token("x", sequence, c, j, h, p)
                return weight * x * self._token("B", sequence, c, j, scan.group_of(h), n)

            target = at(scan["own_states"], *scan.chunk_place(sequence, c), h, p, n)
            summed = self._add(self._tokens(sequence, c), term)
            return in_order(assign(self.total, f32(0)), summed, self._store(target))

        return self._per_chunk([scan.heads, scan.dim, scan.state], element)

    def state_passing(self) -> Stmt:
        scan, total = self.scan, self.total

        def element(b: Expr, h: Expr, p: Expr, n: Expr) -> Stmt:
            sequence = scan.sequence(b)

            def pass_on(c: Expr) -> Stmt:
                place = scan.chunk_place(sequence, c)
                kept = tirx.exp(self._series("a", sequence, c, h, scan.chunk - 1))
                own = at(scan["own_states"], *place, h, p, n)
                incoming = self._store(scan.incoming(*place, h, p, n))
                return in_order(incoming, assign(total, total * kept + own))

            start = at(scan["initial_states"], b, h, p, n) if "initial_states" in scan else 0
            steps = [assign(total, f32(start)), each("c", self._chunks(sequence), pass_on)]
            if "final_states" in scan:
                steps.append(self._store(at(scan["final_states"], b, h, p, n)))
            return in_order(*steps)

        return grid([scan.batch, scan.heads, scan.dim, scan.state], element)

    def cb(self) -> Stmt:
        scan = self.scan

        def element(sequence: Sequence, c: Expr, g: Expr, i: Expr, j: Expr) -> Stmt:
            def term(n: Expr) -> Expr:
                return self._token("C", sequence, c, i, g, n) * self._token(
                    "B", sequence, c, j, g, n
                )

            return in_order(
                assign(self.total, f32(0)),
                when(tirx.max(i, j) < self._tokens(sequence, c), self._add(scan.state, term)),
                self._store(at(scan["CB"], *scan.chunk_place(sequence, c), g, i, j)),
            )

        return self._per_chunk([scan.groups, scan.chunk, scan.chunk], element)

    def chunk_scan(self) -> Stmt:
        scan, total = self.scan, self.total

        def element(sequence: Sequence, c: Expr, i: Expr, h: Expr, p: Expr) -> Stmt:
            place, g, t = scan.chunk_place(sequence, c), scan.group_of(h), c * scan.chunk + i
            a, out = self._series("a", sequence, c, h, i), scan.of_token("out", sequence, t, h, p)

            def from_state(n: Expr) -> Expr:
                return self._token("C", sequence, c, i, g, n) * f32(scan.incoming(*place, h, p, n))

            def from_token(j: Expr) -> Expr:
                weight = _decay(a, self._series("a", sequence, c, h, j))
                weight *= f32(at(scan["CB"], *place, g, i, j)) * self._series(
                    "steps", sequence, c, h, j
                )
                return weight * self._token("x", sequence, c, j, h, p)

            computed = in_order(
                assign(total, f32(0)),
                self._add(scan.state, from_state),
                assign(total, total * tirx.exp(a)),
                self._add(i + 1, from_token),
                assign(out, scan.finished(total, sequence, t, h, p)),
            )
            padding = when(t < sequence.room, assign(out, tirx.const(0, scan.dtype)))
            return tirx.IfThenElse(t < sequence.length, computed, padding)

        rows = self._per_chunk([scan.chunk, scan.heads, scan.dim], element)
        return in_order(clear(scan["out"]), rows) if scan.zeroed else rows

    def ssd_step(self) -> Stmt:
        scan, total = self.scan, self.total

        def row(b: Expr, h: Expr, p: Expr) -> Stmt:
            sequence = scan.sequence(b)
            dt = scan.step_size(scan.of_token("dt", sequence, 0, h), h)
            x, kept = (
                f32(scan.of_token("x", sequence, 0, h, p)),
                tirx.exp(dt * f32(at(scan["A"], h))),
            )

            def element(n: Expr) -> Stmt:
                b_n, c_n = (
                    f32(scan.of_token(name, sequence, 0, scan.group_of(h), n)) for name in "BC"
                )
                state = at(scan["state"], scan.slot(b), h, p, n)
                new = f32(state) * kept + dt * x * b_n
                return in_order(
                    assign(total, total + new * c_n), assign(state, new.astype(state.source.dtype))
                )

            out = scan.of_token("out", sequence, 0, h, p)
            result = assign(out, scan.finished(total, sequence, 0, h, p))
            steps = in_order(assign(total, f32(0)), each("n", scan.state, element), result)
            nothing = assign(out, tirx.const(0, scan.dtype))
            return tirx.IfThenElse(scan.has_state(b), steps, nothing) if "slots" in scan else steps

        return grid([scan.batch, scan.heads, scan.dim], row)


def _decay(later: Expr, earlier: Expr) -> Expr:
    """Rounding must not turn a decay into growth."""
    return tirx.exp(tirx.min(later - earlier, f32(0)))
