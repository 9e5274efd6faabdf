"""A reduction over the threads that share a row."""

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.core import code
from tirsched.schedules.core.hardware import WARP
from tirsched.schedules.tiles import launch, memory, shuffles


def across_threads(cta: launch.Cta, own: Expr, threads: int, combine: type, start: Expr) -> Expr:
    """`threads` is a power of two up to a warp, or the whole CTA. Each warp needs a word."""
    result = shuffles.across_lanes(own, min(threads, WARP), combine)
    if (warps := threads // WARP) <= 1:
        return result
    table = cta.shared(4 * warps, 4)
    with code.when(cta.lane < 1):
        memory.store_shared(table + 4 * cta.warp, [result])
    cta.sync()
    (theirs,) = memory.load_shared(table + 4 * tirx.min(cta.lane, warps - 1), 1, "float32")
    folded = code.variable("folded", code.select(cta.lane < warps, theirs, start))
    return shuffles.across_lanes(folded, WARP, combine)
