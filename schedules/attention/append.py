"""A first kernel writes the new keys and values into the cache."""

from tvm import tirx

from tirsched.schedules.attention.producer import plainly_read
from tirsched.schedules.attention.scheduler import TileScheduler
from tirsched.schedules.core import blocks, code
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import launch, memory
from tirsched.schedules.tiles.cp_async import PIECE
from tirsched.tir_kernels._attention.keys import Row
from tirsched.tir_kernels._attention.meaning import Attention

_THREADS = 128


def emit_append(attention: Attention, gpu: Gpu) -> None:
    """A CTA takes a tile of one query with all its heads."""
    scheduler, across = (
        TileScheduler(attention, attention.heads, attention.heads),
        attention.dim // PIECE,
    )
    pieces = attention.keys.heads * across
    with launch.kernel(gpu, scheduler.count, _THREADS, 0) as cta:
        cta.await_previous_kernel(plainly_read(attention))
        sequence, query = scheduler.numbered(cta.index)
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
