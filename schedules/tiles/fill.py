"""A small kernel that fills the rows of an output which the main kernel leaves out."""

import math
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.tirx import Buffer, Expr

from tirsched.schedules.core import code
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.hardware import Gpu
from tirsched.schedules.tiles import launch
from tirsched.tir_kernels._indexing import at, clamp

_THREADS = 256


def emit_fill(
    gpu: Gpu, values: Mapping[Buffer, int | Callable[..., Expr]], offsets: Buffer | None = None
) -> None:
    """All of each tensor, or only the rows before the first of `offsets` and from the last on.

    A value may be a function of the element's indices.
    """
    with launch.kernel(gpu, gpu.sms, _THREADS, 0) as cta:
        cta.await_previous_kernel([] if offsets is None else [offsets])
        for tensor, value in values.items():
            rows, *inner = tensor.shape
            runs = [(ex.i64(0), rows)]
            if offsets is not None:
                first, last = (clamp(at(offsets, n), 0, rows) for n in (0, offsets.shape[0] - 1))
                runs = [(ex.i64(0), ex.i64(first)), (ex.i64(last), rows)]
            for start, end in runs:
                thread = ex.i64(cta.index * _THREADS + cta.thread)
                place = code.variable("place", start * math.prod(inner) + thread)
                limit = code.variable("limit", end * math.prod(inner))
                with code.repeat_while(place < limit):
                    element = _element(tensor, place)
                    code.assign(
                        element, value if isinstance(value, int) else value(*element.indices)
                    )
                    code.assign(place, place + gpu.sms * _THREADS)


def _element(tensor: Buffer, place: Expr) -> Expr:
    index: list[Expr] = []
    for size in reversed(list(tensor.shape)[1:]):
        place, index = tirx.truncdiv(place, size), [tirx.truncmod(place, size), *index]
    return at(tensor, place, *index)
