"""Quantisers: float weights to the formats that the kernels read."""

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tirsched.tir_kernels._options import HALF_DTYPES, multiple, one_of

Q4_ZERO = 7
Q4_GROUPS = (32, 64, 128)
INT4_GROUPS = (32, 64, 128, 256)
FP8 = "float8_e4m3fn"
FP8_BLOCK = 128
_FP8_MAX = 448
MX_GROUP, MX_BIAS = 32, 127
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))  # by code


def quantize_q4(
    weights: npt.ArrayLike, *, group: int = 32, dtype: str = "float16"
) -> tuple[np.ndarray, np.ndarray]:
    """`weights[..., k]` to q4f16_1: `(words[..., k/8], scales[..., k/group])`.

    NumPy has no bfloat16, so those scales come as float32 values that it holds exactly.
    """
    one_of("dtype", dtype, HALF_DTYPES)
    values = np.asarray(weights, dtype=np.float32)
    if values.ndim < 2 or values.size == 0:
        raise ValueError(f"weights must be a non-empty [..., n, k] array, got shape {values.shape}")
    *rows, k = values.shape
    one_of("group", group, Q4_GROUPS)
    multiple("k", k, group, "group")
    groups = values.reshape(*rows, k // group, group)
    peaks = np.abs(groups).max(axis=-1)
    limit = 65504.0 if dtype == "float16" else 3e38
    if not (peaks <= limit).all():
        raise ValueError(f"weights must be finite and at most {limit:g} in size for {dtype}")
    scales = _round_to(peaks / Q4_ZERO, dtype)
    steps = np.where(scales > 0, scales, 1).astype(np.float32)[..., None]
    levels = np.clip(np.rint(groups / steps) + Q4_ZERO, 0, 2 * Q4_ZERO).astype(np.uint8)
    pairs = levels.reshape(*rows, k // 2, 2)
    return (pairs[..., 0] | pairs[..., 1] << 4).view("<u4"), scales


def _round_to(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16":
        return values.astype(np.float16)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)


def quantize_fp8(values: npt.ArrayLike, *, block: str) -> tuple[np.ndarray, np.ndarray]:
    """`values[..., rows, k]` to `(e4m3 values, float32 scales)`.

    A scale covers a `block` of "1x128" (activations), "128x128" (weights), or a whole "row".
    """
    one_of("block", block, ("1x128", "128x128", "row"))
    array = _finite_matrix("values", values)
    *leading, rows, k = array.shape
    down, along = FP8_BLOCK if block == "128x128" else 1, k if block == "row" else FP8_BLOCK
    padded = np.pad(array, [*[(0, 0)] * len(leading), (0, -rows % down), (0, -k % along)])
    blocks = padded.reshape(*leading, -1, down, padded.shape[-1] // along, along)
    scales = np.maximum(
        np.abs(blocks).max((-3, -1), keepdims=True) / _FP8_MAX, np.finfo(np.float32).tiny
    )
    levels = (blocks / scales).reshape(padded.shape)[..., :rows, :k].astype(ml_dtypes.float8_e4m3fn)
    return np.ascontiguousarray(levels), scales.squeeze(
        (-3, -2, -1) if block == "row" else (-3, -1)
    )


def quantize_int4(
    weights: npt.ArrayLike, *, group: int = 128, scale_dtype: str = "float16"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`weights[..., n, k]` to `gemm_int4`'s `(w[..., n, k/2], scale[..., k/group, n], zero)`."""
    one_of("group", group, INT4_GROUPS)
    one_of("scale_dtype", scale_dtype, (*HALF_DTYPES, "float32"))
    array = _finite_matrix("weights", weights)
    multiple("k", array.shape[-1], group, "group")
    groups = array.reshape(*array.shape[:-1], -1, group)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    with np.errstate(over="ignore", invalid="ignore"):
        scale = ((high - low) / 15).astype(scale_dtype)
        zero = (low + 8 * scale.astype(np.float32)).astype(scale_dtype)
    steps, middles = scale.astype(np.float32), zero.astype(np.float32)
    if not np.isfinite([steps, middles]).all():
        raise ValueError(f"weights must have scales and zeros that {scale_dtype} can hold")
    levels = (
        np.rint((groups - middles) / np.where(steps > 0, steps, np.inf)).clip(-8, 7).astype(np.int8)
    )
    pairs = levels.reshape(*array.shape[:-1], -1, 2)
    by_group = (np.ascontiguousarray(term[..., 0].swapaxes(-1, -2)) for term in (scale, zero))
    return pairs[..., 0] & 15 | pairs[..., 1] << 4, next(by_group), next(by_group)


def quantize_mxfp4(weights: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """`weights[..., n, k]` to `(w[..., n, k/2], scales[..., n, k/32])`, both uint8.

    A group's scale is the least power of two with which none of it exceeds e2m1's 6.
    """
    array = _finite_matrix("weights", weights)
    multiple("k", array.shape[-1], MX_GROUP)
    groups = array.reshape(*array.shape[:-1], -1, MX_GROUP)
    fraction, exponent = np.frexp(np.abs(groups).max(-1, keepdims=True) / max(E2M1))
    exponent = np.maximum(exponent - (fraction == 0.5), 1 - MX_BIAS)
    codes = np.ldexp(groups, -exponent).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    pairs = codes.reshape(*array.shape[:-1], -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4, (exponent[..., 0] + MX_BIAS).astype(np.uint8)


def _finite_matrix(name: str, values: npt.ArrayLike) -> np.ndarray:
    array = np.asarray(values, dtype=np.float32)
    if array.ndim < 2 or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(
            f"{name} must be a finite, non-empty [..., rows, k] array, got shape {array.shape}"
        )
    return array
