"""All that happens to a product on its way to the softmax, in the form that costs least."""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention.algebra import Term, terms, total, unrounded
from tirsched.schedules.analysis.attention.places import KEY, PRODUCT, QUERY, Ranges
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.accuracy import libm
from tirsched.tir_kernels._options import HALF_DTYPES


@dataclass(frozen=True, eq=False)
class Score:
    """`gain * (element + ramp)`."""

    element: Expr
    # Above 0; the softmax multiplies by it for free. `None` stands for 1, where `element` may be
    # too low to be scaled at all, as a bias may.
    gain: float | Expr | None
    ramp: Expr | None = None  # as ALiBi's: it grows by `slope` from one key to the next
    slope: Expr | None = None
    capped: bool = False

    @property
    def parts(self) -> list[Expr]:
        return [part for part in (self.element, self.ramp, self.slope) if part is not None]

    @property
    def matrix(self) -> ir.TensorLoad | None:
        """A 16-bit tensor with a row for each query, of which whole tiles can be loaded."""
        for load in ex.loads(self.element):
            outer, inner = list(load.indices)[:-2], list(load.indices)[-2:]
            in_order = ex.same(inner, [QUERY, KEY])
            plain = not ex.used(outer, [QUERY, KEY]) and not ex.loads(outer)
            if in_order and plain and ex.dtype_of(load) in HALF_DTYPES:
                return load
        return None


def row_terms(root: object) -> list[Expr]:
    """The largest parts that are the same along a row, and cost a load or a function."""

    def is_row_term(node: Expr) -> bool:
        is_costly = isinstance(node.ty, ir.PrimType) and ex.find(
            node, (ir.TensorLoad, ir.Call, tirx.Div)
        )
        return bool(is_costly) and not ex.used(node, [KEY, PRODUCT])

    found = ex.outermost(root, Expr, is_row_term)
    return [one for at, one in enumerate(found) if not any(ex.same(one, o) for o in found[:at])]


def read_score(score: Expr, ranges: Ranges, positive: Collection[Var] = ()) -> Score:
    """`positive` has the parameters that the host checks to be above 0."""
    parts = terms(unrounded(ranges.tidy(score)))
    own = [(gain, _quick(one)) for gain, one in parts if ex.used(one, [PRODUCT])]
    added = [(gain, one) for gain, one in parts if not ex.used(one, [PRODUCT])]
    capped = any(ex.function_name(one) == "tanh" and ex.used(one, [PRODUCT]) for _, one in parts)
    slopes = [_slope(one) for _, one in added]
    if len(own) != 1 or not 1e-30 <= own[0][0] <= 1e30 or any(one is None for one in slopes):
        return Score(total(own + added), None, capped=capped)
    ((gain, element),) = own
    if isinstance(element, tirx.Mul) and element.b in set(positive) and not added:
        return Score(element.a, element.b * gain)
    if not capped and not element.same_as(PRODUCT):
        return Score(total(own + added), None)
    if not added:
        return Score(element, gain, capped=capped)
    ramp: list[Term] = [(factor / gain, one) for factor, one in added]
    slope = total((factor, one) for (factor, _), one in zip(ramp, slopes, strict=True))
    return Score(element, gain, total(ramp), unrounded(slope), capped)


def _quick(value: Expr) -> Expr:
    """A softcap takes the GPU's own tanh, which errs less than a score's rounding to 16 bits."""
    is_cap = ex.function_name(value) == "tanh"
    return libm("tanh", total(terms(value.args[0]))) if is_cap else value


def _slope(value: Expr) -> Expr | None:
    """By how much `value` grows with each key, if that is the same everywhere."""
    zero = tirx.const(0, "float32")
    if not ex.used(value, [KEY]):  # only what is made of indices is sure not to be huge
        return zero if isinstance(value, tirx.Cast) and not ex.loads(value) else None
    if isinstance(value, tirx.Cast):
        step = step_of(value.value) if ex.dtype_of(value.value) in ("int32", "int64") else None
        return None if step is None else tirx.const(step, "float32")
    if isinstance(value, tirx.Add | tirx.Sub):
        a, b = _slope(value.a), _slope(value.b)
        return None if a is None or b is None else type(value)(a, b)
    if isinstance(value, tirx.Mul | tirx.Div) and not ex.used(value.b, [KEY]):
        return None if (a := _slope(value.a)) is None else type(value)(a, value.b)
    if isinstance(value, tirx.Mul) and not ex.used(value.a, [KEY]):
        return None if (b := _slope(value.b)) is None else value.a * b
    return None


def step_of(index: Expr) -> int | None:
    """`_slope`, for an integer."""
    index = ex.widened(index)
    return ex.static(ex.simplify(ex.substitute(index, {KEY: KEY + 1}) - index))
