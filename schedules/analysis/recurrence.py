"""Recognises a scan that is written as its recurrence, token by token.

The function must treat all sequences and tokens alike, and only do arithmetic, with no branch. It
is then a polynomial in its inputs and their exponentials, so random inputs of a few tokens tell
whether it is one that we know, however its sums are arranged.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tvm import ir, s_tir, tirx
from tvm.tirx import Buffer, Expr, Stmt, Var

from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require
from tirsched.schedules.core.probe import on_cpu
from tirsched.tir_kernels._options import HALF_DTYPES
from tirsched.tir_kernels._scan.meaning import Scan
from tirsched.tir_kernels._scan.spec import SIZES

_BATCH, _TOKENS, _CONSTANT = 2, 5, 0.5  # in the probe
_SHARED = {"x": "bthp", "B": "btgn", "C": "btgn", "dt": "bth", "out": "bthp"}
# Each recurrence's further tensors. `decay` is the delta rule's exp(g), as MLC-LLM passes it.
_KINDS = {"g": "bth"}, {"decay": "bth"}, {"A": "h"}, {"A": "h", "D": "h"}
_STATES = (), ("initial_states",), ("final_states",), ("initial_states", "final_states")
_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Cast, tirx.FloatImm, ir.TensorLoad
Roles = dict[str, int]  # the parameter that each tensor is


def match_recurrence(func: tirx.PrimFunc) -> Scan:
    """Raises `Declined`, with a reason only if it has a scan's tensors."""
    ranks = [len(getattr(one, "shape", ())) for one in func.params]
    if ranks.count(4) < 4 or 3 not in ranks or not {*ranks} <= {1, 3, 4} or len(ranks) > 9:
        raise Declined
    stored = {store.buffer for store in ex.find(func.body, tirx.BufferStore)}
    guesses = [*_guesses(func.params, stored)]
    if not guesses:
        raise Declined
    series = func.params[ranks.index(3)]
    tokens = {
        func.params[guesses[0][0][name]]
        for name in (*_SHARED, "g", "decay")
        if name in guesses[0][0]
    }
    loops = _uniform_loops(func, tokens, series)
    constant = _only_constant(func.body)
    before, after = _probed(func, tokens, loops, constant)
    for roles, layout in guesses:
        wanted = _recurrence({name: before[at] for name, at in roles.items()}, layout)
        scales = {1.0: 1.0} | (
            {_CONSTANT: constant, 1 / _CONSTANT: 1 / constant} if constant else {}
        )
        for probed, scale in scales.items():
            results = {"out": wanted[0] * probed, "final_states": wanted[1]}
            if all(_agree(after[roles[n]], one) for n, one in results.items() if n in roles):
                return _scan_of({n: func.params[at] for n, at in roles.items()}, layout, scale)
    raise Declined(
        "it has a scan's tensors, but is neither Mamba-2's recurrence nor the delta rule"
    )


def _guesses(tensors: list[Buffer], stored: set[Buffer]) -> Iterator[tuple[Roles, str]]:
    """Each way to give the parameters roles that fit their shapes, and the states' layout."""
    shapes = [[ex.static(size) or size for size in one.shape] for one in tensors]

    def assigned(
        left: list[tuple[str, str]], roles: Roles, sizes: dict[str, Any]
    ) -> Iterator[Roles]:
        if not left:
            yield roles
            return
        (name, axes), *rest = left
        for at, shape in enumerate(shapes):
            free = at not in roles.values() and len(shape) == len(axes)
            if free and (tensors[at] in stored) == (name in ("out", "final_states")):
                own = dict(zip(axes, shape, strict=True))
                if all(ex.are_equal(size, sizes.get(axis, size)) for axis, size in own.items()):
                    yield from assigned(rest, roles | {name: at}, sizes | own)

    for kind, states, layout in itertools.product(_KINDS, _STATES, ("pn", "np")):
        wanted = _SHARED | kind | dict.fromkeys(states, f"bh{layout}")
        for roles in assigned([*wanted.items()], {}, {}) if len(wanted) == len(tensors) else ():
            yield roles, layout
            if states == ("final_states",):  # perhaps in place
                yield roles | {"initial_states": roles["final_states"]}, layout


