"""Shows that an expansion is a softmax-weighted mean, wherever it divides by the total.

A weight is `exp(score + shift)`, whose shift is the same along a row, as a maximum is. The shift
cancels if the values' sum and the total have the same one, so its meaning never matters.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Expr, Var

from tirsched.schedules.analysis.attention import algebra
from tirsched.schedules.analysis.attention.algebra import (
    HIGHEST_FILL,
    Term,
    are_equal,
    constant,
    terms,
    unrounded,
)
from tirsched.schedules.analysis.attention.expansion import OTHER_REDUCTIONS, Reduction
from tirsched.schedules.analysis.attention.fills import without_fills
from tirsched.schedules.analysis.attention.guards import (
    NEGLIGIBLE,
    is_number_check,
    with_guards_read,
)
from tirsched.schedules.analysis.attention.places import KEY, MEAN, PRODUCT, SEES_A_KEY
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import Declined, require

_UNDERFLOW = 110  # float32 has no exp of minus this
_LOWEST_HALF = -65504.0  # a maximum that starts here or lower is below any fill of its own type
_CHANGED = "its weights are changed after the softmax"
_NOT_NORMALISED = "its weights are not divided by their own total"
_NOT_EXPONENTIAL = "its weights are not the exponentials of their scores"


class Softmax(NamedTuple):
    score: list[Term]
    gates: list[Expr]  # a key has no weight unless these hold
    sink: Expr | None
    values: list[Expr]  # the factors of a value
    shields: list[Expr]  # gates that also keep a NaN among the values out
    result: Expr  # of `MEAN`


@dataclass
class _Weight:
    score: list[Term] = field(default_factory=list)
    shift: list[Term] = field(default_factory=list)
    gates: list[Expr] = field(default_factory=list)
    row: list[Expr] = field(default_factory=list)  # factors that are the same along the row
    values: list[Expr] = field(default_factory=list)
    guarded: bool = False  # it is 0 where it would be NaN


class _Total(NamedTuple):
    weight: _Weight
    sink: Expr | None = None


def read_softmax(
    output: Expr, reductions: dict[Var, Reduction], columns: Collection[Var]
) -> Softmax:
    """`columns` are the output's axes along which the scores do not vary."""
    return _Reader(reductions, columns).read(with_guards_read(output, reductions))


