"""The cache's inline rotary mode: a first kernel rotates the queries and the keys into scratch.

The mode is known only at run time. Attention's kernels serve both, as the host points them at the
scratch or at the tensors themselves.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import tvm
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.driver import scratch_or
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.scheduler import owner_of
from tirsched.tir_kernels._attention.cache import CacheAttention
from tirsched.tir_kernels._attention.keys import CachePages, Row
from tirsched.tir_kernels._indexing import at

_THREADS, _CTAS_PER_SM = 256, 8
_COLUMNS = 4  # that a thread takes of each half of a head


@contextmanager
def rotated(attention: CacheAttention, gpu: Gpu) -> Iterator[CacheAttention]:
    """`attention` over queries and keys that need no rotation."""
    rotates, keys = attention.rotates, attention.keys
    with ExitStack() as scopes:
        tensors = {"q": scopes.enter_context(scratch_or(attention["q"], rotates))}
        if isinstance(keys, CachePages):  # a page for each entry, with room for unused values
            entries = attention["table"].shape[0]
            tensors["key_pages"] = scopes.enter_context(
                scratch_or(attention["pages"], rotates, entries)
            )
        else:
            tensors["k"] = scopes.enter_context(scratch_or(attention["k"], rotates))
        result = attention.with_tensors(**tensors)
        with code.on_host_if(rotates):
            _emit_rotation(attention, result, gpu)
        yield result


def _emit_rotation(source: CacheAttention, target: CacheAttention, gpu: Gpu) -> None:
    """A thread takes some columns of all of a token's heads, which share their angles."""
    keys, across, ctas = source.keys, source.dim // 2 // _COLUMNS, gpu.sms * _CTAS_PER_SM
    slots = keys.slots if isinstance(keys, CachePages) else 1
    queries, lists = (
        source["q"].shape[0],
        [t for t in source.tensors.values() if t.dtype == "int32"],
    )
    with launch.kernel(gpu, ctas, _THREADS, 0) as cta:
        cta.await_previous_kernel(lists)
        unit = code.variable("unit", ex.i64(cta.index * _THREADS + cta.thread))
        column = code.variable("column", 0)
        with code.repeat_while(unit < (queries + source.capacity) * across):
            token = kept(tirx.truncdiv(unit, across))
            code.assign(column, unit - token * across)
            with code.when(token < queries):
                rows = (partial(_query, one, token) for one in (source, target))
                _rotate(source, at(source["q_positions"], token), column, source.heads, *rows)
            with code.otherwise():
                b, j = owner_of(
                    kept(ex.i32(token - queries)),
                    source.batch,
                    lambda b: source.sequence(b).first_key * slots,
                )
                sequence = source.sequence(b, kept)
                with code.when(tirx.all(j >= 0, j < sequence.keys)):
                    rows = (partial(one.keys.row, "k", sequence, j) for one in (source, target))
                    _rotate(source, source.key_position(sequence, j), column, keys.heads, *rows)
            code.assign(unit, unit + ctas * _THREADS)


def _query(attention: CacheAttention, token: Expr, head: Expr) -> Row:
    return partial(at, attention["q"], token, head)


def _rotate(
    attention: CacheAttention,
    position: Expr,
    piece: Expr,
    heads: int,
    source: Callable[[Expr], Row],
    target: Callable[[Expr], Row],
) -> None:
    half, dtype, first = attention.dim // 2, attention.dtype, piece * _COLUMNS
    turns = _turns(attention, kept(position), first)
    with code.loop(heads, "head") as head:
        sides = [code.registers("side", _COLUMNS // 2) for _ in range(2)]
        for side, words in enumerate(sides):
            memory.load_global(words, source(head)(first + side * half))
        for side in (0, 1):
            values = [
                attention.rotated(
                    halves.unpack(dtype, sides[side][d // 2], d % 2),
                    halves.unpack(dtype, sides[1 - side][d // 2], d % 2),
                    side == 0,
                    *turns[side * _COLUMNS + d],
                )
                for d in range(_COLUMNS)
            ]
            words = [*map(halves.join, values[::2], values[1::2])]
            memory.store_global(target(head)(first + side * half), words)


def _turns(attention: CacheAttention, position: Expr, first: Expr) -> list[list[Expr]]:
    """For a thread's columns in each half. Most scalings give both halves the same."""
    d, half, analyzer = blocks.index_var("d"), attention.dim // 2, tvm.sym.Analyzer()
    analyzer.bind(d, ir.Range.from_min_extent(ex.i64(0), ex.i64(half)))
    low, high = (
        ex.rewrite(attention.turn(position, d + start), tirx.FloorMod, analyzer.simplify)
        for start in (0, half)
    )

    def held(turn: list[Expr]) -> list[list[Expr]]:
        places = ({d: ex.i64(first + column)} for column in range(_COLUMNS))
        return [[kept(accurate(ex.substitute(f, place))) for f in turn] for place in places]

    return held(low) * 2 if ex.same(low, high) else held(low) + held(high)
