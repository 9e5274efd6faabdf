"""A function's one sum, with its factors and its output inlined."""

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tirsched.schedules.analysis.stages import Stage, inlined, read_stages, require_plain_reads
from tirsched.schedules.core import expr as ex
from tirsched.schedules.core.declined import require

_SUMMED_IN = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "int8": "int32"}


@dataclass(frozen=True, eq=False)
class Sum:
    stages: list[Stage]
    stage: Stage
    output: Stage
    factors: tuple[Expr, Expr]  # as they are written, without their casts to the sum's type
    result: Expr  # the output's element, which reads the sum's buffer

    @property
    def dtype(self) -> str:
        return ex.dtype_of(self.factors[0])

    @property
    def accumulator(self) -> str:
        return _SUMMED_IN[self.dtype]


def read_sum(func: tirx.PrimFunc) -> Sum:
    stages = read_stages(func)
    sums = [stage for stage in stages if stage.reduce]
    outputs = [stage for stage in stages if stage.buffer in set(func.params)]
    require(len(sums) == 1, "it is not one sum")
    require(len(outputs) == 1, "it has not exactly one output")
    (stage,), (output,), values = sums, outputs, inlined(stages)
    require(not stage.private_to, "the sum is private to an outer block")
    update, start = values[stage.buffer], ex.simplify(stage.init)
    require(
        getattr(start, "value", None) == 0 and not isinstance(start, tirx.Cast),
        "the sum does not start at 0",
    )
    sides = [update.a, update.b] if isinstance(update, tirx.Add) else []
    terms = [side for side in sides if not stage.is_accumulator(side)]
    require(len(sides) == 2 and len(terms) == 1, "the reduction is not a sum")
    term = ex.without_widening(terms[0])
    require(isinstance(term, tirx.Mul), "the sum is not of products")
    a, b = _narrowest(term.a), _narrowest(term.b)
    dtype, summed = ex.dtype_of(a), str(stage.buffer.dtype)
    require(
        dtype == ex.dtype_of(b) and dtype in _SUMMED_IN,
        "the factors are not of one type that tensor cores take",
    )
    exact = (
        summed == ex.dtype_of(term) == "int32" if dtype == "int8" else summed in (dtype, "float32")
    )
    require(exact, f"{dtype} factors are summed in {summed}")

    own = tirx.BufferLoad(stage.buffer, stage.index)
    result = own if output is stage else values[output.buffer]
    reads = [load for load in ex.loads(result) if load.source.same_as(stage.buffer)]
    require(reads, "the output does not use the sum")
    require(all(ex.same(load, reads[0]) for load in reads), "the output mixes several sums")
    others = ex.replace_load(result, reads[0], ex.cast(summed, 0))
    require_plain_reads(func, [a, b, others], output.buffer)
    require(not ex.loads(reads[0].indices), "the output gathers from the sum")
    return Sum(stages, stage, output, (a, b), result)


def _narrowest(factor: Expr) -> Expr:
    if isinstance(factor, tirx.Cast) and (ex.dtype_of(factor.value), ex.dtype_of(factor)) == (
        "int8",
        "int32",
    ):
        return factor.value
    return ex.without_widening(factor)