class _Reader:
    def __init__(self, reductions: dict[Var, Reduction], columns: Collection[Var]) -> None:
        self.reductions, self.columns = reductions, columns
        self.total: _Total | None = None
        self.guarded = False  # the total is kept from being 0
        self.sums = {
            variable: self._weight(with_guards_read(term, reductions))
            for variable, (kind, term, _) in reductions.items()
            if kind is tirx.Add
        }

    def read(self, output: Expr) -> Softmax:
        with_values = [variable for variable, weight in self.sums.items() if weight.values]
        require(len(with_values) == 1, "it has not exactly one product of weights and values")
        weight = self.sums[summed := with_values[0]]
        scales = self._without_total(weight.row)
        shift = [term for term in weight.shift if not self._takes_log_total(*term)]
        zero = tirx.const(0, "float32")
        mean = tirx.Select(SEES_A_KEY, MEAN, zero) if weight.guarded else MEAN
        mean *= algebra.product(scales)
        if self.total is None:
            result = self._divided(output, summed, mean)
        else:
            result = ex.substitute(output, {summed: mean})
        if self.total is None or ex.used(result, [summed]):
            raise Declined(_NOT_NORMALISED)
        own, sink = self.total
        require(not own.row and not own.values and are_equal(shift, own.shift), _NOT_NORMALISED)
        score, gates = _under(weight.gates, weight.score), weight.gates
        # A gate that the total lacks must only hide again what its score has hidden.
        known = own.gates + [
            c for fill in without_fills(own.score)[1] for c in ex.conjuncts(fill.seen)
        ]
        require(_among(gates, known) and _among(own.gates, gates), _CHANGED)
        require(are_equal(score, _under(gates, own.score)), _CHANGED)
        require(not ex.used([result, *gates], self.reductions), OTHER_REDUCTIONS)
        require(
            not ex.used([*gates, *(t for _, t in score), sink], self.columns),
            "each column has weights of its own",
        )
        require(not ex.used([result, sink], [PRODUCT]), "its output reads the scores")
        tests = ex.used(result, [SEES_A_KEY]) or "isnan" in map(
            ex.function_name, ex.find(result, ir.Call)
        )
        if (
            sink is None
            and (tests or self.guarded or weight.guarded)
            and self._fills_vanish(own, score)
        ):
            score, fills = without_fills(score)
            gates = gates + [fill.seen for fill in fills]
        branches = map(
            ex.branch_parts, ex.find(self.reductions[summed].term, (tirx.Select, ir.Call))
        )
        around = [parts[0] for parts in branches if ex.used(parts, self.columns)]
        tested = [c for one in around for c in (*ex.conjuncts(one), *ex.conjuncts(ex.negated(one)))]
        shields = [gate for gate in weight.gates if _among([gate], tested)]
        return Softmax(score, gates, sink, weight.values, shields, result)

    def _fills_vanish(self, weight: _Weight, score: list[Term]) -> bool:
        """Whether a row of finite fills sums to 0, as it does without its own maximum."""
        values = [constant(fill.value) for fill in without_fills(score)[1] if not fill.is_infinite]
        if not values:
            return False
        floor = self._floor_of_largest(weight)
        if floor is not None and all(floor <= (_LOWEST_HALF if v is None else v) for v in values):
            return False
        lowest = -1e3 if not weight.shift else floor
        vanish = lowest is not None and all(
            v is not None and v < lowest - _UNDERFLOW for v in values
        )
        require(vanish, "it is unclear whether its guard applies to a row of finite fills")
        return True

    def _weight(self, term: Expr) -> _Weight:
        weight, gates = _Weight(), list[Expr]()
        for factor in algebra.factors(term, self.columns, gates):
            plain = not ex.used(factor, [PRODUCT, *self.reductions])
            name = ex.function_name(factor)
            if not ex.used(factor, [PRODUCT, KEY]):
                weight.row.append(factor)
            elif plain and ex.used(factor, self.columns):
                weight.values.append(factor)
            elif name in ("exp", "exp2"):
                gain = 1.0 if name == "exp" else math.log(2)
                self._add_exponent(weight, unrounded(factor.args[0]), gain)
            else:
                raise Declined(_CHANGED if plain else _NOT_EXPONENTIAL)
        for gate in gates:
            if gate.same_as(SEES_A_KEY) or is_number_check(gate):
                weight.guarded = True
            else:
                require(not ex.used(gate, [PRODUCT, *self.reductions]), _CHANGED)
                weight.gates.append(gate)
        return weight

    def _add_exponent(self, weight: _Weight, exponent: Expr, gain: float) -> None:
        for factor, term in terms(exponent, gain):
            if not ex.used(term, self.reductions):
                weight.score.append((factor, term))
            elif not ex.used(term, [PRODUCT, KEY]):
                weight.shift.append((factor, term))
            elif isinstance(term, tirx.Mul):  # as in `(score - largest) * scale`
                shifted, scale = (
                    (term.a, term.b) if ex.used(term.a, [PRODUCT]) else (term.b, term.a)
                )
                require(not ex.used(scale, [PRODUCT, KEY, *self.reductions]), _NOT_EXPONENTIAL)
                self._add_exponent(inner := _Weight(), shifted, factor)
                weight.score += [(number, one * scale) for number, one in inner.score]
                weight.shift += [(number, one * scale) for number, one in inner.shift]
                weight.gates += inner.gates
            else:
                rest, fills = without_fills([(factor, term)], finite=False)
                require(fills, _NOT_EXPONENTIAL)
                weight.gates += [one for fill in fills for one in ex.conjuncts(fill.seen)]
                self._add_exponent(weight, algebra.total(rest), 1.0)

    def _divided(self, output: Expr, summed: Var, mean: Expr) -> Expr:
        """`output`, with `mean` for the values' sum over the total."""

        def divided(node: Expr) -> Expr:
            gates: list[Expr] = []
            parts = algebra.factors(node, (), gates)
            others = [part for part in parts if not part.same_as(summed)]
            if len(parts) != len(others) + 1 or not ex.used(others, self.reductions):
                return node
            earlier, self.total = self.total, None
            value = mean * algebra.product(self._without_total(others))
            require(self.total and (not earlier or _is_same(earlier, self.total)), _NOT_NORMALISED)
            zero = tirx.const(0, "float32")
            return ex.cast(
                ex.dtype_of(node), tirx.Select(ex.all_of(gates), value, zero) if gates else value
            )

        return ex.rewrite(output, (tirx.Mul, tirx.Div), divided)

    def _without_total(self, factors: list[Expr]) -> list[Expr]:
        """The other factors, once the one that is the total's inverse is noted."""
        for factor in factors:
            if ex.used(factor, self.reductions):
                inverse = unrounded(factor)
                require(isinstance(inverse, tirx.Div) and constant(inverse.a) == 1, _NOT_NORMALISED)
                self._note_total(inverse.b)
        return [factor for factor in factors if not ex.used(factor, self.reductions)]

    def _takes_log_total(self, factor: float, term: Expr) -> bool:
        base = {"log": math.e, "log2": 2}.get(ex.function_name(term))
        if base is None or not math.isclose(factor, -math.log(base), rel_tol=1e-6):
            return False
        self._note_total(term.args[0])
        return True

    def _note_total(self, value: Expr) -> None:
        require(self.total is None, _NOT_NORMALISED)
        self.total = self._total(value)

    def _total(self, value: Expr) -> _Total:
        """`value` as a sum of weights, perhaps with a sink, or kept from being 0."""
        if value in self.sums:
            return _Total(self.sums[value])
        if isinstance(value, tirx.Select) and ex.used(value.condition, [SEES_A_KEY]):
            seen = ex.static(
                ex.simplify(ex.substitute(value.condition, {SEES_A_KEY: tirx.const(True, "bool")}))
            )
            require(seen is not None, _NOT_NORMALISED)
            self.guarded = True
            return self._total(value.true_value if seen else value.false_value)
        require(isinstance(value, tirx.Add | tirx.Max), _NOT_NORMALISED)
        main, extra = (value.a, value.b) if ex.used(value.a, self.sums) else (value.b, value.a)
        total, number = self._total(main), constant(extra)
        weight = total.weight
        floor = self._floor_of_largest(weight, total.sink)
        is_at_least_1 = floor is not None and floor <= HIGHEST_FILL
        if number is not None and 0 <= number <= (NEGLIGIBLE if is_at_least_1 else 1e-30):
            self.guarded = True
            return total
        require(isinstance(value, tirx.Add) and total.sink is None, _NOT_NORMALISED)
        sink = _Weight()
        if number is not None and number > 0:
            sink.score.append((math.log(number), algebra.ONE))
        else:
            name = ex.function_name(extra)
            require(name in ("exp", "exp2"), _NOT_NORMALISED)
            self._add_exponent(sink, extra.args[0], 1.0 if name == "exp" else math.log(2))
        require(are_equal(sink.shift, weight.shift) and not sink.gates, _NOT_NORMALISED)
        return _Total(weight, algebra.total(sink.score))

    def _floor_of_largest(self, weight: _Weight, sink: Expr | None = None) -> float | None:
        """A constant, if the shift is the larger of that and the row's largest score."""
        if len(weight.shift) != 1:
            return None
        ((gain, shift),), floors = weight.shift, []
        if isinstance(shift, tirx.Select) and ex.used(shift.condition, [SEES_A_KEY]):
            shift = shift.true_value if shift.condition.same_as(SEES_A_KEY) else shift.false_value
        if isinstance(shift, tirx.Max):
            shift, other = (shift.a, shift.b) if shift.a in self.reductions else (shift.b, shift.a)
            floors += [] if sink is not None and ex.same(other, sink) else [constant(other)]
        largest = self.reductions.get(shift)
        if largest is None or largest.kind is not tirx.Max or None in [*floors, largest.start]:
            return None
        (theirs, a), (ours, b) = map(
            without_fills, (terms(unrounded(largest.term), -gain), weight.score)
        )
        masks = [[c for fill in fills for c in ex.conjuncts(fill.seen)] for fills in (a, b)]
        if not are_equal(theirs, ours) or not _among(masks[1] + weight.gates, masks[0]):
            return None
        return -gain * max(floor for floor in (*floors, largest.start) if floor is not None)


def _among(conditions: list[Expr], known: list[Expr]) -> bool:
    return all(any(ex.same(one, other) for other in known) for one in conditions)


def _is_same(a: _Total, b: _Total) -> bool:
    return a.weight is b.weight and ex.same([a.sink], [b.sink])


def _under(gates: list[Expr], score: list[Term]) -> list[Term]:
    """`score`, where `gates` are known to hold."""

    def taken(node: tirx.Select) -> Expr:
        if _among(ex.conjuncts(node.condition), gates):
            return node.true_value
        return node.false_value if _among(ex.conjuncts(ex.negated(node.condition)), gates) else node

    return [
        new for gain, term in score for new in terms(ex.rewrite(term, tirx.Select, taken), gain)
    ]
