"""Puts our kernels in place of those that are verified to compute the same."""

import tvm
from tvm import tirx

from tirsched._relax.calls import LEFT, in_place_of, kernels_can_run
from tirsched._relax.mixture import grouped, top_k
from tirsched._relax.passes import rewrite_kernels
from tirsched.schedules.core.declined import Declined
from tirsched.schedules.core.labels import label_of
from tirsched.schedules.core.rule import CHOSEN
from tirsched.tir_kernels._moe.runs import EXPERT_RUNS
from tirsched.tir_kernels._moe.top_k import TOP_K


def replace_mixture_kernels() -> tvm.transform.Pass:
    return rewrite_kernels(_replaced, "tirsched.replace_mixture_kernels")


def _replaced(func: tirx.PrimFunc) -> tirx.PrimFunc:
    ours = CHOSEN in func.attrs or label_of(func)
    if ours or not func.attrs.get("tirx.is_scheduled") or not kernels_can_run():
        return func
    try:
        if given := grouped.arguments_of(func):
            EXPERT_RUNS.checked(given)
            grouped.verify(func, given)
            return in_place_of(func, EXPERT_RUNS.make(**given))
        if given := top_k.arguments_of(func):
            TOP_K.checked(given)
            return in_place_of(func, TOP_K.make(**given, softmax=top_k.takes_softmax(func)))
    except (Declined, ValueError) as reason:
        return func.with_attr(LEFT, str(reason))
    return func
