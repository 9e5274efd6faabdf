"""The kernels around the tiles: one sorts the pairs by expert, and one sums a token's results."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import Value
from tirsched.schedules.core.hardware import WARP, Gpu
from tirsched.schedules.moe.description import Layer
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.operands import widened
from tirsched.schedules.tiles.shuffles import sums_before
from tirsched.tir_kernels._indexing import at
from tirsched.tir_kernels._integers import ceil_div

_SORT_THREADS, _IDS_IN_FLIGHT, _SUM_THREADS, _ROWS_IN_FLIGHT = 1024, 8, 128, 8


def emit_sort(layer: Layer, gpu: Gpu) -> None:
    """Each CTA counts all ids, and places its own part of them, so that none waits for another.

    The order among an expert's rows varies, but no row's result depends on its place.
    """
    pairs, each = ex.i32(layer.pairs), ceil_div(layer.up.experts, WARP)
    ctas = ex.simplify(tirx.min(ceil_div(layer.pairs, _SORT_THREADS), gpu.sms))
    with launch.kernel(gpu, ctas, _SORT_THREADS, 4 * each * WARP) as cta:
        counts, part = cta.shared(4 * each * WARP), code.kept(ceil_div(pairs, ex.i32(ctas)))
        first, end = (code.kept(tirx.min((cta.index + n) * part, pairs)) for n in (0, 1))

        def expert_of(pair: Expr) -> Expr:
            return at(layer["ids"], pair // layer.top_k, pair % layer.top_k)

        def count(expert: Expr) -> Expr:
            return code.computed("atom.shared.add.s32", "int32", ex.u32(counts + 4 * expert), 1)

        def count_all(start: Value, stop: Expr) -> None:
            with _strided(cta, start, stop, _IDS_IN_FLIGHT) as pair:
                own = [pair + turn * _SORT_THREADS for turn in range(_IDS_IN_FLIGHT)]
                ids = [code.kept(tirx.if_then_else(p < stop, expert_of(p), -1)) for p in own]
                for expert in ids:
                    with code.when(layer.is_expert(expert)):
                        count(expert)
            cta.sync()

        with code.when(cta.thread < each * WARP):
            memory.store_shared(counts + 4 * cta.thread, [ex.u32(0)])
        cta.await_previous_kernel(layer.tensors.values())
        cta.sync()
        count_all(0, first)
        with _strided(cta, first, end) as pair:
            expert, rank = code.kept(expert_of(pair)), code.variable("rank", -1)
            with code.when(layer.is_expert(expert)):
                code.assign(rank, count(expert))
            _put(layer, "places", pair, rank)
        cta.sync()
        count_all(end, pairs)
        with code.when(cta.thread < WARP):
            own = [cta.lane * each + index for index in range(each + 1)]
            totals = [memory.load_shared(counts + 4 * e, 1, "int32")[0] for e in own[:-1]]
            for index, start in enumerate(sums_before(totals, cta.lane)):
                if index < each:
                    memory.store_shared(counts + 4 * own[index], [start])
                last = tirx.all(cta.index < 1, own[index] <= layer.up.experts)
                with code.when(last if index < each else tirx.all(last, cta.lane == WARP - 1)):
                    _put(layer, "starts", own[index], start)
        cta.sync()
        with _strided(cta, first, end) as pair:
            expert = code.kept(expert_of(pair))
            with code.when(layer.is_expert(expert)):
                (start,) = memory.load_shared(counts + 4 * expert, 1, "int32")
                place = code.kept(start + layer.number("places", pair))
                _put(layer, "places", pair, place)
                _put(layer, "tokens", place, code.kept(pair // layer.top_k))


@contextmanager
def _strided(cta: launch.Cta, first: Value, end: Expr, turns: int = 1) -> Iterator[Expr]:
    pair = code.variable("pair", first + cta.thread)
    with code.repeat_while(pair < end):
        yield pair
        code.assign(pair, pair + turns * cta.threads)


def _put(layer: Layer, part: str, index: Expr, number: Expr) -> None:
    code.assign(layer.word(part, index), tirx.reinterpret("float32", number))


def sum_ctas(layer: Layer) -> Expr:
    return ex.simplify(layer.tokens * ceil_div(layer.down.n, 8 * _SUM_THREADS))


def emit_sum(layer: Layer, gpu: Gpu) -> None:
    """In float32, and in the order of a token's ids."""
    dtype, width = layer.down.dtype, layer.down.n
    with launch.kernel(gpu, sum_ctas(layer), _SUM_THREADS, 0) as cta:
        cta.await_previous_kernel(layer.tensors.values())
        token, piece = code.divide(cta.index, ceil_div(width, 8 * _SUM_THREADS))
        column = code.kept((piece * _SUM_THREADS + cta.thread) * 8)
        with code.when(column < width):
            sums = code.registers("sums", 8, "float32", 0.0)
            for first in range(0, layer.top_k, _ROWS_IN_FLIGHT):
                slots = range(first, min(first + _ROWS_IN_FLIGHT, layer.top_k))
                places = [code.kept(layer.number("places", token * layer.top_k + s)) for s in slots]
                gates = [code.kept(at(layer["gates"], token, slot)) for slot in slots]
                rows = [code.registers("results", 4, fill=0) for _ in slots]
                for place, words in zip(places, rows, strict=True):
                    with code.when(place >= 0):
                        memory.load_global(words, layer.results(place, column), streaming=True)
                for place, gate, words in zip(places, gates, rows, strict=True):
                    factor = code.kept(tirx.Select(place >= 0, gate, 0.0))
                    for total, value in zip(sums, widened(dtype, [words]), strict=True):
                        code.assign(total, total + factor * value)
            words = [halves.pack(dtype, *sums[index : index + 2]) for index in range(0, 8, 2)]
            memory.store_global(at(layer["out"], token, column), words)
