"""What a product is tuned on: itself, or the kernel of `tir_kernels` with its sizes and format."""

import dataclasses
from typing import Any

from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.core.log_format import encode

_TYPICAL_BATCH, _TYPICAL_COLUMNS = 8, 32768


def typical_sizes(product: Product, rows: int) -> list[tuple[Expr, int]]:
    axes = product.batch, product.rows, product.columns
    values = _TYPICAL_BATCH, rows, _TYPICAL_COLUMNS
    return [(own.size, value) for own, value in zip(axes, values, strict=True)]


def reads_alike(problem: Any, measured: Any) -> bool:
    """A product is matched by structure, so it may read its operands as no kernel of ours does."""
    sized = dataclasses.replace(problem, batch=problem.batch or measured.batch)
    return encode(sized) == encode(measured)
