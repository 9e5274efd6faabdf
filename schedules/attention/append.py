"""A first kernel writes the new keys and values into the cache."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.attention.description import Variant
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import accurate
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.schedules.tiles.cp_async import PIECE
from tirsched.tir_kernels._attention.keys import Row
from tirsched.tir_kernels._attention.operands import Operands
from tirsched.tir_kernels._indexing import Keep

_THREADS = 128


def emit_append(attention: Operands, variant: Variant, gpu: Gpu) -> None:
    """A CTA takes a tile of one query with all its heads."""
    scheduler = TileScheduler(attention, variant, attention.heads, attention.heads)
    across = max(attention.dim, attention.v_dim) // PIECE
    pieces = attention.keys.heads * across
    with launch.kernel(gpu, scheduler.count, _THREADS, 0) as cta:
        cta.await_previous_kernel(scheduler.plainly_read)
        sequence, query = scheduler.numbered(cta.index)
        with (
            code.when(tirx.all(query >= 0, query < sequence.queries)),
            code.loop(-(-pieces // _THREADS), "turn") as turn,
        ):
            piece = kept(turn * _THREADS + cta.thread)

            def copy_piece(target: Row, source: Row, stored: Keep) -> tirx.Stmt:
                column, size = piece % across * PIECE, int(source(0).source.shape[-1])
                with (
                    code.recording() as statements,
                    code.when(size == across * PIECE or column < size),
                ):
                    words = code.registers("piece", 4)
                    memory.load_global(words, source(column))
                    if attention.keys.item_bytes == 1:
                        words = _quantised(words, attention.dtype, stored)
                    memory.store_global(target(column), words)
                return blocks.sequence(statements)

            with code.when(piece < pieces):
                code.emit(attention.append(sequence, query, piece // across, copy_piece))


def _quantised(pairs: list[Expr], dtype: str, stored: Keep) -> list[Expr]:
    words = code.registers("bytes", len(pairs) // 2, fill=0)
    for at in range(PIECE):
        (byte,) = stored(halves.unpack(dtype, pairs[at // 2], at % 2)).args
        quotient = ex.find(byte, tirx.Div)[0]
        byte = ex.replace(byte, tirx.Div, {quotient: kept(accurate(quotient))})
        code.assign(words[at // 4], words[at // 4] | ex.u32(byte) << ex.u32(at % 4 * 8))
    return words
