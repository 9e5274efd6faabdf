"""A first kernel writes the new keys and values into the cache."""

from tvm import tirx

from tirsched.schedules import _blocks as blocks
from tirsched.schedules._attention.feed import plainly_read
from tirsched.schedules._attention.work import Work
from tirsched.schedules._hardware import Gpu
from tirsched.schedules._tiles import code, launch, memory
from tirsched.schedules._tiles.code import kept
from tirsched.schedules._tiles.copy import PIECE
from tirsched.tir_kernels._attention_meaning import Attention, Row

_THREADS = 128


def emit_append(attention: Attention, gpu: Gpu) -> None:
    """A CTA takes a tile of one query with all its heads."""
    work, across = Work(attention, attention.heads, attention.heads), attention.dim // PIECE
    pieces = attention.kv_heads * across
    with launch.kernel(gpu, work.count, _THREADS, 0) as cta:
        cta.await_previous_kernel(plainly_read(attention))
        sequence, query = work.numbered(cta.index)
        with (
            code.when(tirx.all(query >= 0, query < sequence.queries)),
            code.loop(-(-pieces // _THREADS), "turn") as turn,
        ):
            piece = kept(turn * _THREADS + cta.thread)

            def copy_piece(target: Row, source: Row) -> tirx.Stmt:
                with code.recording() as statements:
                    words = code.registers("piece", 4)
                    memory.load_global(words, source(piece % across * PIECE))
                    memory.store_global(target(piece % across * PIECE), words)
                return blocks.sequence(statements)

            with code.when(piece < pieces):
                code.emit(attention.append(sequence, query, piece // across, copy_piece))
