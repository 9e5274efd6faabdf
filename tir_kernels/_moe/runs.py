"""One product of a mixture on rows that come sorted, with the signature of MLC-LLM's."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from tvm import tirx
from tvm.tirx import Expr, Stmt

from tirsched.tir_kernels._indexing import at, clamp, f32, i64
from tirsched.tir_kernels._loops import assign, each, function, grid, in_order, scratch
from tirsched.tir_kernels._moe.experts import Group, Weights
from tirsched.tir_kernels._moe.routing import Experts
from tirsched.tir_kernels._options import Arguments, Choice, Half, Size
from tirsched.tir_kernels._products import weights as stored
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter


def _expert_runs(
    *,
    experts: Experts,
    n: Annotated[int, Size("columns of the output", 2**20, unit=8)],
    k: Annotated[int, Size("the length of each sum", 2**20, unit=8)],
    dtype: Half,
    index: Annotated[str, Choice("the type of `starts`", ("int32", "int64"))] = "int32",
    weights: Weights = None,
    group: Group = 32,
) -> tirx.PrimFunc:
    """Expert `e` takes `starts[e + 1] - starts[e]` rows in turn. Later rows are not written."""
    return EXPERT_RUNS.make(**locals())


def _parameters(arguments: Arguments) -> Iterator[Parameter]:
    yield Parameter("x", "rows k")
    yield from stored.parameters(arguments["weights"], ("w", "scales"), "experts", "n", "k")
    yield Parameter("starts", "experts+1", "index")
    yield Parameter("out", "rows n")


def _check(arguments: Arguments) -> None:
    stored.check_depth("k", arguments["k"], arguments["weights"], arguments["group"])


def _loops(declared: Declared) -> tirx.PrimFunc:
    given, total = declared.arguments, scratch("total", 1)
    x, w, *scales, starts, out = tensors = [*declared.tensors.values()]
    weight = partial(at, w)
    for one in scales:
        formula = given["weights"], weight, partial(at, one), given["dtype"], given["group"]
        weight = partial(stored.value, *formula)

    def run(e: Expr) -> Stmt:
        first, end = (clamp(i64(at(starts, e + n) - at(starts, 0)), 0, x.shape[0]) for n in (0, 1))

        def element(i: Expr, j: Expr) -> Stmt:
            def add(k: Expr) -> Stmt:
                return assign(total[0], total[0] + f32(at(x, first + i, k)) * f32(weight(e, j, k)))

            store = assign(at(out, first + i, j), total[0].astype(given["dtype"]))
            return in_order(assign(total[0], f32(0)), each("k", given["k"], add), store)

        return grid([end - first, given["n"]], element)

    return function(tensors, [total], each("e", given["experts"], run))


EXPERT_RUNS = Spec(_expert_runs, _parameters, _loops, _check, labelled=True)
