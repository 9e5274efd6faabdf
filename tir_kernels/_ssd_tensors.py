"""Checks the scan's arguments, and declares the tensors that follow from them."""

import dataclasses
import math
from numbers import Real
from typing import Any

from tvm import tirx

from tirsched.tir_kernels._arguments import (
    HALF_DTYPES,
    PACKINGS,
    length,
    multiple,
    one_of,
    size,
    tensor,
    total,
)
from tirsched.tir_kernels._ssd_meaning import Scan

_SIZES = (64, 128, 256)
# Each function's tensors in their order, as far as the arguments call for them.
_SIGNATURES = {
    "ssd": "x xBC dt A B C D z dt_bias initial_states lengths offsets out final_states",
    "ssd_step": "state x xBC dt A B C D z dt_bias out",
    "cumsum": "dt A dt_bias lengths offsets steps a",
    "chunk_state": "x xBC B steps a lengths offsets own_states",
    "state_passing": "own_states a initial_states offsets states final_states",
    "cb": "xBC B C lengths offsets CB",
    "chunk_scan": "CB x xBC steps a C states D z lengths offsets out",
}
_FLAGS = ("z", "dt_bias", "softplus", "initial_states", "final_states", "lengths", "packed", "xbc")
# For the arguments that one function has and another lacks.
_UNSET: dict[str, Any] = dict.fromkeys(_FLAGS, False) | {
    "chunk": 64,
    "state_dtype": "float32",
    "cb_dtype": None,
    "state_layout": "pn",
    "dt_limit": (0.0, math.inf),
}


def describe(signature: str, arguments: dict[str, Any]) -> Scan:
    given = _UNSET | arguments
    _check(given)
    batch, capacity = length("batch", given["batch"]), None
    if "seq" in given:
        capacity = length("seq", given["seq"])
        capacity = total("seq", batch, capacity) if given["packed"] else capacity
    bounds = batch + 1
    if given["packed"] and given["batch"] is None and not _has_batch_axis(signature, given):
        bounds = length("offset_count", None)
        batch = bounds - 1
    sizes = {name: int(given[name]) for name in ("heads", "dim", "groups", "state", "chunk")}
    scan = Scan(
        {"offsets": tensor("offsets", [bounds], "int32")} if given["packed"] else {},
        batch,
        capacity,
        **sizes,
        dtype=given["dtype"],
        softplus=bool(given["softplus"]),
        dt_limit=(float(given["dt_limit"][0]), float(given["dt_limit"][1])),
        state_layout=given["state_layout"],
        zeroed=given["packed"] == "zeros",
    )
    chunks = None
    if signature == "state_passing" and isinstance(capacity, tirx.Var):  # it sees no token axis
        chunks = length("chunks", None)
        scan = dataclasses.replace(scan, capacity=chunks * scan.chunk)
    declared = scan.tensors | _declare(scan, given, chunks)
    names = _SIGNATURES[signature].split()
    return dataclasses.replace(scan, tensors={n: declared[n] for n in names if n in declared})


def _has_batch_axis(signature: str, given: dict[str, Any]) -> bool:
    """Whether a packed function has a tensor from which a symbolic batch can be read."""
    return signature in ("ssd", "state_passing") and (
        given["initial_states"] or given["final_states"]
    )


def between_stages(scan: Scan, chunks: tirx.Expr | None = None) -> dict[str, list[Any]]:
    """The shapes of what one stage hands to another."""
    if scan.capacity is None:
        return {}
    packed, q = "offsets" in scan, scan.chunk
    if chunks is None:
        chunks = scan.capacity // q + scan.batch if packed else (scan.capacity + q - 1) // q
    batch, state = 1 if packed else scan.batch, [scan.dim, scan.state]
    return {
        "steps": [batch, scan.heads, chunks, q],
        "a": [batch, scan.heads, chunks, q],
        "own_states": [batch, chunks, scan.heads, *state],
        "states": [batch, chunks, scan.heads, *state[:: 1 if scan.state_layout == "pn" else -1]],
        "CB": [batch, chunks, scan.groups, q, q],
    }


def _declare(scan: Scan, given: dict[str, Any], chunks: tirx.Expr | None) -> dict[str, tirx.Buffer]:
    heads, dim, half, (a_type, d_type, bias_type) = scan.heads, scan.dim, scan.dtype, _types(given)
    row = [
        axis
        for axis in (None if given["packed"] else scan.batch, scan.capacity)
        if axis is not None
    ]
    state, apart = ([scan.batch, heads, dim, scan.state], given["state_dtype"]), not given["xbc"]
    options: dict[str, tuple[Any, list[Any], str]] = {
        "x": (apart, [*row, heads, dim], half),
        "B": (apart, [*row, scan.groups, scan.state], half),
        "C": (apart, [*row, scan.groups, scan.state], half),
        "xBC": (not apart, [*row, heads * dim + 2 * scan.groups * scan.state], half),
        "z": (given["z"], [*row, *([given["z_row"]] if given["z_row"] else [heads, dim])], half),
        "dt": (True, [*row, heads], half),
        "A": (True, [heads], a_type),
        "D": (given["d"], [heads] if given["d"] == "head" else [heads, dim], d_type),
        "dt_bias": (given["dt_bias"], [heads], bias_type),
        "state": (True, *state),
        "initial_states": (given["initial_states"], *state),
        "final_states": (given["final_states"], *state),
        "lengths": (given["lengths"], [scan.batch], "int32"),
        "out": (True, [*row, heads, dim], half),
    }
    types = {"states": half, "CB": given["cb_dtype"] or half}
    for name, shape in between_stages(scan, chunks).items():
        options[name] = (True, shape, types.get(name, "float32"))
    return {
        name: tensor(name, shape, dtype)
        for name, (wanted, shape, dtype) in options.items()
        if wanted
    }


def _types(given: dict[str, Any]) -> list[Any]:
    """Of A, D and `dt_bias`."""
    types = given["weight_dtype"]
    return list(types) if isinstance(types, tuple | list) and len(types) == 3 else [types] * 3


def _check(given: dict[str, Any]) -> None:
    one_of("dtype", given["dtype"], HALF_DTYPES)
    for dtype in _types(given):
        one_of("weight_dtype", dtype, ("float32", given["dtype"]))
    one_of("state_dtype", given["state_dtype"], ("float32", given["dtype"]))
    one_of("cb_dtype", given["cb_dtype"], (None, "float32", given["dtype"]))
    one_of("state_layout", given["state_layout"], ("pn", "np"))
    one_of("d", given["d"], ("head", "full", None))
    for name in ("state", "chunk"):
        one_of(name, given[name], _SIZES)
    for name in _FLAGS:
        one_of(name, given[name], PACKINGS if name == "packed" else (False, True))
    multiple("dim", given["dim"], 8, limit=256)
    multiple("heads", given["heads"], int(size("groups", given["groups"])), "groups", 2**20)
    if given["lengths"] and given["packed"]:
        raise ValueError("lengths must be left out with packed, whose offsets give them")
    if given["z_row"] is not None:
        multiple("z_row", given["z_row"], 8)
        if not given["z"] or given["z_row"] < given["heads"] * given["dim"]:
            raise ValueError(
                f"z_row needs z, and must be at least heads * dim, got {given['z_row']}"
            )
    limit = given["dt_limit"]
    numbers = isinstance(limit, tuple | list) and all(isinstance(end, Real) for end in limit)
    if not numbers or len(limit) != 2 or not 0 <= limit[0] <= limit[1]:
        raise ValueError(f"dt_limit must be (low, high) with 0 <= low <= high, got {limit!r}")
