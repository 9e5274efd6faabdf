"""Quantisers: float weights to the formats that the kernels read."""

import numpy as np
import numpy.typing as npt

from tirsched.tir_kernels._arguments import HALF_DTYPES, one_of

Q4_ZERO = 7
Q4_GROUPS = (32, 64, 128)


def check_q4_group(k: int, group: int) -> None:
    one_of("group", group, Q4_GROUPS)
    if k % group:
        raise ValueError(f"k must be a multiple of group ({group}), got {k}")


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
    check_q4_group(k, group)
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
