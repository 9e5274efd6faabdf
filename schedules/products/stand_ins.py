"""A product is tuned on the kernel of `tir_kernels` that has its sizes and its format."""

import dataclasses
from typing import Any

from tirsched.schedules.core.log_format import encode


def reads_alike(problem: Any, measured: Any) -> bool:
    """A product is matched by structure, so it may read its operands as no kernel of ours does."""
    sized = dataclasses.replace(problem, batch=problem.batch or measured.batch)
    return encode(sized) == encode(measured)
