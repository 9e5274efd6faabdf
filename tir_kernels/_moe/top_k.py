"""A row's largest values and their places, with the signature of MLC-LLM's."""

from typing import Annotated

from tvm import tirx

from tirsched.tir_kernels._moe.routing import MOE_ROUTE, Experts, Logits, TopK, routing_loops
from tirsched.tir_kernels._options import Arguments, Choice
from tirsched.tir_kernels._spec import Spec
from tirsched.tir_kernels._tensors import Declared, Parameter


def _top_k(
    *,
    experts: Experts,
    top_k: TopK,
    dtype: Logits,
    softmax: Annotated[bool, Choice("is taken over the values")] = False,
) -> tirx.PrimFunc:
    """As `moe_route`, but the values come first, and in the logits' type."""
    return TOP_K.make(**locals())


def as_routing(arguments: Arguments) -> Arguments:
    softmax = arguments["softmax"]
    return {**MOE_ROUTE.defaults, **arguments, "score": "softmax" * softmax, "renormalize": softmax}


def _parameters(arguments: Arguments) -> list[Parameter]:
    return [
        Parameter("logits", "tokens experts"),
        Parameter("gates", "tokens top_k"),
        Parameter("out", "tokens top_k", "int32"),
    ]


def _loops(declared: Declared) -> tirx.PrimFunc:
    return routing_loops(as_routing(declared.arguments), declared.tensors)


TOP_K = Spec(
    _top_k, _parameters, _loops, lambda one: MOE_ROUTE.check(as_routing(one)), labelled=True
)