def _uniform_loops(func: tirx.PrimFunc, tokens: set[Buffer], series: Buffer) -> dict[Var, int]:
    """The loops over sequences (0) and over tokens (1). Nothing may depend on where they stand."""

    def inlined(realize: s_tir.SBlockRealize) -> Stmt:
        block, uneven = realize.block, not ex.static(realize.predicate)
        require(not uneven and not block.match_buffers, "it has a scan's tensors, but a predicate")
        values = {
            v.var: value for v, value in zip(block.iter_vars, realize.iter_values, strict=True)
        }
        return ex.substitute(
            tirx.SeqStmt([block.init, block.body]) if block.init else block.body, values
        )

    body = ex.rewrite(func.body, s_tir.SBlockRealize, inlined)
    require(
        not ex.find(body, (tirx.IfThenElse, tirx.While)), "it has a scan's tensors, but branches"
    )
    stores, loops = (
        ex.find(body, tirx.BufferStore),
        {o.loop_var: o for o in ex.find(body, tirx.For)},
    )
    accesses = [(one.buffer, one.indices) for one in stores]
    accesses += [(one.source, one.indices) for one in ex.loads(body)]
    axes: dict[Var, int] = {}
    others = [one.value for one in ex.find(body, tirx.Bind)]
    why = "it has a scan's tensors, but does not treat all sequences and tokens alike"
    for tensor, indices in accesses:
        count = 2 if tensor in tokens else int(tensor in {*func.params} and len(indices) == 4)
        for axis, index in enumerate(map(_bare, list(indices)[:count])):
            require(index in loops and axes.setdefault(index, axis) == axis, why)
            require(ex.are_equal(loops[index].extent, series.shape[axis]), why)
        rest = list(indices)[count:]
        others += rest if tensor in {*func.params} else [i for i in rest if _bare(i) not in loops]
    others += [size for v, o in loops.items() for size in (o.min, o.extent)[: 1 + (v not in axes)]]
    others += [store.value for store in stores if "float" not in ex.dtype_of(store.value)]
    require(all(one in loops or one not in {*series.shape} for one in ex.scalars(others)), why)
    require(not ex.used(others, axes) and not any(ex.static(loops[v].min) for v in axes), why)
    return axes


def _bare(index: Expr) -> Expr:
    return _bare(index.value) if isinstance(index, tirx.Cast) else index


def _only_constant(body: Stmt) -> float | None:
    """Other than 0. It may turn out to be the output's scale."""

    def is_arithmetic(value: Expr) -> bool:
        if isinstance(value, ir.TensorLoad | tirx.FloatImm | Var):
            return "float" in ex.dtype_of(value)
        if ex.function_name(value) == "exp":
            return is_arithmetic(value.args[0])
        parts = (getattr(value, name) for name in ("a", "b", "value") if hasattr(value, name))
        plain = isinstance(value, _ARITHMETIC) and ex.dtype_of(value) in (*HALF_DTYPES, "float32")
        return plain and all(map(is_arithmetic, parts))

    values = [one.value for one in ex.find(body, (tirx.BufferStore, tirx.Bind))]
    constants = {float(one.value) for one in ex.find(body, tirx.FloatImm)} - {0.0}
    require(
        all(is_arithmetic(value) for value in values if "float" in ex.dtype_of(value))
        and len(constants) < 2
        and all(map(math.isfinite, constants)),
        "it has a scan's tensors, but does more than add, multiply and scale",
    )
    return constants.pop() if constants else None


