"""A first kernel brings an operand into rows that the copy engines can read.

That serves one whose columns are strided or ragged, or that is worked out, as rotated keys are.
"""

import math

from tvm import tirx
from tvm.tirx import Buffer

from tirsched.schedules.analysis.attention.places import BATCH, COLUMN, HEAD, QUERY
from tirsched.schedules.analysis.attention.views import PIECE, View
from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.code import kept
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import halves, launch, memory
from tirsched.tir_kernels._indexing import as_divisor

_THREADS, _CTAS_PER_SM = 256, 8


def emit_copy(view: View, target: Buffer, gpu: Gpu) -> None:
    """A thread writes 16 bytes. Neighbours take neighbouring rows, where those lie side by side."""
    batch, rows, heads, columns = target.shape
    by_rows = ex.used([load.indices[-1:] for load in ex.loads(view.element)], [QUERY])
    inner = {HEAD: heads, COLUMN: columns // PIECE}
    extents = (
        {BATCH: batch, **inner, QUERY: rows} if by_rows else {BATCH: batch, QUERY: rows, **inner}
    )
    element, ctas = view.ranges.for_gpu(view.element, rounded=True), gpu.sms * _CTAS_PER_SM
    with launch.kernel(gpu, ctas, _THREADS, 0) as cta:
        cta.await_previous_kernel(ex.buffers_of(element))
        piece = code.variable("piece", ex.i64(cta.index * _THREADS + cta.thread))
        with code.repeat_while(piece < math.prod(extents.values())):
            place, rest = {}, piece
            for axis, extent in reversed(extents.items()):
                size = ex.static(extent) or as_divisor(extent)
                place[axis], rest = kept(tirx.truncmod(rest, size)), kept(tirx.truncdiv(rest, size))
            values, first = [], place[COLUMN] * PIECE
            for column in (first + at for at in range(PIECE)):
                value = ex.substitute(element, place | {COLUMN: column})
                zero = ex.cast(ex.dtype_of(value), 0)
                ragged = int(view.shape[-1]) % PIECE
                values.append(
                    tirx.if_then_else(column < view.shape[-1], value, zero) if ragged else value
                )
            words = [*map(halves.join, values[::2], values[1::2])]
            memory.store_global(target[place[BATCH], place[QUERY], place[HEAD], first], words)
            code.assign(piece, piece + ctas * _THREADS)
