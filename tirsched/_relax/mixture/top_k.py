"""Recognises a row's largest values and their places, perhaps with a softmax over those."""

from typing import Any

import numpy as np
from tvm import ir, tirx

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require
from tirsched.schedules.core.probe import on_cpu

_FOREIGN = "it has a top-k's tensors, but computes something else"
_ROWS = 1100  # more than a CTA has threads


def arguments_of(func: tirx.PrimFunc) -> dict[str, Any] | None:
    """Those of `TOP_K`, if it has that kernel's tensors."""
    if [len(getattr(one, "shape", ())) for one in func.params] != [2, 2, 2]:
        return None
    x, values, ids = func.params
    alike = ex.same(values.shape, ids.shape) and ex.same(x.shape[0], ids.shape[0])
    if not alike or (values.dtype, ids.dtype) != (x.dtype, "int32"):
        return None
    experts, top_k = (ex.static(one.shape[1]) for one in (x, ids))
    return {"experts": experts, "top_k": top_k, "dtype": str(x.dtype)}


def takes_softmax(func: tirx.PrimFunc) -> bool:
    """It may only compare values with each other. So no value is special, and samples tell all."""
    x, values, _ = func.params
    constants = [one.value for one in ex.find(func.body, tirx.FloatImm)]
    comparisons = [branch.condition for branch in ex.find(func.body, tirx.IfThenElse)]
    require(
        all(one <= tirx.min_value(str(x.dtype)).value for one in constants)
        and all(isinstance(one, tirx.GT) and len(ex.loads(one)) == 2 for one in comparisons)
        and {ex.function_name(call) for call in ex.find(func.body, ir.Call)} <= {"exp"}
        and not ex.find(func.body, (tirx.Select, tirx.While)),
        _FOREIGN,
    )
    rows, top_k = ex.static(x.shape[0]) or _ROWS, int(values.shape[1])
    random = np.random.default_rng(0)
    # Exact in every type, with many ties, and in some rows all below zero.
    samples = (
        random.integers(64, size=(rows, int(x.shape[1]))) - random.choice([32, 99], (rows, 1))
    ) / 8
    _, got, ids = on_cpu(func.params, func.body)(samples, *[np.zeros((rows, top_k))] * 2)
    order = np.argsort(-samples, axis=1, kind="stable")[:, :top_k]
    best = np.take_along_axis(samples, order, 1)
    weights = np.exp(best) / np.exp(best).sum(1, keepdims=True)
    softmax = not np.array_equal(got, best)
    require(np.array_equal(ids, order), _FOREIGN)
    require(not softmax or np.allclose(got, weights, rtol=2**-7, atol=0), _FOREIGN)
    return softmax
