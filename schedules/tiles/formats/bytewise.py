"""There are many ways to write what a byte means, so an expression is tried on every byte."""

from collections.abc import Sequence

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Expr

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.axes import Axes
from tirsched.schedules.core.evaluate import evaluate
from tirsched.schedules.core.runs import is_aligned_run

BYTES = np.arange(256)


def table_of(value: Expr, load: ir.TensorLoad) -> np.ndarray | None:
    """`value` for each byte that `load` may give, if it depends on nothing else."""
    byte = tirx.Var("byte", ex.dtype_of(load))
    return _table(ex.replace_load(value, load, byte), byte)


def _table(value: Expr, byte: tirx.Var) -> np.ndarray | None:
    # Only what holds no byte is simplified: TVM's simplifier lets nothing wrap around.
    parts = ex.outermost(
        value, (Expr,), lambda n: isinstance(n.ty, ir.PrimType) and not ex.used(n, [byte])
    )
    return evaluate(ex.replace(value, Expr, {p: ex.simplify(p) for p in parts}), {byte: BYTES})


def byte_of(level: Expr, depth: Axes, meanings: Sequence[float]) -> ir.TensorLoad | None:
    """The load whose nibbles, the lower first, give `level` along `depth` by their `meanings`."""
    load, *_ = *ex.loads(level), None
    if load is None or ex.dtype_of(load) not in ("int8", "uint8"):
        return None
    if not is_aligned_run(load, depth, repeat=2):
        return None
    (axis,), byte, pair = (
        depth.extents,
        tirx.Var("byte", ex.dtype_of(load)),
        tirx.Var("pair", "int64"),
    )
    for odd in (0, 1):
        own = ex.substitute(ex.replace_load(level, load, byte), {axis: pair * 2 + odd})
        got = _table(own, byte)
        if got is None or not np.array_equal(got, np.take(meanings, BYTES >> 4 * odd & 15)):
            return None
    return load
