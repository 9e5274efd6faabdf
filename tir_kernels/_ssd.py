"""Mamba-2's scan: whole, in stages, and one token at a time."""

import dataclasses
import inspect
import math
from typing import Any

from tvm import tirx

from tirsched.tir_kernels._arguments import identified, tensor
from tirsched.tir_kernels._loops import function, in_order, scratch
from tirsched.tir_kernels._ssd_loops import Stages
from tirsched.tir_kernels._ssd_tensors import between_stages, describe

_STAGES = ("cumsum", "chunk_state", "state_passing", "cb", "chunk_scan")


def ssd(
    *,
    batch: int | None,
    seq: int | None,
    heads: int,
    dim: int,
    groups: int = 1,
    state: int = 128,
    chunk: int = 256,
    dtype: str = "float16",
    weight_dtype: str | tuple[str, str, str] = "float32",
    state_dtype: str = "float32",
    d: str | None = "head",
    z: bool = False,
    dt_bias: bool = False,
    softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: bool = False,
    final_states: bool = False,
    lengths: bool = False,
    packed: bool | str = False,
    xbc: bool = False,
    z_row: int | None = None,
) -> tirx.PrimFunc:
    """The whole operator: `(x[B,L,H,P], dt[B,L,H], A[H], B[B,L,G,N], C, D[H], out)` by default.

    docs/mamba2.md defines each option, and the tensor that it adds.
    """
    arguments = dict(locals())
    scan, running = describe("ssd", arguments), scratch("total", 1)
    between = {name: tensor(name, shape, "float32") for name, shape in between_stages(scan).items()}
    stages = Stages(dataclasses.replace(scan, tensors=scan.tensors | between), running[0])
    body = in_order(*(getattr(stages, stage)() for stage in _STAGES))
    func = function(list(scan.tensors.values()), [running, *between.values()], body)
    return identified(func, "ssd", arguments)


def chunk_scan(
    *,
    batch: int | None,
    seq: int | None,
    heads: int,
    dim: int,
    groups: int = 1,
    state: int = 128,
    chunk: int = 256,
    dtype: str = "float16",
    weight_dtype: str | tuple[str, str, str] = "float32",
    cb_dtype: str | None = None,
    state_layout: str = "pn",
    d: str | None = "head",
    z: bool = False,
    lengths: bool = False,
    packed: bool | str = False,
    xbc: bool = False,
    z_row: int | None = None,
) -> tirx.PrimFunc:
    """The last stage: `(CB[B,chunks,G,Q,Q], x, dt[B,H,chunks,Q], a, C, states, D, out)`."""
    arguments = dict(locals())
    return identified(_plain("chunk_scan", "chunk_scan", arguments), "chunk_scan", arguments)


def ssd_step(
    *,
    batch: int | None,
    heads: int,
    dim: int,
    groups: int = 1,
    state: int = 128,
    dtype: str = "float16",
    weight_dtype: str | tuple[str, str, str] = "float32",
    state_dtype: str = "float32",
    d: str | None = "head",
    z: bool = False,
    dt_bias: bool = False,
    softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    xbc: bool = False,
    z_row: int | None = None,
) -> tirx.PrimFunc:
    """One token: `(state[B,H,P,N], x[B,H,P], dt, A, B, C, D, out)`. The state changes in place."""
    arguments = dict(locals())
    return identified(_plain("ssd_step", "step", arguments), "ssd_step", arguments)


def ssd_stages(**arguments: Any) -> dict[str, tirx.PrimFunc]:
    """The five stages of `ssd(**arguments)`, in order. Tensors of the same name connect them."""
    bound = inspect.signature(ssd).bind(**arguments)
    bound.apply_defaults()
    given = dict(bound.arguments)
    last = {name: given[name] for name in inspect.signature(chunk_scan).parameters if name in given}
    return {name: _plain(name, name, given) for name in _STAGES[:-1]} | {
        "chunk_scan": chunk_scan(**last)
    }


def _plain(signature: str, stage: str, arguments: dict[str, Any]) -> tirx.PrimFunc:
    scan, running = describe(signature, arguments), scratch("total", 1)
    return function(
        list(scan.tensors.values()), [running], getattr(Stages(scan, running[0]), stage)()
    )
