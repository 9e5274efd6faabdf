"""Weights that go from global memory straight into `mma`, and the tensors that they lie in."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir
from tvm.tirx import Expr

from tirsched.schedules.analysis.product.description import Product
from tirsched.schedules.analysis.product.parts import parts_of
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.runs import dense_along, is_aligned_run
from tirsched.schedules.tiles.formats import FORMATS
from tirsched.schedules.tiles.formats.format import Factor, Format


class Columns(NamedTuple):
    """A run of the product's columns, and each sum's weights. Those count from `first`."""

    first: int
    end: int | None  # `None` for the last run
    factors: list[Factor]

    def holds(self, column: Expr) -> Expr:
        return ex.all_of(
            [self.first == 0 or column >= self.first, not self.end or column < self.end]
        )


@dataclass(frozen=True)
class Weights:
    format: Format
    parts: list[Columns]

    @property
    def factors(self) -> list[Factor]:
        return [factor for part in self.parts for factor in part.factors]


def direct_weights(product: Product) -> Weights | None:
    """`None` unless a lane can load 16 bytes of both operands at a time."""
    if not _has_direct_activations(product):
        return None
    parts = [] if product.gate else parts_of(product.w, product.columns)
    sums = [product.w, *(product.gate or ())[1:]]
    matrices = [[part.restricted(product.w)] for part in parts] or [sums]
    factors = [[_factor(product, w) for w in own] for own in matrices]
    first, *others = itertools.chain(*factors)
    if first is None or any(one is None or one.format != first.format for one in others):
        return None
    if others and (first.format.lane_columns > 1 or product.weight_run()[0] != "nk"):
        return None
    starts = [part.first for part in parts] or [0]
    runs = zip(starts, [*starts[1:], None], factors, strict=True)
    return Weights(first.format, [Columns(a, b, [*filter(None, own)]) for a, b, own in runs])


def row_loads(product: Product) -> tuple[list[ir.TensorLoad], list[ir.TensorLoad]]:
    """What the activations and their reductions read: along the row, and single elements."""
    loads = ex.loads([product.x, *(fold.term for fold in product.folds)])
    loads = [x for at, x in enumerate(loads) if not any(ex.same(x, y) for y in loads[:at])]
    along = [load for load in loads if ex.used(load, product.depth.extents)]
    return along, [load for load in loads if load not in set(along)]


def _has_direct_activations(product: Product) -> bool:
    if not product.folds:
        return dense_along(product.x, product.depth)
    if product.k % 8 or ex.is_conditional([product.x, *(fold.term for fold in product.folds)]):
        return False
    types, (along, _) = (ex.dtype_of(product.x), "float32"), row_loads(product)
    return all(is_aligned_run(x, product.depth, 1) and ex.dtype_of(x) in types for x in along)


def _factor(product: Product, w: Expr) -> Factor | None:
    dtype = ex.dtype_of(product.x)
    matches = filter(None, (one.match(w, product.depth, dtype) for one in FORMATS))
    weights = next((one for one in matches if one.format.streams(dtype)), None)
    along = product.depth if product.weight_run()[0] == "nk" else product.columns
    if weights is None or not (weights.format.packed or dense_along(w, along)):
        return None
    together, extents = weights.format.lane_columns, [*product.columns.extents.items()]
    if together == 1:
        return weights
    # Neighbours in memory must be neighbouring columns, of which there are whole runs.
    own = len(extents) == 1 and ex.used(weights.values.indices[-1], [extents[0][0]])
    return weights if own and ex.static(extents[0][1] % together) == 0 else None
