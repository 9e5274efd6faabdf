"""Mamba-2's scan: whole, its last stage, and one token."""

from collections.abc import Sequence
from typing import Any

from tirsched._operators.request import Request, Tensor, shape_of
from tirsched.tir_kernels._arguments import size

_INNER_CHUNK = 64  # only the plain loops use it, and they are quickest with a short one


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
    final_states: bool = False,
    dim: int | None = None,
    state_size: int | None = None,
) -> Request:
    """The scan of `x[B,L,H,P]`. Without B and C, `x` holds all: give `dim` and `state_size`."""
    given = dict(locals())
    *row, heads = shape_of("dt", dt, 2 if offsets else 3)
    arguments = _common(given, row, heads) | _steps(given) | _sequences(given)
    state_dtype = initial_states.dtype if initial_states else "float32"
    arguments |= dict(chunk=_INNER_CHUNK, state_dtype=state_dtype, final_states=final_states)
    arguments["initial_states"] = initial_states is not None
    outputs = [Tensor((*row, heads, arguments["dim"]), x.dtype)]
    if final_states:
        batch = shape_of("offsets", offsets, 1)[0] - 1 if offsets else row[0]
        outputs.append(Tensor((batch, heads, arguments["dim"], arguments["state"]), state_dtype))
    inputs = _named(given, "x dt A B C D z dt_bias initial_states lengths offsets")
    return Request("ssd", arguments, _lengths(row), inputs, outputs)


def ssd_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
) -> Request:
    """One token `x[B,H,P]`, which changes `state[B,H,P,N]`. Without B and C, `x` holds all."""
    given = dict(locals())
    batch, heads, given["dim"], given["state_size"] = shape_of("state", state, 4)
    arguments = _common(given, [batch], heads) | _steps(given)
    arguments["state_dtype"] = state.dtype
    inputs = _named(given, "state x dt A B C D z dt_bias")
    out = Tensor(state.shape[:-1], x.dtype)
    return Request("ssd_step", arguments, {"batch": batch}, inputs, [out])


def chunk_scan(
    CB: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    C: Tensor,
    states: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    state_layout: str = "pn",
) -> Request:
    """The scan's last stage, with the inputs of mamba-ssm's `_chunk_scan_fwd`."""
    given = dict(locals())
    *row, heads, _ = shape_of("x", x, 3 if offsets else 4)
    arguments = _common(given, row, heads) | _sequences(given)
    arguments |= dict(chunk=shape_of("CB", CB, 5)[-1], cb_dtype=CB.dtype, state_layout=state_layout)
    inputs = _named(given, "CB x dt a C states D z lengths offsets")
    return Request("chunk_scan", arguments, _lengths(row), inputs, [x])


def _common(given: dict[str, Any], row: list[Any], heads: Any) -> dict[str, Any]:
    x, z, skip, together = given["x"], given["z"], given["D"], given["C"] is None
    if "B" in given and (given["B"] is None) != together:
        raise ValueError("B and C must both be given, or neither")
    if together:
        dim, state = (int(size(name, given[name])) for name in ("dim", "state_size"))
        groups = max((shape_of("x", x, len(row) + 1)[-1] - heads * dim) // (2 * state), 1)
    else:
        dim = shape_of("x", x, len(row) + 2)[-1]
        groups, state = shape_of("C", given["C"], len(row) + 2)[-2:]
    return dict(
        heads=heads,
        dim=dim,
        groups=groups,
        state=state,
        dtype=x.dtype,
        weight_dtype=_weight_types(given),
        d=skip and ("head", "full")[len(shape_of("D", skip, 1, 2)) - 1],
        z=z is not None,
        z_row=z.shape[-1] if z and len(z.shape) == len(row) + 1 else None,
        xbc=together,
    )


def _weight_types(given: dict[str, Any]) -> str | tuple[str, ...]:
    types = [tensor and tensor.dtype for tensor in map(given.get, ("A", "D", "dt_bias"))]
    first = next(filter(None, types), "float32")
    return first if set(types) <= {first, None} else tuple(dtype or first for dtype in types)


def _steps(given: dict[str, Any]) -> dict[str, Any]:
    limit = {} if given["dt_limit"] is None else {"dt_limit": tuple(given["dt_limit"])}
    return {"dt_bias": given["dt_bias"] is not None, "softplus": given["softplus"], **limit}


def _sequences(given: dict[str, Any]) -> dict[str, Any]:
    packed = given["offsets"] is not None and "zeros"
    return {"lengths": given["lengths"] is not None, "packed": packed}


def _lengths(row: list[Any]) -> dict[str, Any]:
    return dict(zip(("batch", "seq"), row if len(row) == 2 else (None, None), strict=True))


def _named(given: dict[str, Any], names: str) -> dict[str, Tensor | None]:
    return {name: given[name] for name in names.split()}
