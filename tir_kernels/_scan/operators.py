"""The operators of Mamba-2's scan: whole, its last stage, and one token."""

from collections.abc import Sequence
from typing import Any

from tirsched.tir_kernels._operator import Request, Tensor, operator, request, shape_of
from tirsched.tir_kernels._options import size
from tirsched.tir_kernels._scan.spec import CHUNK_SCAN, SSD, SSD_STEP

_INNER_CHUNK = 64  # only the plain loops use it, and they are quickest with a short one


@operator(SSD, sized_by=("x",))
def ssd_operator(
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
    settled = _settled(given, 1 if offsets else 2, shape_of("dt", dt, 2 if offsets else 3)[-1])
    return request(SSD, given, chunk=_INNER_CHUNK, **settled)


@operator(SSD_STEP, sized_by=("state", "x"))
def ssd_step_operator(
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
    slots: Tensor | None = None,
    softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
) -> Request:
    """One token `x[B,H,P]`, which changes `state[B,H,P,N]`. Without B and C, `x` holds all."""
    given = dict(locals())
    _, heads, given["dim"], given["state_size"] = shape_of("state", state, 4)
    return request(SSD_STEP, given, **_settled(given, 1, heads))


@operator(CHUNK_SCAN, sized_by=("x",))
def chunk_scan_operator(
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
    heads = shape_of("x", x, 3 if offsets else 4)[-2]
    return request(CHUNK_SCAN, given, **_settled(given, 1 if offsets else 2, heads))


def _settled(given: dict[str, Any], token_axes: int, heads: Any) -> dict[str, Any]:
    z, skip, together = given["z"], given["D"], given["C"] is None
    if "B" in given and (given["B"] is None) != together:
        raise ValueError("B and C must both be given, or neither")
    settled = {
        "xbc": together,
        "dtype": given["x"].dtype,
        "weight_dtype": _weight_types(given),
        "d": skip and ("head", "full")[len(shape_of("D", skip, 1, 2)) - 1],
        "z_row": z.shape[-1] if z and len(z.shape) == token_axes + 1 else None,
    }
    if given.get("dt_limit") is not None:
        settled["dt_limit"] = tuple(given["dt_limit"])
    if given.get("offsets") is not None:
        settled |= {"packed": "zeros", "batch": None, "seq": None}
    if together:
        dim, state = (size(name, given[name]) for name in ("dim", "state_size"))
        rest = shape_of("x", given["x"], token_axes + 1)[-1] - heads * dim
        settled |= {"dim": dim, "state": state, "groups": max(rest // (2 * state), 1)}
    return settled


def _weight_types(given: dict[str, Any]) -> str | tuple[str, ...]:
    types = [tensor and tensor.dtype for tensor in map(given.get, ("A", "D", "dt_bias"))]
    first = next(filter(None, types), "float32")
    return first if set(types) <= {first, None} else tuple(dtype or first for dtype in types)