def _probed(
    func: tirx.PrimFunc, tokens: set[Buffer], axes: dict[Var, int], constant: float | None
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Its tensors before and after a run on a few tokens."""
    leading, small = list(next(iter(tokens)).shape)[:2], {}
    sizes = [
        min(ex.static(size) or n, n) for size, n in zip(leading, (_BATCH, _TOKENS), strict=True)
    ]
    for tensor in func.params:
        count = 2 if tensor in tokens else int(len(tensor.shape) == 4)
        shape = [*sizes[:count], *map(ex.static, list(tensor.shape)[count:])]
        require(None not in shape, "only a scan's batch and length may be symbolic")
        small[tensor] = tirx.decl_buffer(shape, str(tensor.dtype), tensor.name, layout=None)
    symbols = zip(leading, sizes, strict=True)
    values = {size: ex.cast(ex.dtype_of(size), n) for size, n in symbols if isinstance(size, Var)}

    def shortened(loop: tirx.For) -> Stmt:
        if loop.loop_var not in axes:
            return loop
        extent = ex.cast(ex.dtype_of(loop.loop_var), sizes[axes[loop.loop_var]])
        return tirx.For(loop.loop_var, loop.min, extent, loop.kind, loop.body, loop.thread_binding)

    def probing(number: tirx.FloatImm) -> Expr:
        return tirx.const(_CONSTANT, ex.dtype_of(number)) if number.value == constant else number

    body = ex.substitute(ex.rewrite(func.body, tirx.For, shortened), small | values)
    run, random = (
        on_cpu([*small.values()], ex.rewrite(body, tirx.FloatImm, probing)),
        np.random.default_rng(0),
    )

    def drawn(shape: list[int]) -> np.ndarray:
        """Exact in every type. Gates are positive, and keys have a norm near 1."""
        if len(shape) < 4:
            return random.integers(16, 64, shape) / 64
        return random.integers(-32, 33, shape) / 256

    before = [drawn([int(size) for size in one.shape]) for one in small.values()]
    return before, run(*before)


def _recurrence(given: dict[str, np.ndarray], layout: str) -> tuple[np.ndarray, np.ndarray]:
    x, dt, turned = given["x"], given["dt"], (0, 1, 2, 3) if layout == "pn" else (0, 1, 3, 2)
    heads = np.arange(x.shape[2]) * given["B"].shape[2] // x.shape[2]
    b, c, out = given["B"][:, :, heads], given["C"][:, :, heads], np.zeros_like(x)
    state = np.zeros((*x[:, 0].shape, b.shape[-1]))
    state += given["initial_states"].transpose(turned) if "initial_states" in given else 0
    decay = given.get("decay", np.exp(given.get("g", dt * given.get("A", 0))))
    recalled = functools.partial(np.einsum, "bhpn,bhn->bhp")
    for t in range(x.shape[1]):
        state *= decay[:, t, :, None, None]
        new = x[:, t] if "A" in given else x[:, t] - recalled(state, b[:, t])
        state += (dt[:, t, :, None] * new)[..., None] * b[:, t, :, None]
        out[:, t] = recalled(state, c[:, t]) + np.reshape(given.get("D", 0), (-1, 1)) * x[:, t]
    return out, state.transpose(turned)


def _agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Row by row, so that a small one that differs cannot hide among large ones."""
    return bool((np.abs(got - wanted).max(-1) <= 2**-5 * np.abs(wanted).max(-1)).all())


def _scan_of(tensors: dict[str, Buffer], layout: str, scale: float) -> Scan:
    batch, capacity, heads, dim = tensors["x"].shape
    (groups, state), dtype = map(int, list(tensors["B"].shape)[2:]), str(tensors["x"].dtype)
    types, delta = {name: str(one.dtype) for name, one in tensors.items()}, "A" not in tensors
    require(
        dtype in HALF_DTYPES and types["B"] == types["C"] == dtype,
        "a scan's operands must have one 16-bit type",
    )
    require(
        {*types.values()} <= {dtype, "float32"},
        "a scan's tensors must have the operands' type, or be float32",
    )
    require(
        delta or (types["out"] == dtype and scale == 1),
        "Mamba-2's output must be unscaled, in the operands' type",
    )
    require(
        state in SIZES
        and int(dim) % 8 == 0
        and int(dim) <= max(SIZES)
        and int(heads) % groups == 0,
        "a scan's keys must have 64, 128 or 256 columns, and its values a multiple of 8 up to 256",
    )
    plain = all(not t.strides and ex.static(t.elem_offset) == 0 for t in tensors.values())
    require(plain, "a scan's tensors must be contiguous")
    sizes = ex.i64(batch), ex.i64(capacity), int(heads), int(dim), groups, state
    limits = -math.inf, math.inf
    return Scan(tensors, *sizes, 1, dtype, False, limits, layout, False, scale, may_grow=True)
