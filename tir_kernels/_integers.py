"""Rounding of sizes. The first two also take TVM's and PyTorch's symbolic integers."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(size: int | None) -> int:
    """`size` rounded up, as logs hold a length; 0 for none."""
    return 1 << (size - 1).bit_length() if size else 0


def roughly(size: int, steps: int, grain: int = 1) -> int:
    """`size` rounded up to one of `steps` equal parts of the power of two above it."""
    return round_up(size, max(power_of_two(size) // steps, grain))
